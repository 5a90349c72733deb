"""Requests and replies that outlive connections: redialling, resending, and giving up."""

import asyncio
import copy
import secrets
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from sandboxd.errors import Origin, SandboxdError, SandboxLost
from sandboxd.guestlink import wire
from sandboxd.guestlink.connection import Connection
from sandboxd.guestlink.dial import Dial

# `patience`, the time that the agent may stay silent, is counted in ticks of one timer. So a request needs
# no timer of its own, and a stall of the daemon does not count against the guest.
_TICKS_OF_PATIENCE = 8
_TICKS_BEFORE_PING = 2
_TICKS_BEFORE_REDIAL = 3
_LONGEST_TICK = 3600.0
_FIRST_PAUSE = 0.001
_LONGEST_PAUSE = 0.05
#: A connection that lasted this many seconds is redialled without a pause.
_STABLE = 1.0
_MAX_HELD_NOTICES = 32


class AgentSilent(SandboxLost):
    """The way to the guest was open, and no answer came. Who is to blame is yet to be found out."""


@dataclass(slots=True)
class Request:
    serial: int
    kind: wire.Kind
    #: A function here is called again for each resend.
    body: bytes | Callable[[], bytes]
    #: Whether the agent answers without waiting for a command.
    prompt: bool
    answer: asyncio.Future[wire.Reply | SandboxdError]
    age: int = 0

    def frame(self) -> bytes:
        return wire.frame(self.kind, self.serial, self.body() if callable(self.body) else self.body)


class Channel:
    """Sends in order of serial, on every connection, so that the agent can tell what it has seen."""

    def __init__(self, dial: Dial, patience: float) -> None:
        self.connections = 0
        self._dial = dial
        self._patience = patience
        self._link_id = secrets.randbits(64)
        self._serial = 0
        self._pending: dict[int, Request] = {}
        #: Requests on this connection whose answers nobody waits for any more.
        self._abandoned: set[int] = set()
        #: Notices get no answer of their own. The answer to any later request confirms them.
        self._unconfirmed: deque[tuple[int, bytes]] = deque()
        self._held: list[bytes] = []
        self._connection: Connection | None = None
        self._dialler: asyncio.Task[None] | None = None
        self._dial_error = ""
        #: The last dial failed on the host, short of the guest.
        self._cut_off = False
        self._dialled_at = float("-inf")
        self._pause = 0.0
        self._timer: asyncio.TimerHandle | None = None
        self._quiet_ticks = 0
        self._closed: SandboxdError | None = None

    @property
    def patience(self) -> float:
        return self._patience

    @patience.setter
    def patience(self, seconds: float) -> None:
        self._patience = seconds
        for request in self._pending.values():
            request.age = 0
        if self._timer is not None:
            self._timer.cancel()
            self._start_timer()

    def submit(
        self, kind: wire.Kind, body: bytes | Callable[[], bytes] = b"", *, prompt: bool = True
    ) -> Request:
        """Send a request now. Pass the request to `result` or to `abandon`."""
        if self._closed is not None:
            raise copy.copy(self._closed)
        self._serial += 1
        request = Request(self._serial, kind, body, prompt, asyncio.get_running_loop().create_future())
        self._pending[request.serial] = request
        if self._connection is None:
            self._start_dialling()
        else:
            self._held.append(request.frame())
            self.flush()
        if self._timer is None:
            self._start_timer()
        return request

    async def result(self, request: Request) -> wire.Reply:
        try:
            answer = await request.answer
        except asyncio.CancelledError:
            self.abandon(request)
            raise
        if isinstance(answer, SandboxdError):
            raise copy.copy(answer)
        return answer

    async def call(
        self, kind: wire.Kind, body: bytes | Callable[[], bytes] = b"", *, prompt: bool = True
    ) -> wire.Reply:
        return await self.result(self.submit(kind, body, prompt=prompt))

    def abandon(self, request: Request) -> None:
        if self._pending.pop(request.serial, None) is None or self._connection is None:
            return
        self._abandoned.add(request.serial)
        if not request.prompt:
            self.notify(wire.Kind.CANCEL, wire.encode_serial(request.serial))

    def notify(self, kind: wire.Kind, body: bytes) -> None:
        """Send a notice along with the next request, so that it does not wake the guest."""
        if self._closed is not None:
            return
        self._serial += 1
        frame = wire.frame(kind, self._serial, body)
        self._unconfirmed.append((self._serial, frame))
        if self._connection is not None:
            self._held.append(frame)
            if len(self._held) >= _MAX_HELD_NOTICES:
                self.flush()

    def flush(self) -> None:
        if self._connection is not None and self._held:
            data = b"".join(self._held)
            self._held.clear()
            self._connection.write(data)

    def drop_connection(self) -> None:
        self._disconnect()
        if self._pending:
            self._start_dialling()

    def close(self, error: SandboxdError) -> None:
        if self._closed is None:
            self._closed = error
            self._unconfirmed.clear()
            self._fail_pending(error)

    def close_as_broken(self, garbage: wire.Garbage) -> SandboxdError:
        """Close the channel for good, and return the error to raise."""
        # An agent that has once greeted this daemon sends garbage only if the sandbox's code has meddled.
        origin: Origin = "sandbox" if self.connections else "host"
        error = SandboxLost(f"the sandbox's agent sent {garbage}", origin=origin)
        self.close(error)
        return copy.copy(error)

    def _fail_pending(self, error: SandboxdError) -> None:
        self._disconnect()
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
        pending, self._pending = self._pending, {}
        for request in pending.values():
            if not request.answer.done():
                request.answer.set_result(error)

    def _disconnect(self) -> None:
        if self._dialler is not None:
            self._dialler.cancel()
        self._dialler = None
        self._forget_connection()

    def _forget_connection(self) -> None:
        if self._connection is not None:
            self._connection.abort()
        self._connection = None
        self._abandoned.clear()
        self._held.clear()

    def _on_reply(self, serial: int, reply: wire.Reply) -> None:
        self._quiet_ticks = 0
        if (request := self._pending.pop(serial, None)) is not None:
            if not request.answer.done():
                request.answer.set_result(reply)
        elif serial in self._abandoned:
            self._abandoned.remove(serial)
        else:
            raise wire.Garbage("an answer to no request")
        while self._unconfirmed and self._unconfirmed[0][0] < serial:
            self._unconfirmed.popleft()

    def _on_end(self, garbage: wire.Garbage | None) -> None:
        if garbage is None:
            self.drop_connection()
        else:
            self.close_as_broken(garbage)

    def _start_dialling(self) -> None:
        if self._dialler is None:
            self._dialler = asyncio.get_running_loop().create_task(self._keep_dialling())
        # Only prompt requests time out, so there must be one.
        if not any(request.prompt for request in self._pending.values()):
            self.submit(wire.Kind.PING)

    async def _keep_dialling(self) -> None:
        loop = asyncio.get_running_loop()
        deadline = min(self._patience / 64, 1.0)
        if loop.time() - self._dialled_at > _STABLE:
            self._pause = 0.0
        while self._pending:
            if self._pause:
                await asyncio.sleep(self._pause)
            self._pause = min(max(2 * self._pause, _FIRST_PAUSE), _LONGEST_PAUSE)
            self._dialled_at = loop.time()
            connection = Connection(self._on_greeted, self._on_reply, self._on_end)
            try:
                async with asyncio.timeout(deadline):
                    await connection.greet(await self._dial(), self._send_hello)
                return
            except TimeoutError:
                if self._dialler is not asyncio.current_task():  # the greeting came at the last moment
                    return
                deadline *= 2
                self._dial_error, self._cut_off = "the handshake hangs", False
            except OSError as error:
                self._dial_error, self._cut_off = error.strerror or str(error), bool(error.errno)
            except wire.Garbage as garbage:
                self._dialler = None
                self.close_as_broken(garbage)
                return
            self._forget_connection()
        self._dialler = None

    def _send_hello(self, connection: Connection) -> None:
        """With every request that is due, which saves a round trip to the guest."""
        frames = [
            (0, wire.frame(wire.Kind.HELLO, 0, wire.encode_hello(self._link_id))),
            *self._unconfirmed,
            *((serial, request.frame()) for serial, request in self._pending.items()),
        ]
        self._connection, self._held = connection, [frame for _, frame in sorted(frames)]
        self.flush()

    def _on_greeted(self) -> None:
        self.connections += 1
        self._dialler, self._dial_error, self._cut_off = None, "", False
        self._quiet_ticks = 0

    def _start_timer(self) -> None:
        tick = min(self._patience / _TICKS_OF_PATIENCE, _LONGEST_TICK)
        self._timer = asyncio.get_running_loop().call_later(tick, self._tick)

    def _tick(self) -> None:
        if not self._pending:
            self._timer = None
            return
        self._start_timer()
        self._quiet_ticks += 1
        oldest = 0
        for request in self._pending.values():
            if request.prompt:
                request.age += 1
                oldest = max(oldest, request.age)
        if oldest > _TICKS_OF_PATIENCE:
            detail = f" ({self._dial_error})" if self._dial_error else ""
            kind = SandboxLost if self._cut_off else AgentSilent
            self._fail_pending(
                kind(f"the sandbox's agent did not answer within {self._patience:g} s{detail}")
            )
        elif not oldest:
            if self._dialler or self._connection is None or self._quiet_ticks >= _TICKS_BEFORE_PING:
                self.submit(wire.Kind.PING)
        elif self._dialler is None and min(oldest, self._quiet_ticks) >= _TICKS_BEFORE_REDIAL:
            # A vsock connection can die in silence while its guest lives.
            self.drop_connection()
