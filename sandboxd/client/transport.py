"""When a request is sent again, given up or undone. The two clients' transports make the attempts."""

import errno
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterable, Awaitable, Callable, Coroutine, Iterable
from contextlib import aclosing, suppress
from dataclasses import dataclass, replace
from typing import Any, BinaryIO, cast

from sandboxd.client import silence as silences
from sandboxd.client.calls import CHUNK, Call, T, as_bytes
from sandboxd.client.endpoint import CONNECT_TIMEOUT, Endpoint
from sandboxd.client.silence import Silence, Stalled
from sandboxd.errors import DaemonUnavailable, InvalidRequest, SandboxdError

#: How long a caller that has given up waits for the clean-up, which then goes on without it.
CLEAN_UP_WAIT = 3.0
_PROBE = Call("GET", "/healthz", bytes, repeatable=False, patient=False)
_OUT_OF_SOCKETS = (errno.EMFILE, errno.ENFILE, errno.EADDRNOTAVAIL)
# A stream cannot be asked for again, and a fork may hold its sandbox still for a while.
_STREAM_OVERDUE = 120.0

Work = Callable[[], Awaitable[object]]
#: An upload. Only the asyncio client takes an async iterable.
Source = BinaryIO | Iterable[bytes] | AsyncIterable[bytes]


@dataclass
class NotSent(Exception):
    """No connection was made, so any call may be tried again."""

    cause: OSError


class Upload:
    """A body that can be sent only once. `error` keeps its source's failure from passing as the network's."""

    def __init__(self, source: Source, read: Callable[[BinaryIO], Awaitable[bytes]]) -> None:
        self._source, self._read = source, read
        self._used = False
        self.error: Exception | None = None

    async def __aiter__(self) -> AsyncGenerator[bytes, None]:
        # aiohttp repeats a PUT whose connection broke, which would store only the rest of the stream.
        if self._used:
            raise ConnectionResetError("the connection broke during an upload")
        self._used = True
        try:
            if isinstance(self._source, AsyncIterable):
                async for chunk in self._source:
                    yield as_bytes(chunk)
            elif hasattr(self._source, "read"):
                while chunk := await self._read(cast(BinaryIO, self._source)):
                    yield as_bytes(chunk)
            else:
                for chunk in self._source:
                    yield as_bytes(chunk)
        except Exception as error:
            self.error = error
            raise


class Retries:
    """Paces the attempts at one call through a restart of the daemon."""

    def __init__(self, patience: float) -> None:
        self._patience = patience
        self._deadline: float | None = None
        self._delay = 0.0

    def next_delay(self, attempt_began: float) -> float | None:
        """None once it is time to give up."""
        now = time.monotonic()
        # A long attempt was being served, so its failure starts a new outage.
        if self._deadline is None or now - attempt_began > 2 * CONNECT_TIMEOUT:
            self._deadline = now + self._patience
        self._delay = min(1.0, self._delay * 2 or 0.02)
        return self._delay if now < self._deadline else None


class Transport(ABC):
    def __init__(self, endpoint: Endpoint, retry_for: float) -> None:
        self._endpoint = endpoint
        self._retry_for = retry_for
        # Until then a failure more likely means a wrong address than a restart, and is reported at once.
        self._has_connected = False
        self._replies = 0
        self._next_probe = 0.0

    async def send(self, call: Call[T], source: Source | None = None, *, undo: Work | None = None) -> T:
        """`undo` runs if the caller gives up: by a cancel, Ctrl-C or what another signal's handler raises."""
        try:
            pieces = [piece async for piece in self.receive(call, source, whole=True)]
        except BaseException as error:
            if undo and not isinstance(error, SandboxdError | GeneratorExit):
                await self.clean_up(undo)
            raise
        return call.decode(200, b"".join(pieces))

    async def receive(
        self, call: Call[Any], source: Source | None = None, *, whole: bool = False
    ) -> AsyncGenerator[bytes, None]:
        """The reply's body, `whole` or in pieces. Once a piece is handed over, a reply that is cut raises."""
        retries, upload = Retries(self._retry_for), None if source is None else Upload(source, self._read)
        probe = (lambda: None) if call is _PROBE else self._probe
        silence = Silence(lambda: self._replies, probe, self._retry_for, call.overdue_after)
        while True:
            began, has_body, kept = time.monotonic(), False, list[bytes]()
            silence.moved()
            try:
                async with aclosing(self._attempt(call, upload, silence)) as attempt:
                    async for piece in attempt:
                        self._replies += 1
                        silence.moved()
                        has_body = True
                        if whole:
                            kept.append(piece)
                        else:
                            call, silence.overdue_after = replace(call, repeatable=False), _STREAM_OVERDUE
                            yield piece
            except NotSent as failure:
                self._has_connected |= failure.cause.errno == errno.EAGAIN  # a listener whose queue is full
                self._replies += failure.cause.errno in _OUT_OF_SOCKETS  # which is not the daemon's silence
                error, again = self._endpoint.unreachable(failure.cause), call.patient
            except Stalled:
                if silence.is_total or not call.repeatable:
                    raise self._endpoint.silent(max(silence.of_daemon, silence.of_connection)) from None
                # The daemon answers others, so either this reply was lost on its way, or the call is slow.
                silence.overdue_after *= 2
                call = replace(call, first_try=False)
                continue
            except DaemonUnavailable as failure:
                error, again, call = failure, call.repeatable, replace(call, first_try=False)
                if has_body:
                    await self._raise_cause(call)
                    error = self._endpoint.cut_short()
            except SandboxdError:
                self._replies += 1
                raise
            else:
                self._replies += 1
                for piece in kept:
                    yield piece
                return
            if upload and upload.error:
                raise upload.error
            if not (again and self._has_connected) or (delay := retries.next_delay(began)) is None:
                raise error
            await self._sleep(delay)

    async def clean_up(self, work: Work) -> None:
        """A silent daemon must not hold up a caller that has given up, nor a second cancel stop the work."""
        await self._wait(self._spawn(_quietly(work)), CLEAN_UP_WAIT)

    async def _raise_cause(self, call: Call[Any]) -> None:
        for check in call.checks:
            try:
                await self.send(replace(check, repeatable=False, patient=False))
            except SandboxdError as error:
                # These say only that the check failed. The first release refuses one as an invalid request.
                if type(error) not in (SandboxdError, DaemonUnavailable, InvalidRequest):
                    raise

    def _probe(self) -> None:
        """One for all the calls that wait."""
        if (now := time.monotonic()) >= self._next_probe:
            self._next_probe = now + silences.STEP / 2
            self._spawn(_quietly(lambda: self.send(_PROBE)))

    async def offload(self, work: Callable[[], T]) -> T:
        """Do work that blocks. The asyncio client does it in a thread."""
        return work()

    async def _read(self, file: BinaryIO) -> bytes:
        return await self.offload(lambda: file.read(CHUNK))

    @abstractmethod
    def _attempt(
        self, call: Call[Any], upload: Upload | None, silence: Silence
    ) -> AsyncGenerator[bytes, None]:
        """Send `call` once, and yield the reply's body. A refusal raises its error."""

    @abstractmethod
    def _spawn(self, work: Coroutine[Any, Any, None]) -> Any:
        """Start a thread or a task, for `_wait`."""

    @abstractmethod
    async def _wait(self, spawned: Any, seconds: float) -> None: ...

    @abstractmethod
    async def _sleep(self, seconds: float) -> None: ...

    @abstractmethod
    async def close(self) -> None: ...


async def _quietly(work: Work) -> None:
    with suppress(SandboxdError):
        await work()
