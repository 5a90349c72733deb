"""A sandbox's open byte streams."""

import asyncio
import copy
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import Protocol, TypeVar

from sandboxd.background import Background
from sandboxd.engine.commands.table import Commands
from sandboxd.errors import FileError, InvalidRequest, LimitExceeded, PortClosed, SandboxdError
from sandboxd.guestlink import PIECE, GuestLink, OldAgent
from sandboxd.guestlink.files import in_one_piece
from sandboxd.model.command import Output, StartRequest
from sandboxd.model.network import AGENT
from sandboxd.streams import Stream

T = TypeVar("T")

MOST_STREAMS = 1024
# Where a sandbox of the first release gets today's agent, for its tools. It is not on the sandbox's disk.
_LENT_AGENT = "/dev/shm/.sandboxd-agent"


class Ask(Protocol):
    async def __call__(self, call: Awaitable[T]) -> T: ...


class Streams:
    def __init__(self, link: GuestLink, commands: Commands, work: Background, ask: Ask, agent: Path) -> None:
        self._agent = agent
        self._link, self._commands, self._work, self._ask = link, commands, work, ask
        self.count = 0

    async def connect(self, port: int) -> Stream:
        if not 0 < port < 65536:
            raise InvalidRequest(f"there is no port {port}", "use 1 to 65535")
        try:
            return await self._open(lambda: self._link.connect(port))
        except OldAgent:
            refused = PortClosed(f"nothing listens on port {port} of the sandbox")
            return await self._through_command([AGENT, "--connect", str(port)], refused)

    async def start_tool(self, arguments: list[str]) -> Stream:
        """The stdin and stdout of one of guest/tools.c's tools."""
        try:
            return await self._open(lambda: self._link.start_tool(arguments))
        except OldAgent:
            program = in_one_piece(await asyncio.to_thread(self._agent.read_bytes))
            await self._ask(self._link.write_file(_LENT_AGENT, program, mode=0o700))
            return await self._through_command(
                [_LENT_AGENT, *arguments], FileError("the agent's tool failed")
            )

    async def _open(self, dial: Callable[[], Awaitable[Stream]]) -> Stream:
        await self._commands.may_start()
        if self.count >= MOST_STREAMS:
            raise LimitExceeded(f"{MOST_STREAMS} connections to the sandbox are open already", "close some")
        self.count += 1
        try:
            return _LeasedStream(await self._ask(dial()), self._ask, self._closed)
        except BaseException:
            self._closed()
            raise

    def _closed(self) -> None:
        self.count -= 1
        self._commands.note_activity()

    async def _through_command(self, argv: list[str], failure: SandboxdError) -> Stream:
        request = StartRequest(
            command=argv, user="root", cwd="/", keep_stdin=True, lossless=True, max_output=PIECE
        )
        return _CommandStream(self._commands, await self._commands.start(request), self._work, failure)


class _LeasedStream:
    """Its calls raise why the sandbox ended."""

    def __init__(self, stream: Stream, ask: Ask, on_close: Callable[[], None]) -> None:
        self._stream, self._ask = stream, ask
        self._on_close: Callable[[], None] | None = on_close

    async def read(self) -> bytes:
        return await self._ask(self._stream.read())

    async def write(self, data: bytes) -> None:
        await self._ask(self._stream.write(data))

    async def write_eof(self) -> None:
        await self._ask(self._stream.write_eof())

    def close(self) -> None:
        if on_close := self._on_close:
            self._on_close = None
            self._stream.close()
            on_close()


class _CommandStream:
    """A command's stdin and stdout, for the first release's agent, which has no streams."""

    def __init__(self, commands: Commands, command_id: str, work: Background, failure: SandboxdError) -> None:
        self._commands, self._id, self._work, self._failure = commands, command_id, work, failure
        self._last = Output()

    async def read(self) -> bytes:
        while not (last := self._last).result:
            self._last = await self._commands.output(self._id, last.stdout_offset, last.stderr_offset)
            if self._last.stdout:
                return self._last.stdout
        if last.result.exit_code:
            raise copy.copy(self._failure)
        return b""

    async def write(self, data: bytes) -> None:
        await self._commands.write_stdin(self._id, data, False)

    async def write_eof(self) -> None:
        await self._commands.write_stdin(self._id, b"", True)

    def close(self) -> None:
        self._work.start(self._end())

    async def _end(self) -> None:
        with suppress(SandboxdError):
            await self._commands.kill(self._id)
            await self._commands.wait(self._id)
