"""Byte streams to sockets in the sandbox. They share the link, and so outlast its dropped connections."""

import asyncio
import errno
import os
import secrets
from collections.abc import Callable
from contextlib import suppress

from sandboxd.errors import SandboxdError
from sandboxd.guestlink import wire
from sandboxd.guestlink.channel import Channel, Request
from sandboxd.guestlink.wire import Kind, Refusal


async def open_stream(
    channel: Channel, kind: Kind, body: bytes, explain: Callable[[Refusal], SandboxdError]
) -> "GuestStream":
    stream = GuestStream(channel)
    try:
        reply = await channel.call(kind, stream.handle + body, prompt=False)
        if isinstance(reply, Refusal):
            raise explain(reply)
    except BaseException:
        stream.close()
        raise
    return stream


class GuestStream:
    """For one reader and one writer at a time. A read may be cancelled and made again."""

    def __init__(self, channel: Channel) -> None:
        self.handle = secrets.token_bytes(8)
        self._channel = channel
        self._sent = self._received = 0
        self._sending: Request | None = None
        self._receiving: Request | None = None
        self._closed = False

    async def read(self) -> bytes:
        self._receiving = self._receiving or self._submit(Kind.RECEIVE, self._received)
        if piece := await self._answer(self._receiving):
            self._received += len(piece)
            # The next piece travels while the caller passes this one on.
            self._receiving = self._submit(Kind.RECEIVE, self._received)
        return piece

    async def write(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            piece = rest[: wire.PIECE]
            self._sending = self._submit(Kind.SEND, self._sent, piece)
            taken = int.from_bytes(await self._answer(self._sending), "little") - self._sent
            if not 0 <= taken <= len(piece):
                raise self._channel.close_as_broken(wire.Garbage("an impossible count of bytes sent"))
            self._sent, rest = self._sent + taken, rest[taken:]

    async def write_eof(self) -> None:
        self._sending = self._submit(Kind.SEND, self._sent)
        await self._answer(self._sending)

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        for request in filter(None, (self._sending, self._receiving)):
            self._channel.abandon(request)
            if not request.answer.done():
                request.answer.set_result(Refusal(wire.Reason.STREAM_FAILED, errno.ECONNABORTED))
        # Not a notice, which an agent without streams would answer. Nobody waits for it.
        with suppress(SandboxdError):
            self._channel.submit(Kind.CLOSE, self.handle)

    def _submit(self, kind: Kind, offset: int, data: bytes | memoryview = b"") -> Request:
        if self._closed:
            raise ConnectionAbortedError("the stream is closed")
        return self._channel.submit(kind, self.handle + wire.encode_serial(offset) + data, prompt=False)

    async def _answer(self, request: Request) -> bytes:
        await asyncio.shield(request.answer)
        if isinstance(reply := await self._channel.result(request), Refusal):
            raise ConnectionError(reply.errno, os.strerror(reply.errno))
        return reply
