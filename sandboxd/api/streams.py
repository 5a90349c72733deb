"""A socket as a `Stream`, and the joining of two streams."""

import asyncio
from contextlib import closing, suppress

from sandboxd.errors import SandboxdError
from sandboxd.model.units import KIB
from sandboxd.service import Stream

PIECE = 128 * KIB
_BROKEN = (OSError, SandboxdError)
# Once one side has finished sending it may be gone for good, and the other might never notice.
_HALF_OPEN_SILENCE = 600.0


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
        self._writer.write_eof()

    def close(self) -> None:
        self._writer.close()

    def _require_open(self) -> None:
        if self._writer.is_closing():  # uvloop would raise RuntimeError
            raise ConnectionResetError("the connection is closed")


async def join(one: Stream, other: Stream) -> None:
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
    with closing(one), closing(other), suppress(*_BROKEN):
        try:
            ended, rest = await asyncio.wait(copies, return_when=asyncio.FIRST_COMPLETED)
            ended.pop().result()
            moved = True
            while rest and moved:
                moved = False
                _, rest = await asyncio.wait(rest, timeout=_HALF_OPEN_SILENCE)
        finally:
            for task in copies:
                if not task.cancel() and not task.cancelled():
                    task.exception()  # or asyncio would log it
