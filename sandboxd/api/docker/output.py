"""A container's output, through `logs` and `attach`."""

from collections.abc import AsyncIterator
from contextlib import suppress

from aiohttp import web

from sandboxd.api.docker import hijack
from sandboxd.api.docker.calls import Routes, flag, timestamp
from sandboxd.api.docker.container import Container
from sandboxd.api.docker.hijack import STDERR, STDOUT, Client, frame
from sandboxd.api.docker.log import Entry
from sandboxd.api.docker.peers import PREFIX, ask
from sandboxd.api.docker.table import CONTAINERS, at_container, container_of
from sandboxd.background import as_error
from sandboxd.errors import InvalidRequest, SandboxdError
from sandboxd.model.units import KIB
from sandboxd.service import Sandboxes

routes = Routes()
#: A stream, a time, and lines with their ends.
Lines = tuple[int, float, list[bytes]]
# As in Docker, a line that is longer comes in parts.
_LONGEST_LINE = 16 * KIB


@routes.add("GET", "/containers/{container}/logs", at=at_container)
async def logs(_: Sandboxes, request: web.Request) -> web.StreamResponse:
    container, query = container_of(request), request.query
    wanted = {stream for stream, name in ((STDOUT, "stdout"), (STDERR, "stderr")) if flag(request, name)}
    if not wanted:
        raise InvalidRequest("Bad parameters: you must choose at least one stream")
    try:
        since, until = (float(query.get(name) or 0) for name in ("since", "until"))
    except ValueError:
        raise InvalidRequest("`since` and `until` are Unix times") from None
    tty, stamps, tail = container.record.config.tty, flag(request, "timestamps"), query.get("tail", "")
    last_run = container.record.runs if flag(request, "follow") else 0
    skip = 0
    if tail.isdecimal() and len(tail) < 19:
        skip = sum([len(lines) async for _, _, lines in _lines(container, 0)]) - int(tail)
    response = web.StreamResponse(headers={"Content-Type": hijack.content_type(tty=tty)})
    await response.prepare(request)
    try:
        async for stream, moment, lines in _lines(container, last_run):
            lines, skip = lines[max(skip, 0) :], skip - len(lines)
            if until and moment > until:
                break
            if lines and stream in wanted and moment >= since:
                stamp = f"{timestamp(moment)} ".encode() if stamps else b""
                await response.write(b"".join(frame(stream, stamp + line, tty=tty) for line in lines))
    except (SandboxdError, OSError) as error:
        with suppress(OSError):
            await response.write(hijack.failure_frame(as_error(error), tty=tty))
        if request.transport:  # ending it in order would pass a part off as the whole
            request.transport.close()
    return response


async def _lines(container: Container, last_run: int) -> AsyncIterator[Lines]:
    with container.log.reading(from_start=True) as cursor:
        async for lines in split_lines(container.output(cursor, lambda: container.exits >= last_run)):
            yield lines


async def split_lines(batches: AsyncIterator[list[Entry]]) -> AsyncIterator[Lines]:
    """Clients take each frame of a log for one line."""
    begun, moment = {STDOUT: b"", STDERR: b""}, 0.0
    async for entries in batches:
        for moment, stdout, stderr in entries:
            for stream, data in ((STDOUT, stdout), (STDERR, stderr)):
                *whole, begun[stream] = (begun[stream] + data).split(b"\n")
                lines = [line + b"\n" for line in whole]
                if len(begun[stream]) >= _LONGEST_LINE:
                    lines.append(begun[stream])
                    begun[stream] = b""
                if lines:
                    yield stream, moment, lines
    for stream, rest in begun.items():
        if rest:
            yield stream, moment, [rest]


@routes.add("POST", "/containers/{container}/attach")
async def attach(sandboxes: Sandboxes, request: web.Request) -> web.StreamResponse:
    hijack.require_half_close(request)
    if other := await request.app[CONTAINERS].locate(sandboxes, request.match_info["container"]):
        path = f"/containers/{request.match_info['container']}"
        tty = (await ask(other, "GET", f"{path}/json"))["Config"]["Tty"]
        target = f"{PREFIX}{path}/attach?{request.rel_url.raw_query_string}"
        return await hijack.relay(request, other, target, b"", tty=tty)
    if hijack.is_relayed(request):
        await request.content.readline()
    container = container_of(request)
    if container.record.status == "paused":
        container.require_running()
    config, shows = container.record.config, (flag(request, "stdout"), flag(request, "stderr"))
    run = container.exits + 1 if flag(request, "stream") else 0

    async def output(client: Client) -> None:
        with container.log.reading(from_start=flag(request, "logs"), lossless=True) as cursor:
            async for entries in container.output(cursor, lambda: container.exits >= run):
                frames = (
                    frame(stream, data, tty=config.tty)
                    for entry in entries
                    for stream, data, shown in zip((STDOUT, STDERR), entry[1:], shows, strict=True)
                    if shown
                )
                await client.write(b"".join(frames))

    async def stdin(client: Client) -> None:
        if run and config.open_stdin and flag(request, "stdin"):
            await container.until(lambda: container.record.runs >= run)
            command_id = container.command_id
            try:
                while data := await client.read():
                    await container.box.write_stdin(command_id, data, False)
            finally:
                if config.stdin_once and not config.tty and container.exits < run:
                    container.close_stdin()

    return await hijack.serve(request, output, stdin, tty=config.tty)
