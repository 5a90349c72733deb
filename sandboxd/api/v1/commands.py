"""Routes for commands."""

from typing import Annotated

from aiohttp import web
from msgspec import Meta

from sandboxd.api.bodies import BYTES
from sandboxd.api.intake import read_bytes
from sandboxd.api.v1.routes import Routes
from sandboxd.model.command import (
    CommandStarted,
    ExecRequest,
    ExecResult,
    Output,
    RunningCommands,
    SignalRequest,
    StartRequest,
    TerminalSize,
)
from sandboxd.service import Sandbox, Sink

routes = Routes()
Offset = Annotated[int, Meta(ge=0, le=1 << 62)]
_COMMAND = "/v1/sandboxes/{id}/commands/{command}"


@routes.add("POST", "/v1/sandboxes/{id}/exec")
async def execute(box: Sandbox, body: ExecRequest, sink: Sink) -> ExecResult:
    """Run a command to its end. Without an `id` in the body, hanging up kills it."""
    return await box.run(body, sink)


@routes.add("POST", "/v1/sandboxes/{id}/commands")
async def start(box: Sandbox, body: StartRequest) -> CommandStarted:
    """Start a command in the background."""
    return CommandStarted(await box.start(body))


@routes.add("GET", "/v1/sandboxes/{id}/commands")
async def running(box: Sandbox) -> RunningCommands:
    """List the commands that still run, without their arguments."""
    return RunningCommands(box.running())


@routes.add("GET", _COMMAND)
async def wait(box: Sandbox, command: str, sink: Sink) -> ExecResult:
    """Wait for a command's result."""
    return await box.wait(command, sink)


@routes.add("GET", f"{_COMMAND}/output")
async def output(box: Sandbox, command: str, stdout_offset: Offset = 0, stderr_offset: Offset = 0) -> Output:
    """Wait for output past the offsets, or for the command's end."""
    return await box.output(command, stdout_offset, stderr_offset)


@routes.add("POST", f"{_COMMAND}/stdin", waits_for="reader", takes=BYTES)
async def write_stdin(box: Sandbox, request: web.Request, command: str, close: bool = False) -> None:
    """Append the body to the stdin of a command that was started with `keep_stdin`."""
    await box.write_stdin(command, await read_bytes(request), close)


@routes.add("POST", f"{_COMMAND}/signal")
async def signal(box: Sandbox, command: str, body: SignalRequest) -> None:
    """Signal a command's process group."""
    await box.signal(command, body.signal)


@routes.add("POST", f"{_COMMAND}/resize")
async def resize(box: Sandbox, command: str, body: TerminalSize) -> None:
    """Resize a command's terminal, if it has one."""
    await box.resize(command, body)


@routes.add("POST", f"{_COMMAND}/kill")
async def kill(box: Sandbox, command: str) -> None:
    """Kill a command's whole process tree, and wait for its end."""
    await box.kill(command)
