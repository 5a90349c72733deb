"""One shell that lasts between calls. `shell.sh` is its side in the sandbox."""

import re
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from importlib.resources import files
from typing import Any, Self, TypedDict, Unpack

from sandboxd.client import calls
from sandboxd.client.blocking import Awaiting, Blocking, shared
from sandboxd.client.calls import ExecOptions, PathLike
from sandboxd.client.handles import BaseSandbox
from sandboxd.errors import Conflict, InvalidRequest, SandboxdError
from sandboxd.model.command import ExecResult

# For the script's own work, which the sandbox's code can obstruct.
_HOUSEKEEPING_SECONDS = 30.0
_CANNOT_START = 126


class ShellOptions(TypedDict, total=False):
    #: That of an earlier shell, to go on with it: in a fork, or from another process.
    name: str | None
    env: Mapping[str, str] | None
    cwd: PathLike | None
    user: str | None
    #: Whether stderr goes to stdout, in order. It does unless this is False.
    merge: bool


class LineOptions(TypedDict, total=False):
    """As for `exec`."""

    timeout: float | None
    wall_clock: bool
    max_output: int | None


@cache
def _script() -> str:
    return files("sandboxd.client").joinpath("shell.sh").read_text()


class BaseShell:
    def __init__(self, sandbox: BaseSandbox[Any], options: ShellOptions) -> None:
        calls._fields(options, ShellOptions)
        self.name = options.get("name") or f"shell-{calls.new_id()}"
        if not re.fullmatch(r"[\w-]{1,64}", self.name, re.ASCII):
            raise InvalidRequest(f"{self.name!r} cannot name a shell", "use 1 to 64 of A-Z a-z 0-9 _ -")
        self._sandbox = sandbox
        self._start = ExecOptions(env=options.get("env"), cwd=options.get("cwd"), user=options.get("user"))
        self._streams = "merged" if options.get("merge", True) else "apart"
        self._running = False

    @shared
    async def run(self, line: str, **options: Unpack[LineOptions]) -> ExecResult:
        """Run a line, or several, with no stdin. Interrupting or cancelling the call ends the line."""
        calls._fields(options, LineOptions)
        if self._running:
            raise Conflict("the shell is running another line", "wait for it, or open a second shell")
        self._running = True
        try:
            ready = await self._ready()
            return await self._send(line, options) if ready.ok else ready
        finally:
            self._running = False

    @shared
    async def close(self) -> None:
        """End the shell and what it has started."""
        await self._do("close", timeout=_HOUSEKEEPING_SECONDS, cwd="/")

    async def _ready(self) -> ExecResult:
        ready = await self._do("ready", timeout=_HOUSEKEEPING_SECONDS)
        if ready.exit_code != _CANNOT_START:
            return ready
        # A line may have removed the directory in which the shell started, and only a new shell needs that.
        resumed = await self._do("resume", timeout=_HOUSEKEEPING_SECONDS, cwd="/")
        return resumed if resumed.ok else ready

    async def _send(self, line: str, options: LineOptions) -> ExecResult:
        text = line.replace("\0", "") + "\n"  # bash would take it for a binary file
        result = None
        try:
            result = await self._do("send", stdin=text.encode(errors="replace"), cwd="/", **options)
            return result
        finally:
            if result is None or result.timed_out:  # the next line would end this one too, but later
                with suppress(SandboxdError):
                    await self._ready()

    async def _do(self, verb: str, **options: Unpack[ExecOptions]) -> ExecResult:
        argv = ["/bin/sh", "-c", _script(), "sh", verb, self.name, self._streams]
        return await BaseSandbox.exec(self._sandbox, argv, **self._start | options)


class Shell(BaseShell, Blocking):
    """bash where the image has it, else sh. The end of a `with` block closes it."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(SandboxdError):  # the block's results stand, and the shell ends with its sandbox
            self.close()


class AsyncShell(BaseShell, Awaiting):
    """`Shell`, with `await` and `async with`."""

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        with suppress(SandboxdError):
            await self.close()
