"""HTTP on asyncio."""

import asyncio
import errno
import socket
import time
from collections.abc import AsyncIterable, AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import Any, TypeVar

import aiohttp
from yarl import URL

from sandboxd.client.calls import Call, error_in
from sandboxd.client.endpoint import CONNECT_TIMEOUT, Endpoint, Retries, keep_alive
from sandboxd.errors import DaemonUnavailable

T = TypeVar("T")
# A connection for each waiting call: any bound would let queued creates block the destroys they wait for.
_NO_LIMIT = 0
_NOT_CONNECTED = (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError)


class AsyncTransport:
    def __init__(self, endpoint: Endpoint, retry_for: float) -> None:
        self._endpoint = endpoint
        self._retry_for = retry_for
        scheme = "https" if endpoint.tls else "http"
        self._base = str(URL.build(scheme=scheme, host=endpoint.host, port=endpoint.port)) + endpoint.prefix
        self._session: aiohttp.ClientSession | None = None
        # Until then a failure more likely means a wrong address than a restart, and is reported at once.
        self._has_connected = False

    async def send(self, call: Call[T], chunks: AsyncIterable[bytes] | None = None) -> T:
        retries = Retries(self._retry_for)
        while True:
            began = time.monotonic()
            try:
                async with self._exchange(call, chunks, retries) as response:
                    return call.decode(response.status, await response.read())
            except DaemonUnavailable:
                delay = retries.next_delay(began) if call.repeatable and self._has_connected else None
                if delay is None:
                    raise
                call = replace(call, first_try=False)
                await asyncio.sleep(delay)

    async def receive(self, call: Call[T]) -> AsyncIterator[bytes]:
        """The reply's body in pieces. One that is cut short raises."""
        async with self._exchange(call, None, Retries(self._retry_for)) as response:
            if response.status >= 300:
                raise error_in(response.status, await response.read())
            async for chunk in response.content.iter_any():
                yield chunk

    async def close(self) -> None:
        if self._session:
            session, self._session = self._session, None
            await session.close()

    @asynccontextmanager
    async def _exchange(
        self, call: Call[T], chunks: AsyncIterable[bytes] | None, retries: Retries
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        source = None if chunks is None else _Source(chunks)
        try:
            async with await self._request(call, source, retries) as response:
                self._has_connected = True
                yield response
        except (aiohttp.ClientError, OSError) as error:
            if source and source.error:
                raise source.error from None
            if isinstance(error, aiohttp.ClientResponseError):
                raise self._endpoint.foreign() from None
            # EAGAIN is a listener whose queue is full.
            if not isinstance(error, _NOT_CONNECTED) or getattr(error, "errno", None) == errno.EAGAIN:
                self._has_connected = True
            raise self._endpoint.unreachable(error) from None

    async def _request(
        self, call: Call[T], source: "_Source | None", retries: Retries
    ) -> aiohttp.ClientResponse:
        while True:
            try:
                return await self._open().request(
                    call.method,
                    URL(self._base + call.target, encoded=True),
                    data=source
                    or (_Source(_once(call.body)) if call.body and len(call.body) > 1 << 20 else call.body),
                    headers=call.headers,
                    allow_redirects=False,
                )
            except _NOT_CONNECTED:
                delay = retries.next_delay(time.monotonic()) if call.patient and self._has_connected else None
                if delay is None:
                    raise
                await asyncio.sleep(delay)

    def _open(self) -> aiohttp.ClientSession:
        if self._session is None:
            path = self._endpoint.socket_path
            tls = self._endpoint.tls_context if self._endpoint.tls else True
            self._session = aiohttp.ClientSession(
                connector=(
                    aiohttp.UnixConnector(path, limit=_NO_LIMIT)
                    if path
                    else aiohttp.TCPConnector(limit=_NO_LIMIT, socket_factory=tcp_socket, ssl=tls)
                ),
                headers=self._endpoint.headers,
                timeout=aiohttp.ClientTimeout(total=None, sock_connect=CONNECT_TIMEOUT),
                cookie_jar=aiohttp.DummyCookieJar(),
            )
        return self._session


class _Source:
    """A body that can be sent only once, and that keeps its own error from passing as the network's."""

    def __init__(self, chunks: AsyncIterable[bytes]) -> None:
        self._chunks = chunks
        self._used = False
        self.error: Exception | None = None

    async def __aiter__(self) -> AsyncIterator[bytes]:
        # aiohttp repeats a PUT whose connection broke, which would store only the rest of the stream.
        if self._used:
            raise ConnectionResetError("the connection broke during an upload")
        self._used = True
        try:
            async for chunk in self._chunks:
                yield chunk
        except Exception as error:
            self.error = error
            raise


async def _once(data: bytes) -> AsyncIterator[bytes]:
    """aiohttp warns of large bodies unless they are streamed."""
    yield data


def tcp_socket(address: tuple[Any, ...]) -> socket.socket:
    connection = socket.socket(*address[:3])
    keep_alive(connection)
    return connection
