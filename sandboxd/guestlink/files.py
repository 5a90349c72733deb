"""File transfers, a few pieces in flight at a time."""

import secrets
from collections import deque
from collections.abc import AsyncIterable, AsyncIterator
from typing import Self

from sandboxd.errors import FileError
from sandboxd.guestlink import refusals, wire
from sandboxd.guestlink.channel import Channel, Request

#: Pieces in flight: enough to keep vsock's 256 KiB of credit in use.
_WINDOW = 4


async def in_one_piece(data: bytes) -> AsyncIterator[bytes]:
    yield data


async def write_file(
    channel: Channel, path: str, chunks: AsyncIterable[bytes], mode: int | None, user: str
) -> int:
    handle = secrets.randbits(64)
    in_flight: deque[Request] = deque()
    unsent = bytearray()
    sent = 0

    async def send_piece(*, last: bool) -> None:
        nonlocal sent
        piece = bytes(memoryview(unsent)[: wire.PIECE])
        del unsent[: wire.PIECE]
        body = wire.encode_file_write(handle, path, user, mode, piece, first=not sent, last=last)
        in_flight.append(channel.submit(wire.Kind.FILE_WRITE, body))
        sent += len(piece)
        while len(in_flight) > (0 if last else _WINDOW - 1):
            if isinstance(reply := await channel.result(in_flight.popleft()), wire.Refusal):
                raise refusals.about_file(reply, "write", path, user)

    try:
        async for chunk in chunks:
            for start in range(0, len(chunk), wire.PIECE):
                unsent += memoryview(chunk)[start : start + wire.PIECE]
                # Something is always held back, to travel with the mark of the last piece.
                if len(unsent) > wire.PIECE:
                    await send_piece(last=False)
        await send_piece(last=True)
    finally:
        for request in in_flight:
            channel.abandon(request)
        channel.notify(wire.Kind.FILE_CLOSE, wire.encode_serial(handle))
    return sent


async def open_file(channel: Channel, path: str) -> "GuestFile":
    handle = secrets.randbits(64)
    try:
        reply = await channel.call(wire.Kind.FILE_OPEN, wire.encode_file_open(handle, path))
    except BaseException:
        channel.notify(wire.Kind.FILE_CLOSE, wire.encode_serial(handle))
        raise
    if isinstance(reply, wire.Refusal):
        raise refusals.about_file(reply, "read", path)
    try:
        return GuestFile(channel, handle, path, *wire.decode_file_open(reply))
    except wire.Garbage as garbage:
        raise channel.close_as_broken(garbage) from None


class GuestFile:
    """An open file. Iterating reads to its end, whatever `size` says, and then closes it."""

    def __init__(self, channel: Channel, handle: int, path: str, size: int, mode: int, first: bytes) -> None:
        self.size = size
        self.mode = mode
        self._channel = channel
        self._handle = handle
        self._path = path
        self._first = first
        self._requested = len(first)
        self._in_flight: deque[Request] = deque()
        # The agent has already closed a file that fitted in one piece.
        self._open = len(first) >= wire.PIECE
        self._ended = not self._open

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        piece, self._first = self._first, b""
        if not piece and not self._ended:
            try:
                piece = await self._next_piece()
            except BaseException:
                self.close()
                raise
        if not piece:
            raise StopAsyncIteration
        return piece

    async def _next_piece(self) -> bytes:
        if not self._open:
            raise FileError(f"cannot read {self._path!r}: it was closed before its end")
        while not self._in_flight or (len(self._in_flight) < _WINDOW and self._requested <= self.size):
            body = wire.encode_file_read(self._handle, self._requested)
            self._in_flight.append(self._channel.submit(wire.Kind.FILE_READ, body))
            self._requested += wire.PIECE
        reply = await self._channel.result(self._in_flight[0])
        if isinstance(reply, wire.Refusal):
            raise refusals.about_file(reply, "read", self._path)
        if self._in_flight:
            self._in_flight.popleft()
        if len(reply) < wire.PIECE:
            self._ended = True
            self.close()
        return reply

    def close(self) -> None:
        if not self._open:
            return
        self._open = False
        while self._in_flight:
            request = self._in_flight.pop()
            self._channel.abandon(request)
            if not request.answer.done():
                request.answer.set_result(FileError(f"cannot read {self._path!r}: it was closed"))
        self._channel.notify(wire.Kind.FILE_CLOSE, wire.encode_serial(self._handle))
