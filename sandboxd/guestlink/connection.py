"""One connection to an agent, from the handshake until it breaks."""

import asyncio
import socket
from collections.abc import Callable
from typing import cast

from sandboxd.guestlink import wire

_FIRST_NO_OP = 0.02


class Connection(asyncio.Protocol):
    def __init__(
        self,
        on_greeted: Callable[[], None],
        on_reply: Callable[[int, wire.Reply], None],
        on_end: Callable[[wire.Garbage | None], None],
    ) -> None:
        """`on_greeted` comes before the other two, and none is called after `abort`."""
        self._on_greeted, self._on_reply, self._on_end = on_greeted, on_reply, on_end
        self._decoder = wire.ReplyDecoder()
        self._transport: asyncio.Transport | None = None
        #: Gives what went wrong, if anything.
        self._greeting: asyncio.Future[Exception | None] = asyncio.get_running_loop().create_future()
        self._established = False
        self._no_op_timer: asyncio.TimerHandle | None = None

    async def greet(self, sock: socket.socket, send_hello: Callable[["Connection"], None]) -> None:
        """Take over the socket and shake hands. Raises OSError or Garbage."""
        try:
            await asyncio.get_running_loop().create_unix_connection(lambda: self, sock=sock)
            send_hello(self)
            self._send_no_op_after(_FIRST_NO_OP)
            if failure := await self._greeting:
                raise failure
        except BaseException:
            if not self._established:
                self.abort()
            raise
        finally:
            if self._no_op_timer:
                self._no_op_timer.cancel()

    def _send_no_op_after(self, seconds: float) -> None:
        """A restored guest may reset this connection in silence, and says so only when more arrives on it."""

        def send() -> None:
            self.write(wire.NO_OP)
            self._send_no_op_after(2 * seconds)

        self._no_op_timer = asyncio.get_running_loop().call_later(seconds, send)

    def write(self, data: bytes) -> None:
        if self._transport is not None and not self._transport.is_closing():
            self._transport.write(data)

    def abort(self) -> None:
        self._established = False
        transport, self._transport = self._transport, None
        if transport is not None:
            transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        try:
            for serial, reply in self._decoder.feed(data):
                if self._established:
                    self._on_reply(serial, reply)
                elif not self._greeting.done():
                    self._take_greeting(reply)
        except wire.Garbage as garbage:
            self._end(garbage)

    def _take_greeting(self, reply: wire.Reply) -> None:
        if self._no_op_timer is None:
            raise wire.Garbage("an answer before the hello")
        if (version := wire.decode_greeting(reply)) != wire.VERSION:
            raise wire.Garbage(f"protocol version {version}, where this daemon speaks {wire.VERSION}")
        self._established = True
        self._greeting.set_result(None)
        self._on_greeted()

    def eof_received(self) -> None:
        # Left to itself, the transport would first wait for its unsent bytes to drain.
        self._end(None)

    def connection_lost(self, exc: Exception | None) -> None:
        self._transport = None
        self._end(None)

    def _end(self, garbage: wire.Garbage | None) -> None:
        established = self._established
        self.abort()
        if established:
            self._on_end(garbage)
        elif not self._greeting.done():
            self._greeting.set_result(garbage or ConnectionResetError("the connection closed unanswered"))
