"""`process.Process`: commands and terminals."""

import asyncio
import signal
from typing import TYPE_CHECKING, Annotated

from aiohttp import web
from msgspec import Meta, Struct

from sandboxd.api.e2b import connect
from sandboxd.api.e2b.calls import route
from sandboxd.api.e2b.guest import resolve, user_of
from sandboxd.api.e2b.processes import BUFFER, Process, new_command_id
from sandboxd.api.routes import json_response
from sandboxd.engine.leases.lease import Lease
from sandboxd.errors import InvalidRequest
from sandboxd.model.command import StartRequest, TerminalSize
from sandboxd.model.text import Argument, VariableName

if TYPE_CHECKING:
    from sandboxd.api.e2b.front import E2bFront

_KEEPALIVE = 30.0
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
    tag: str | None = None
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


@route("POST", "/process.Process/Start", scope="envd")
async def start(front: "E2bFront", request: web.Request) -> web.StreamResponse:
    body, lease = await connect.read_one(request, Start), front.lease(request)
    user, config = user_of(request, lease), body.process
    milliseconds = request.headers.get("Connect-Timeout-Ms", "0")
    if not (milliseconds.isascii() and milliseconds.isdigit() and len(milliseconds) <= 10):
        raise InvalidRequest("the time-out is not a number of milliseconds of up to 10 digits")
    launch = StartRequest(
        id=new_command_id(int(milliseconds) / 1000),
        command=[config.cmd, *config.args],
        env={"E2B_SANDBOX": "true", "E2B_SANDBOX_ID": lease.id, **config.envs},
        cwd=await resolve(lease, user, config.cwd),
        user=user,
        keep_stdin=body.stdin or bool(body.pty),
        lossless=True,
        max_output=BUFFER,
        terminal=body.pty.terminal if body.pty else None,
    )
    return await _relay(request, await front.processes(lease).start(lease, launch, config, body.tag))


@route("POST", "/process.Process/Connect", scope="envd")
async def reconnect(front: "E2bFront", request: web.Request) -> web.StreamResponse:
    selector = (await connect.read_one(request, About)).process
    processes = front.processes(front.lease(request))
    return await _relay(request, await processes.find(selector.pid, selector.tag, or_unheard=True))


@route("POST", "/process.Process/List", scope="envd")
async def list_processes(front: "E2bFront", request: web.Request) -> web.StreamResponse:
    running = await front.processes(front.lease(request)).running()
    return json_response({"processes": [{"pid": p.pid, "tag": p.tag, "config": p.config} for p in running]})


@route("POST", "/process.Process/SendInput", scope="envd")
async def send_input(front: "E2bFront", request: web.Request) -> web.StreamResponse:
    body = await connect.read_unary(request, About)
    await _write(*await _find(front, request, body), body.input)
    return json_response({})


@route("POST", "/process.Process/StreamInput", scope="envd")
async def stream_input(front: "E2bFront", request: web.Request) -> web.StreamResponse:
    target = None
    async for message in connect.read_stream(request, StreamedInput):
        if message.start:
            target = await _find(front, request, message.start)
        elif message.data:
            if target is None:
                raise InvalidRequest("the stream has data before its start")
            await _write(*target, message.data.input)
    return await connect.finish(request, {})


@route("POST", "/process.Process/CloseStdin", scope="envd")
async def close_stdin(front: "E2bFront", request: web.Request) -> web.StreamResponse:
    lease, process = await _find(front, request, await connect.read_unary(request, About))
    if process.terminal:
        raise InvalidRequest("a terminal's stdin cannot be closed", "send it Ctrl-D")
    await lease.commands.write_stdin(process.command_id, b"", True)
    process.takes_stdin = False
    return json_response({})


@route("POST", "/process.Process/SendSignal", scope="envd")
async def send_signal(front: "E2bFront", request: web.Request) -> web.StreamResponse:
    body = await connect.read_unary(request, About)
    lease, process = await _find(front, request, body)
    if body.signal in ("SIGNAL_SIGKILL", signal.SIGKILL):
        await lease.commands.kill(process.command_id)
    elif body.signal in ("SIGNAL_SIGTERM", signal.SIGTERM):
        await lease.commands.signal(process.command_id, signal.SIGTERM)
    else:
        raise InvalidRequest(f"the signal {body.signal!r} is neither SIGKILL nor SIGTERM")
    return json_response({})


@route("POST", "/process.Process/Update", scope="envd")
async def resize(front: "E2bFront", request: web.Request) -> web.StreamResponse:
    body = await connect.read_unary(request, About)
    lease, process = await _find(front, request, body)
    if body.pty:
        await lease.commands.resize(process.command_id, body.pty.terminal)
    return json_response({})


async def _find(front: "E2bFront", request: web.Request, about: About) -> tuple[Lease, Process]:
    lease = front.lease(request)
    return lease, await front.processes(lease).find(about.process.pid, about.process.tag)


async def _write(lease: Lease, process: Process, data: Input) -> None:
    if process.takes_stdin is False:
        raise InvalidRequest("the command's stdin is not open", "run it with stdin=True")
    await lease.commands.write_stdin(process.command_id, data.stdin + data.pty, False)


async def _relay(request: web.Request, process: Process) -> web.StreamResponse:
    with process.listening() as events:
        await connect.send(request, {"event": {"start": {"pid": process.pid}}})
        while True:
            try:
                async with asyncio.timeout(_KEEPALIVE):
                    event = await events.get()
            except TimeoutError:
                event = {"keepalive": {}}
            if isinstance(event, Exception):
                raise type(event)(*event.args)  # a copy, since a traceback would keep the lease alive
            if "end" in event:
                return await connect.finish(request, {"event": event})
            await connect.send(request, {"event": event})
