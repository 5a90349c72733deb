"""Two-way byte streams, and the joining of two."""

import asyncio
import sys
from contextlib import closing, suppress
from typing import Any, Protocol

from sandboxd.errors import SandboxdError
from sandboxd.model.units import KIB

PIECE = 128 * KIB
#: For `create_unix_server`. From Python 3.13, closing one would unlink a socket that another process holds.
KEEP_FILE: dict[str, Any] = {"cleanup_socket": False} if sys.version_info >= (3, 13) else {}
_BROKEN = (OSError, SandboxdError)
# Once one side has finished sending it may be gone for good, and the other might never notice.
_HALF_OPEN_SILENCE = 600.0


class Stream(Protocol):
    """Bytes both ways, for one reader and one writer. A broken one raises OSError or SandboxdError."""

    async def read(self) -> bytes:
        """Empty once the other end has finished sending."""

    async def write(self, data: bytes) -> None:
        """Waits for room."""

    async def write_eof(self) -> None: ...
    def close(self) -> None: ...


class SocketStream:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer

    async def read(self) -> bytes:
        return await self._reader.read(PIECE)

    async def write(self, data: bytes) -> None:
        self._require_open()
        self._writer.write(data)
        await self._writer.drain()

    async def write_eof(self) -> None:
        self._require_open()
        if self._writer.can_write_eof():
            self._writer.write_eof()
        else:  # asyncio's TLS has no half-close
            self._writer.close()

    def close(self) -> None:
        self._writer.close()

    def _require_open(self) -> None:
        if self._writer.is_closing():  # uvloop would raise RuntimeError
            raise ConnectionResetError("the connection is closed")


async def join(one: Stream, other: Stream, *, raise_broken: bool = False) -> None:
    """Copy both ways until both ways have ended or a stream breaks, and then close both streams."""
    moved = False

    async def copy(source: Stream, target: Stream) -> None:
        nonlocal moved
        while data := await source.read():
            moved = True
            try:
                await target.write(data)
            except _BROKEN:  # it has stopped reading, and its last words may still be on their way
                return
        with suppress(*_BROKEN):
            await target.write_eof()

    copies = [asyncio.create_task(copy(one, other)), asyncio.create_task(copy(other, one))]
    with closing(one), closing(other), suppress(*(() if raise_broken else _BROKEN)):
        try:
            ended, rest = await asyncio.wait(copies, return_when=asyncio.FIRST_COMPLETED)
            ended.pop().result()
            moved = True
            while rest and moved:
                moved = False
                ended, rest = await asyncio.wait(rest, timeout=_HALF_OPEN_SILENCE)
            for task in ended:
                task.result()
        finally:
            for task in copies:
                if not task.cancel() and not task.cancelled():
                    task.exception()  # or asyncio would log it
