"""Calls between two of the daemon's processes, which run the same code and trust each other.

Either end may call a method of the other end's `handler`, by its name. Messages keep their order, and those
of one turn of the event loop go out together.
"""

import asyncio
import itertools
import pickle
import socket
import struct
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any, Self, cast

from sandboxd.background import Background, as_error
from sandboxd.errors import DaemonUnavailable
from sandboxd.model.status import ErrorBody

_SIZE = struct.Struct("I")
_TELL, _CALL, _HOLD, _DONE, _FAILED, _CANCEL, _LET_GO = range(7)


class Link(asyncio.Protocol):
    def __init__(self, handler: object = None) -> None:
        self._loop = asyncio.get_running_loop()
        self.closed: asyncio.Future[None] = self._loop.create_future()
        self._handler = handler
        self._transport: asyncio.Transport | None = None
        self._outbox: list[tuple[int, int, Any]] = []
        self._flushing = False
        self._inbox = bytearray()
        self._serials = itertools.count(1)
        self._replies: dict[int, asyncio.Future[Any]] = {}
        #: The other end's calls that are under way here, and its holds that have been answered.
        self._serving: dict[int, asyncio.Task[None]] = {}
        self._held: dict[int, asyncio.Future[None]] = {}
        self._work = Background()

    async def open(self, sock: socket.socket, handler: object = None) -> Self:
        self._handler = handler
        await self._loop.create_unix_connection(lambda: self, sock=sock)
        return self

    def tell(self, name: str, *arguments: object) -> None:
        """Of a plain method. Nothing comes back."""
        self._send(_TELL, 0, (name, arguments))

    async def call(self, name: str, *arguments: object) -> Any:
        """Of a coroutine method. Its errors are raised here, and a cancellation reaches it."""
        return await self._ask(_CALL, next(self._serials), name, arguments)

    @asynccontextmanager
    async def hold(self, name: str, *arguments: object, soon: bool = True) -> AsyncIterator[Any]:
        """Of a method that gives a context manager. That is cancelled only if its value never got here.

        Unless it must end `soon`, it ends with the next message, which spares the other end a wake-up.
        """
        value = await self._ask(_HOLD, serial := next(self._serials), name, arguments)
        try:
            yield value
        finally:
            self._send(_LET_GO, serial, None, soon)

    async def close(self) -> None:
        """Once all is sent."""
        if self._transport:
            self._flush()
            self._transport.close()
            await asyncio.shield(self.closed)
        await self._work.finish()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._flush()

    def data_received(self, data: bytes) -> None:
        inbox = self._inbox
        inbox += data
        while len(inbox) >= _SIZE.size and len(inbox) >= (end := _SIZE.size + _SIZE.unpack_from(inbox)[0]):
            messages = pickle.loads(inbox[_SIZE.size : end])
            del inbox[:end]
            for message in messages:
                self._receive(*message)

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed.set_result(None)
        for reply in self._replies.values():
            if not reply.done():
                reply.set_exception(_gone())
        for serial in list(self._serving):
            self._receive(_LET_GO if serial in self._held else _CANCEL, serial, None)

    async def _ask(self, kind: int, serial: int, name: str, arguments: tuple[object, ...]) -> Any:
        if self.closed.done():
            raise _gone()
        reply = self._replies[serial] = self._loop.create_future()
        self._send(kind, serial, (name, arguments))
        try:
            return await reply
        except asyncio.CancelledError:
            self._send(_CANCEL, serial, None)
            raise
        finally:
            del self._replies[serial]

    def _send(self, kind: int, serial: int, body: object, soon: bool = True) -> None:
        if not self.closed.done():
            self._outbox.append((kind, serial, body))
            if soon and not self._flushing:
                self._flushing = True
                self._loop.call_soon(self._flush)

    def _flush(self) -> None:
        self._flushing = False
        if self._outbox and self._transport and not self._transport.is_closing():
            messages, self._outbox = self._outbox, []
            data = pickle.dumps(messages, pickle.HIGHEST_PROTOCOL)
            self._transport.write(_SIZE.pack(len(data)) + data)

    def _receive(self, kind: int, serial: int, body: Any) -> None:
        if kind == _TELL:
            try:
                getattr(self._handler, body[0])(*body[1])
            except Exception as error:
                as_error(error)  # which logs it
        elif kind in (_CALL, _HOLD):
            task = self._work.start(self._serve(kind, serial, getattr(self._handler, body[0]), body[1]))
            self._serving[serial] = task
            task.add_done_callback(lambda _: self._serving.pop(serial))
        elif kind == _CANCEL:
            if serial in self._serving:
                self._serving[serial].cancel()
        elif kind == _LET_GO:
            if not (held := self._held.pop(serial)).done():
                held.set_result(None)
        elif (reply := self._replies.get(serial)) and not reply.done():
            reply.set_result(body) if kind == _DONE else reply.set_exception(body.to_error())

    async def _serve(self, kind: int, serial: int, method: Callable[..., Any], arguments: Any) -> None:
        try:
            if kind == _CALL:
                self._send(_DONE, serial, await method(*arguments))
                return
            async with method(*arguments) as value:
                self._send(_DONE, serial, value)
                held = self._held[serial] = self._loop.create_future()
                await held
        except Exception as error:
            self._send(_FAILED, serial, ErrorBody.of(as_error(error)))
        finally:
            self._held.pop(serial, None)


def _gone() -> DaemonUnavailable:
    return DaemonUnavailable("one of the daemon's processes is restarting")
