"""When a request is sent again. `sync_transport` and `aio_transport` make the single attempts."""

import time
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterable, Awaitable, Callable, Iterable
from contextlib import aclosing
from dataclasses import dataclass, replace
from typing import Any, BinaryIO, cast

from sandboxd.client.calls import CHUNK, Call, T, as_bytes
from sandboxd.client.endpoint import CONNECT_TIMEOUT, Endpoint
from sandboxd.errors import DaemonUnavailable

#: An upload. Only the asyncio client takes an async iterable.
Source = BinaryIO | Iterable[bytes] | AsyncIterable[bytes]


@dataclass
class NotSent(Exception):
    """No connection was made, so any call may be tried again."""

    error: DaemonUnavailable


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
    #: What a call raises when its caller gives up.
    interruption: type[BaseException]

    def __init__(self, endpoint: Endpoint, retry_for: float) -> None:
        self._endpoint = endpoint
        self._retry_for = retry_for
        # Until then a failure more likely means a wrong address than a restart, and is reported at once.
        self._has_connected = False

    async def send(self, call: Call[T], source: Source | None = None) -> T:
        return call.decode(200, b"".join([piece async for piece in self.receive(call, source, whole=True)]))

    async def receive(
        self, call: Call[Any], source: Source | None = None, *, whole: bool = False
    ) -> AsyncGenerator[bytes, None]:
        """The reply's body, `whole` or in pieces. Once a piece is handed over, a reply that is cut raises."""
        retries, upload = Retries(self._retry_for), None if source is None else Upload(source, self._read)
        while True:
            began = time.monotonic()
            try:
                async with aclosing(self._attempt(call, upload)) as pieces:
                    if whole:
                        yield b"".join([piece async for piece in pieces])
                    async for piece in pieces:
                        call = replace(call, repeatable=False)
                        yield piece
                return
            except NotSent as failure:
                error, again = failure.error, call.patient
            except DaemonUnavailable as failure:
                error, again, call = failure, call.repeatable, replace(call, first_try=False)
            if upload and upload.error:
                raise upload.error
            if not (again and self._has_connected) or (delay := retries.next_delay(began)) is None:
                raise error
            await self._sleep(delay)

    async def _read(self, file: BinaryIO) -> bytes:
        return file.read(CHUNK)

    @abstractmethod
    def _attempt(self, call: Call[Any], upload: Upload | None) -> AsyncGenerator[bytes, None]:
        """Send `call` once, and yield the reply's body. A refusal raises its error."""

    @abstractmethod
    async def _sleep(self, seconds: float) -> None: ...

    @abstractmethod
    async def close(self) -> None: ...
