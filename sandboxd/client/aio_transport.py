"""HTTP on asyncio."""

import asyncio
import errno
import socket
from collections.abc import AsyncGenerator
from typing import Any, BinaryIO

import aiohttp
from yarl import URL

from sandboxd.client.calls import CHUNK, Call, error_in
from sandboxd.client.endpoint import CONNECT_TIMEOUT, Endpoint, keep_alive
from sandboxd.client.transport import NotSent, Transport, Upload

# A connection for each waiting call: any bound would let queued creates block the destroys they wait for.
_NO_LIMIT = 0


class AsyncTransport(Transport):
    interruption = asyncio.CancelledError

    def __init__(self, endpoint: Endpoint, retry_for: float) -> None:
        super().__init__(endpoint, retry_for)
        scheme = "https" if endpoint.tls else "http"
        self._base = str(URL.build(scheme=scheme, host=endpoint.host, port=endpoint.port)) + endpoint.prefix
        self._session: aiohttp.ClientSession | None = None

    async def close(self) -> None:
        if self._session:
            session, self._session = self._session, None
            await session.close()

    async def _sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def _read(self, file: BinaryIO) -> bytes:
        return await asyncio.to_thread(file.read, CHUNK)

    async def _attempt(self, call: Call[Any], upload: Upload | None) -> AsyncGenerator[bytes, None]:
        if call.body and len(call.body) > 1 << 20:  # aiohttp warns of large bodies unless they are streamed
            upload = Upload([call.body], self._read)
        url = URL(self._base + call.target, encoded=True)
        try:
            async with self._open().request(
                call.method, url, data=upload or call.body, headers=call.headers, allow_redirects=False
            ) as response:
                self._has_connected = True
                if response.status >= 300:
                    raise error_in(response.status, await response.read())
                async for chunk in response.content.iter_any():
                    yield chunk
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            self._has_connected |= error.errno == errno.EAGAIN  # a listener whose queue is full
            raise NotSent(self._endpoint.unreachable(error)) from None
        except aiohttp.ClientResponseError:
            raise self._endpoint.foreign() from None
        except (aiohttp.ClientError, OSError) as error:
            self._has_connected = True
            raise self._endpoint.unreachable(error) from None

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


def tcp_socket(address: tuple[Any, ...]) -> socket.socket:
    connection = socket.socket(*address[:3])
    keep_alive(connection)
    return connection
