"""Routes for commands."""

from typing import Annotated

from aiohttp import web
from msgspec import Meta

from sandboxd.api.routes import BYTES, read_bytes, route
from sandboxd.engine import Engine
from sandboxd.engine.commands.command import crashed_result
from sandboxd.errors import SandboxCrashed
from sandboxd.model.command import (
    CommandStarted,
    ExecRequest,
    ExecResult,
    Output,
    SignalRequest,
    StartRequest,
    TerminalSize,
)

Offset = Annotated[int, Meta(ge=0, le=1 << 62)]
_COMMAND = "/v1/sandboxes/{id}/commands/{command}"


@route("POST", "/v1/sandboxes/{id}/exec")
async def execute(engine: Engine, id: str, body: ExecRequest) -> ExecResult:
    """Run a command to its end. Without an `id` in the body, hanging up kills it."""
    try:
        return await engine.leases.find(id).commands.run(body)
    except SandboxCrashed:
        return crashed_result()


@route("POST", "/v1/sandboxes/{id}/commands")
async def start(engine: Engine, id: str, body: StartRequest) -> CommandStarted:
    """Start a command in the background."""
    return CommandStarted(await engine.leases.find(id).commands.start(body))


@route("GET", _COMMAND)
async def wait(engine: Engine, id: str, command: str) -> ExecResult:
    """Wait for a command's result."""
    try:
        return await engine.leases.find(id).commands.wait(command)
    except SandboxCrashed:
        return crashed_result()


@route("GET", f"{_COMMAND}/output")
async def output(
    engine: Engine, id: str, command: str, stdout_offset: Offset = 0, stderr_offset: Offset = 0
) -> Output:
    """Wait for output past the offsets, or for the command's end."""
    try:
        return await engine.leases.find(id).commands.output(command, stdout_offset, stderr_offset)
    except SandboxCrashed:
        return Output(stdout_offset=stdout_offset, stderr_offset=stderr_offset, result=crashed_result())


@route("POST", f"{_COMMAND}/stdin", takes=BYTES)
async def write_stdin(
    engine: Engine, request: web.Request, id: str, command: str, close: bool = False
) -> None:
    """Append the body to the stdin of a command that was started with `keep_stdin`."""
    data = await read_bytes(request)
    await engine.leases.find(id).commands.write_stdin(command, data, close)


@route("POST", f"{_COMMAND}/signal")
async def signal(engine: Engine, id: str, command: str, body: SignalRequest) -> None:
    """Signal a command's process group."""
    await engine.leases.find(id).commands.signal(command, body.signal)


@route("POST", f"{_COMMAND}/resize")
async def resize(engine: Engine, id: str, command: str, body: TerminalSize) -> None:
    """Resize a command's terminal, if it has one."""
    await engine.leases.find(id).commands.resize(command, body)


@route("POST", f"{_COMMAND}/kill")
async def kill(engine: Engine, id: str, command: str) -> None:
    """Kill a command's whole process tree."""
    await engine.leases.find(id).commands.kill(command)
