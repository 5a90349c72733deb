"""The calls about execs."""

from functools import partial
from typing import Any

import msgspec
from aiohttp import web
from msgspec import Struct
from msgspec.structs import replace

from sandboxd.api.bodies import json_response
from sandboxd.api.docker import hijack
from sandboxd.api.docker.calls import Routes, integer, read_body
from sandboxd.api.docker.container import Container
from sandboxd.api.docker.execs import Exec, terminal_size
from sandboxd.api.docker.hijack import STDERR, STDOUT, Client, frame
from sandboxd.api.docker.options import ExecConfig, Size, read_options, words
from sandboxd.api.docker.peers import PREFIX, ask
from sandboxd.api.docker.record import container_id, sandbox_id_in
from sandboxd.api.docker.table import CONTAINERS, at_container, container_of
from sandboxd.api.intake import decode
from sandboxd.api.siblings import watching_tunnel
from sandboxd.errors import Conflict, DaemonUnavailable, InvalidRequest, NotFound, SandboxdError
from sandboxd.service import OtherHost, Sandboxes

routes = Routes()


class _Start(Struct, rename="pascal"):
    detach: bool = False
    tty: bool = False
    console_size: tuple[Size, Size] | None = None


async def _at_exec(sandboxes: Sandboxes, request: web.Request) -> OtherHost | None:
    exec_id = request.match_info["exec"]
    if cut := request.app[CONTAINERS].cut_execs.get(exec_id):
        raise cut.about(f"exec {exec_id[:12]} has no result")
    return await sandboxes.owner(sandbox_id_in(exec_id) or "")


def _exec_of(request: web.Request) -> tuple[Container, Exec]:
    containers, exec_id = request.app[CONTAINERS], request.match_info["exec"]
    container = containers.get(container_id(sandbox_id_in(exec_id) or ""))
    if container and exec_id in container.execs.by_id:
        return container, container.execs.by_id[exec_id]
    if container:
        container.execs.note_told(exec_id)
    why = " (it is an old one, or the daemon has restarted)" if container else containers.why_gone(exec_id)
    raise NotFound(f"No such exec instance: {exec_id}{why}")


@routes.add("POST", "/containers/{container}/exec", at=at_container)
async def create(_: Sandboxes, request: web.Request) -> web.StreamResponse:
    config = read_options(await read_body(request, dict[str, Any]), ExecConfig, [])
    container = container_of(request)
    container.require_running()
    if not words(config.cmd):
        raise InvalidRequest("No exec command specified")
    if config.attach_stdout:
        hijack.require_half_close(request)
    own = container.record.config
    config = replace(config, user=config.user or own.user, working_dir=config.working_dir or own.working_dir)
    return json_response({"Id": container.execs.add(config, from_cli=hijack.is_cli(request)).id}, 201)


@routes.add("POST", "/exec/{exec}/start")
async def start(sandboxes: Sandboxes, request: web.Request) -> web.StreamResponse:
    if hijack.is_relayed(request):
        how = decode(await request.content.readline(), _Start)
    else:
        how = await read_body(request, _Start)
    if other := await _at_exec(sandboxes, request):
        target, body = f"/exec/{request.match_info['exec']}/start", msgspec.json.encode(how)
        if not how.detach:
            note = partial(request.app[CONTAINERS].cut_execs.put, request.match_info["exec"])
            with watching_tunnel(request, lambda: note(_cut_at_worker())):
                return await hijack.relay(request, other, PREFIX + target, body, tty=how.tty, on_cut=note)
        await ask(other, "POST", target, body)
        return web.Response()
    container, it = _exec_of(request)
    container.require_running()
    if it.claimed:
        raise Conflict(f"exec command {it.id} has already been started")
    it.config.console_size = how.console_size or it.config.console_size
    if how.detach:
        await it.start(attached=False)
        return json_response({}) if hijack.is_relayed(request) else web.Response()
    with watching_tunnel(request, lambda: container.execs.note_cut(it, _cut_at_worker())):
        return await _attached(request, it, how.tty)


def _cut_at_worker() -> DaemonUnavailable:
    return DaemonUnavailable("its output was cut off when one of the daemon's workers ended", "run it again")


async def _attached(request: web.Request, it: Exec, tty: bool) -> web.StreamResponse:
    async def output(client: Client) -> None:
        async def tell(stdout: bytes, stderr: bytes) -> None:
            await client.write(frame(STDOUT, stdout, tty=tty) + frame(STDERR, stderr, tty=tty))

        try:
            await it.listen(tell)
        finally:
            # The CLI takes an exec with no exit code yet for a success. Other clients may hang up and poll.
            if it.running and not it.failure and (it.from_cli or hijack.is_relayed(request)):
                it.failure = DaemonUnavailable("the exec's output was cut off", "run it again")

    async def stdin(client: Client) -> None:
        try:
            while it.config.attach_stdin and (data := await client.read()):
                await it.write_stdin(data)
        finally:
            it.close_stdin()

    try:
        try:
            await it.start(attached=True)
        except SandboxdError:
            # Of a refusal the CLI shows only the status. It ends on a failure in the stream, with the cause.
            if not it.from_cli:
                raise
        return await hijack.serve(request, output, stdin, tty=tty)
    finally:
        it.leave()


@routes.add("POST", "/exec/{exec}/resize", at=_at_exec)
async def resize(_: Sandboxes, request: web.Request) -> web.StreamResponse:
    container, it = _exec_of(request)
    size = terminal_size(integer(request, "h", 0), integer(request, "w", 0))
    it.config.console_size = size.rows, size.columns
    if await it.is_live():
        await container.box.resize(it.command_id, size)
    return web.Response()


@routes.add("GET", "/exec/{exec}/json", at=_at_exec)
async def inspect(_: Sandboxes, request: web.Request) -> web.StreamResponse:
    container, it = _exec_of(request)
    pid = (await container.box.progress(it.command_id)).pid if await it.is_live() else 0
    if it.failure:
        container.execs.note_told(it.id)
        raise it.failure.about(f"exec {it.id[:12]} has no result")
    config, (program, *arguments) = it.config, words(it.config.cmd)
    process = {"entrypoint": program, "arguments": arguments, "tty": config.tty, "user": config.user}
    return json_response(
        {
            "ID": it.id,
            "ContainerID": container.id,
            "Running": it.running,
            "ExitCode": it.exit_code,
            "Pid": pid,
            "ProcessConfig": process | {"privileged": config.privileged},
            "OpenStdin": config.attach_stdin,
            "OpenStdout": config.attach_stdout,
            "OpenStderr": config.attach_stderr,
            "CanRemove": False,
            "DetachKeys": "",
        }
    )
