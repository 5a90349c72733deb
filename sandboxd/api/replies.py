"""Replies that carry a command's output, within `limits.output_memory` for all of them together.

Large output stays in its guest until there is room for a piece of it. Its command has ended by then, so no
wait here counts against a time-out.
"""

import asyncio
from binascii import b2a_base64
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable

import msgspec
from aiohttp import web

from sandboxd.model.units import KIB
from sandboxd.service import Host, Sink

_JSON = "application/json"
# A socket takes this much at once.
_SMALL = 64 * KIB
# A piece of output, its base64, and the copy of that which the socket's buffer holds.
_PIECE_COST = 512 * KIB
_SLICE = 128 * KIB
#: Seconds. While memory is short, a reader who takes nothing for this long is cut off, and may ask again.
STALL = 10.0


class OutputMemory:
    """Whoever waits here holds nothing, and whoever holds some waits only for a guest or a reader.

    Both of those waits end, so there is no deadlock.
    """

    def __init__(self, host: Host) -> None:
        self.held = 0
        self._host = host
        self._line: deque[tuple[int, asyncio.Future[None]]] = deque()

    @property
    def limit(self) -> int:
        return self._host.config.limits.output_memory

    @property
    def is_short(self) -> bool:
        return bool(self._line) or self.held > self.limit

    def has_spare(self, size: int) -> bool:
        """Half is kept for replies that go out piece by piece."""
        return not self._line and self.held + size <= self.limit // 2

    async def take(self, size: int) -> None:
        turn = asyncio.get_running_loop().create_future()
        self._line.append((size, turn))
        self.add(0)
        try:
            await turn
        except asyncio.CancelledError:
            self.add(0 if turn.cancelled() else -size)
            raise

    def add(self, size: int) -> None:
        """For what is in memory already, or, if negative, has left it."""
        self.held += size
        while self._line and (self._line[0][1].done() or self.held + self._line[0][0] <= self.limit):
            wanted, turn = self._line.popleft()
            if not turn.done():
                self.held += wanted
                turn.set_result(None)


OUTPUT_MEMORY = web.AppKey("output_memory", OutputMemory)


async def output_response(
    request: web.Request, call: Callable[[Sink], Awaitable[object]]
) -> web.StreamResponse:
    """The JSON of what `call` gives. It is not made while other replies hold more than the limit."""
    memory = request.app[OUTPUT_MEMORY]
    if memory.held > memory.limit:
        await memory.take(0)
    reply = _Reply(request, memory)
    try:
        body = reply.rest_of(await call(reply.sink))
        if not reply.streams and len(body) <= _SMALL:
            return web.Response(body=body, content_type=_JSON)
        return await reply.finish(body)
    except Exception:
        if reply.response is None:
            raise
        # Ending it in order would pass a part off as the whole. The resent call gets the error.
        reply.cut()
        return reply.response
    finally:
        reply.hold(0)


class _Reply:
    """Gathered while memory is plentiful, which frees its sandbox early. Otherwise sent in pieces."""

    def __init__(self, request: web.Request, memory: OutputMemory) -> None:
        self.response: web.StreamResponse | None = None
        #: The names of those that the sink has been given.
        self.streams: list[str] = []
        self._request, self._memory = request, memory
        self._unsent: deque[bytes | memoryview] = deque()
        self._held = self._gathered = 0
        #: Base64 takes three bytes at a time.
        self._odd = b""

    def hold(self, size: int) -> None:
        if size != self._held:
            change, self._held = size - self._held, size
            self._memory.add(change)

    async def sink(self, name: str, pieces: AsyncIterator[bytes]) -> None:
        self._open(name)
        while True:
            if self.response is None and self._memory.has_spare(_PIECE_COST):
                self.hold(self._gathered + _PIECE_COST)
            else:
                await self._send()
                self.hold(0)
                await self._memory.take(_PIECE_COST)
                self._held = _PIECE_COST
            if not await self._add_next(pieces):
                return

    def rest_of(self, value: object) -> bytes:
        """The JSON that follows what the sink has had. A crash may have ended that early."""
        if not self.streams:
            return msgspec.json.encode(value)
        fields = {name: it for name, it in msgspec.to_builtins(value).items() if name not in self.streams}
        return self._end_of_stream() + msgspec.json.encode(fields)[1:]

    async def finish(self, rest: bytes) -> web.StreamResponse:
        self._add(memoryview(rest)[at : at + _SLICE] for at in range(0, len(rest), _SLICE))
        self.hold(self._gathered)
        response = await self._send(length=self._gathered)
        await response.write_eof()
        return response

    def cut(self) -> None:
        if self._request.transport:
            self._request.transport.abort()

    def _open(self, name: str) -> None:
        self._add([(self._end_of_stream() if self.streams else b"{") + b'"%b":"' % name.encode()])
        self.streams.append(name)

    def _end_of_stream(self) -> bytes:
        odd, self._odd = self._odd, b""
        return b2a_base64(odd, newline=False) + b'",'

    async def _add_next(self, pieces: AsyncIterator[bytes]) -> bool:
        if (piece := await anext(pieces, None)) is None:
            return False
        data = self._odd + piece
        even = len(data) - len(data) % 3
        self._odd = data[even:]
        self._add([b2a_base64(memoryview(data)[:even], newline=False)])
        return True

    def _add(self, pieces: Iterable[bytes | memoryview]) -> None:
        for piece in filter(None, pieces):
            self._unsent.append(piece)
            self._gathered += len(piece)

    async def _send(self, length: int | None = None) -> web.StreamResponse:
        if self.response is None:
            self.response = web.StreamResponse(headers={"Content-Type": _JSON})
            self.response.content_length = length
            await self.response.prepare(self._request)
        while self._unsent:
            await self._write(self.response, self._unsent.popleft())
        self._gathered = 0
        return self.response

    async def _write(self, response: web.StreamResponse, piece: bytes | memoryview) -> None:
        loop = asyncio.get_running_loop()
        timer: asyncio.TimerHandle

        def check() -> None:
            nonlocal timer
            if self._memory.is_short:
                self.cut()
            timer = loop.call_later(STALL, check)

        timer = loop.call_later(STALL, check)
        try:
            await response.write(piece)
        finally:
            timer.cancel()
