"""`process.Process`: commands and terminals."""

import asyncio
import copy
import signal
from typing import Annotated

from aiohttp import web
from msgspec import Meta, Struct

from sandboxd.api.bodies import json_response
from sandboxd.api.e2b import connect
from sandboxd.api.e2b.calls import Routes
from sandboxd.api.e2b.guest import resolve, sandbox_of, user_of
from sandboxd.api.e2b.processes import BUFFER, Process, Processes, new_command_id
from sandboxd.api.front import WORK
from sandboxd.errors import InvalidRequest
from sandboxd.model.command import StartRequest, TerminalSize
from sandboxd.model.text import Argument, Name, VariableName
from sandboxd.service import Sandbox, Sandboxes

routes = Routes()
_Extent = Annotated[int, Meta(ge=0, le=65535)]


class Config(Struct):
    cmd: Argument
    args: list[Argument] = []
    envs: dict[VariableName, Argument] = {}
    cwd: Argument | None = None


class Size(Struct, frozen=True):
    rows: _Extent = 0
    cols: _Extent = 0


class Pty(Struct):
    size: Size = Size()

    @property
    def terminal(self) -> TerminalSize:
        return TerminalSize(self.size.rows or 24, self.size.cols or 80)


class Start(Struct):
    process: Config
    pty: Pty | None = None
    tag: Name | None = None
    #: Older SDKs leave it out, and expect an open one.
    stdin: bool = True


class Selector(Struct, frozen=True):
    pid: int | None = None
    tag: str | None = None


class Input(Struct, frozen=True):
    stdin: bytes = b""
    pty: bytes = b""


class About(Struct):
    """Any call about one process."""

    process: Selector = Selector()
    input: Input = Input()
    pty: Pty | None = None
    signal: str | int = ""


class StreamedInput(Struct):
    start: About | None = None
    data: About | None = None


async def _working_directory(box: Sandbox, user: str, cwd: str | None) -> str:
    try:
        return await resolve(box, user, cwd)
    except InvalidRequest:  # no such user, which the agent makes a result if the sandbox's code removed it
        return "/"


@routes.add("POST", "/process.Process/Start", scope="own")
async def start(sandboxes: Sandboxes, request: web.Request) -> web.StreamResponse:
    body, box = await connect.read_one(request, Start), await sandbox_of(sandboxes, request)
    user, config = user_of(request, box), body.process
    milliseconds = request.headers.get("Connect-Timeout-Ms", "0")
    if not (milliseconds.isascii() and milliseconds.isdigit() and len(milliseconds) <= 10):
        raise InvalidRequest("the time-out is not a number of milliseconds of up to 10 digits")
    launch = StartRequest(
        id=new_command_id(int(milliseconds) / 1000),
        command=[config.cmd, *config.args],
        env={"E2B_SANDBOX": "true", "E2B_SANDBOX_ID": box.id, **config.envs},
        cwd=await _working_directory(box, user, config.cwd),
        user=user,
        keep_stdin=body.stdin or bool(body.pty),
        lossless=True,
        max_output=BUFFER,
        terminal=body.pty.terminal if body.pty else None,
    )
    return await _relay(
        request, await box.state(Processes, request.app[WORK]).start(launch, config, body.tag)
    )


@routes.add("POST", "/process.Process/Connect", scope="own")
async def reconnect(sandboxes: Sandboxes, request: web.Request) -> web.StreamResponse:
    selector = (await connect.read_one(request, About)).process
    processes = (await sandbox_of(sandboxes, request)).state(Processes, request.app[WORK])
    return await _relay(request, await processes.find(selector.pid, selector.tag, or_unheard=True))


@routes.add("POST", "/process.Process/List", scope="own")
async def list_processes(sandboxes: Sandboxes, request: web.Request) -> web.StreamResponse:
    running = await (await sandbox_of(sandboxes, request)).state(Processes, request.app[WORK]).running()
    return json_response({"processes": [{"pid": p.pid, "tag": p.tag, "config": p.config} for p in running]})


@routes.add("POST", "/process.Process/SendInput", scope="own", waits_for="reader")
async def send_input(sandboxes: Sandboxes, request: web.Request) -> web.StreamResponse:
    body = await connect.read_unary(request, About)
    await _write(*await _find(sandboxes, request, body), body.input)
    return json_response({})


@routes.add("POST", "/process.Process/StreamInput", scope="own", waits_for="reader")
async def stream_input(sandboxes: Sandboxes, request: web.Request) -> web.StreamResponse:
    target = None
    async for message in connect.read_stream(request, StreamedInput):
        if message.start:
            target = await _find(sandboxes, request, message.start)
        elif message.data:
            if target is None:
                raise InvalidRequest("the stream has data before its start")
            await _write(*target, message.data.input)
    return await connect.finish(request, {})


@routes.add("POST", "/process.Process/CloseStdin", scope="own")
async def close_stdin(sandboxes: Sandboxes, request: web.Request) -> web.StreamResponse:
    box, process = await _find(sandboxes, request, await connect.read_unary(request, About))
    if process.terminal:
        raise InvalidRequest("a terminal's stdin cannot be closed", "send it Ctrl-D")
    await box.write_stdin(process.command_id, b"", True)
    process.takes_stdin = False
    return json_response({})


@routes.add("POST", "/process.Process/SendSignal", scope="own")
async def send_signal(sandboxes: Sandboxes, request: web.Request) -> web.StreamResponse:
    body = await connect.read_unary(request, About)
    box, process = await _find(sandboxes, request, body)
    if body.signal in ("SIGNAL_SIGKILL", signal.SIGKILL):
        await box.kill(process.command_id)
    elif body.signal in ("SIGNAL_SIGTERM", signal.SIGTERM):
        await box.signal(process.command_id, signal.SIGTERM)
    else:
        raise InvalidRequest(f"the signal {body.signal!r} is neither SIGKILL nor SIGTERM")
    return json_response({})


@routes.add("POST", "/process.Process/Update", scope="own")
async def resize(sandboxes: Sandboxes, request: web.Request) -> web.StreamResponse:
    body = await connect.read_unary(request, About)
    box, process = await _find(sandboxes, request, body)
    if body.pty:
        await box.resize(process.command_id, body.pty.terminal)
    return json_response({})


async def _find(sandboxes: Sandboxes, request: web.Request, about: About) -> tuple[Sandbox, Process]:
    box = await sandbox_of(sandboxes, request)
    return box, await box.state(Processes, request.app[WORK]).find(about.process.pid, about.process.tag)


async def _write(box: Sandbox, process: Process, data: Input) -> None:
    if process.takes_stdin is False:
        raise InvalidRequest("the command's stdin is not open", "run it with stdin=True")
    await box.write_stdin(process.command_id, data.stdin + data.pty, False)


async def _relay(request: web.Request, process: Process) -> web.StreamResponse:
    with process.listening() as events:
        await connect.send(request, {"event": {"start": {"pid": process.pid}}})
        while True:
            try:
                async with asyncio.timeout(connect.KEEPALIVE):
                    event = await events.get()
            except TimeoutError:
                event = {"keepalive": {}}
            if isinstance(event, Exception):
                raise copy.copy(event)  # a copy, since a traceback would keep the lease alive
            if "end" in event:
                return await connect.finish(request, {"event": event})
            await connect.send(request, {"event": event})
