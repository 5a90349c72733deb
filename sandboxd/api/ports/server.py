"""A server in a sandbox, as a host to which a request can be relayed."""

import asyncio
import socket
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import Any

import aiohttp
from aiohttp.client_proto import ResponseHandler
from yarl import URL

from sandboxd.errors import PortClosed, SandboxdError
from sandboxd.model.ports import LONGEST_HEADER
from sandboxd.service import Body, Sandbox
from sandboxd.streams import PIECE, SocketStream, join

_NO_TIMEOUT = aiohttp.ClientTimeout()


class _OneConnection(aiohttp.BaseConnector):
    def __init__(self, connection: socket.socket) -> None:
        super().__init__(force_close=True)
        self._connection = connection

    async def _create_connection(self, *_: Any, **__: Any) -> ResponseHandler:
        return (await self._loop.create_unix_connection(self._factory, sock=self._connection.dup()))[1]


class GuestServer:
    def __init__(self, box: Sandbox, port: int) -> None:
        self._box, self._port = box, port

    @asynccontextmanager
    async def exchange(
        self, method: str, target: str, headers: Mapping[str, str], body: Body, *, patient: bool
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        async with AsyncExitStack() as stack:
            stream = await self._box.connect(self._port)
            stack.callback(stream.close)
            # aiohttp speaks HTTP only on a socket. A transport closes its own, and so gets a duplicate.
            near, far = map(stack.enter_context, socket.socketpair())
            ends = SocketStream(*await asyncio.open_unix_connection(sock=far.dup(), limit=PIECE))
            far.close()
            stack.callback(ends.close)
            copying = asyncio.create_task(join(ends, stream, raise_broken=True))
            stack.callback(_stop, copying)
            session = aiohttp.ClientSession(
                connector=_OneConnection(near),
                timeout=_NO_TIMEOUT,
                cookie_jar=aiohttp.DummyCookieJar(),
                auto_decompress=False,
                skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
                max_field_size=LONGEST_HEADER,
            )
            await stack.enter_async_context(session)
            url = URL(f"http://localhost:{self._port}{target}", encoded=True)
            try:
                async with session.request(
                    method, url, headers=headers, data=body, allow_redirects=False
                ) as reply:
                    yield reply
                # A body of no stated length ends with its connection, whether that broke or not.
                if (
                    copying.done()
                    and reply.content_length is None
                    and "Transfer-Encoding" not in reply.headers
                ):
                    copying.result()
            except (aiohttp.ClientError, OSError) as error:
                if copying.done():
                    with suppress(OSError):
                        copying.result()
                raise self._failure(error) from None

    def _failure(self, error: Exception) -> SandboxdError:
        what = "does not speak HTTP" if isinstance(error, aiohttp.ClientResponseError) else "hung up"
        return PortClosed(f"the server on port {self._port} of the sandbox {what}")


def _stop(task: asyncio.Task[None]) -> None:
    if not task.cancel():
        task.exception()  # or asyncio would log it
