"""The daemon's side of a restorer."""

import asyncio
import itertools
import socket
import subprocess
import sys
from pathlib import Path
from typing import Any, cast

import msgspec

from sandboxd.host import journal
from sandboxd.host.outbox import Outbox
from sandboxd.host.slots import Slots

_encoder = msgspec.json.Encoder(enc_hook=str)
# How long a call may run on after its caller has given up. Past that, the restorer counts as hung.
_PATIENCE = 30.0


class Restorer:
    """One NUMA node's restorer. Its process starts at the first call, and at the next after it has died."""

    def __init__(self, slots: Slots, node: int) -> None:
        self._slots = slots
        self._node = node
        self._link: _Link | None = None

    @property
    def pid(self) -> int | None:
        return self._link.process.pid if self._link else None

    async def call(self, op: str, *arguments: object) -> Any:
        """Runs a function of `server`, and raises its OSError. A cancelled call may still be running."""
        return _result(await self._send(op, arguments))

    async def call_to_its_end(self, op: str, *arguments: object) -> None:
        """As `call`, but a cancelled caller waits for the end too, or its clean-up would race the work."""
        reply, link = self._send(op, arguments), self._link
        try:
            _result(await asyncio.shield(reply))
        except asyncio.CancelledError:
            if not (await asyncio.wait([reply], timeout=_PATIENCE))[0] and link and not link.closed:
                journal.log("warning", "restorer_hung", f"the restorer of NUMA node {self._node} hung")
                link.close()
            raise

    def close(self) -> None:
        if self._link:
            self._link.close()

    def _send(self, op: str, arguments: tuple[object, ...]) -> asyncio.Future[list[Any]]:
        if self._link is None or self._link.closed:
            self._link = _Link()
            self._slots.move_to_node(self._node, self._link.process.pid)
        return self._link.send(op, arguments)


def _result(reply: list[Any]) -> Any:
    if reply[2]:
        raise OSError(*reply[2])
    return reply[1]


class _Link(asyncio.Protocol):
    def __init__(self) -> None:
        ours, theirs = socket.socketpair()
        package_parent = str(Path(__file__).parents[3])
        code = f"import sys; sys.path.append({package_parent!r}); import {__package__}.server as s; s.main()"
        with theirs:
            self.process = subprocess.Popen([sys.executable, "-I", "-S", "-c", code], stdin=theirs.fileno())
        self.closed = False
        self._loop = asyncio.get_running_loop()
        self._serials = itertools.count()
        self._replies: dict[int, asyncio.Future[list[Any]]] = {}
        self._transport: asyncio.Transport | None = None
        self._unsent = self._inbox = b""
        self._outbox = Outbox(self._write)
        self._opening = self._loop.create_task(self._loop.create_unix_connection(lambda: self, sock=ours))

    def send(self, op: str, arguments: tuple[object, ...]) -> asyncio.Future[list[Any]]:
        serial = next(self._serials)
        self._outbox.add(_encoder.encode((serial, op, *arguments)) + b"\n")
        reply = self._replies[serial] = self._loop.create_future()
        return reply

    def _write(self, lines: bytes) -> None:
        if self._transport is None:
            self._unsent += lines
        elif not self._transport.is_closing():
            self._transport.write(lines)

    def close(self) -> None:
        self.closed = True
        self.process.kill()
        self.process.wait()
        if self._transport:
            self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._transport.write(self._unsent)

    def data_received(self, data: bytes) -> None:
        *lines, self._inbox = (self._inbox + data).split(b"\n")
        for reply in map(msgspec.json.decode, lines):
            if not (future := self._replies.pop(reply[0])).done():
                future.set_result(reply)

    def connection_lost(self, exc: Exception | None) -> None:
        if not self.closed:
            self.close()
            journal.log("warning", "restorer_died", f"a restorer ended with status {self.process.returncode}")
        for serial, future in self._replies.items():
            if not future.done():
                future.set_result([serial, None, [None, "the restorer died", None]])
