"""Serve the API until told to stop, then finish what is under way."""

import asyncio
import logging
import socket
import sys
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any, cast

import msgspec
from aiohttp import web

from sandboxd.api.app import make_app
from sandboxd.api.front import Front
from sandboxd.api.listeners import BACKLOG, open_listeners
from sandboxd.api.tls import Certificate
from sandboxd.errors import HostOverloaded
from sandboxd.model.status import ErrorBody
from sandboxd.service import Host, Sandboxes

# What takes longer is cut off, and its client sends it again to the next daemon.
_FINISH_SECONDS = 3.0
_DRAIN_STEP = 0.02
_IDLE_SECONDS = 600.0
_FIRST_REQUEST_SECONDS = 30.0
_HANDSHAKE_SECONDS = 20.0
_REFUSED_LINGER = 1.0
# From Python 3.13, closing a server would unlink the socket that systemd still holds.
_KEEP_FILE: dict[str, Any] = {"cleanup_socket": False} if sys.version_info >= (3, 13) else {}


class _Refusal(asyncio.Protocol):
    """Answers one connection too many, without reading it."""

    def __init__(self, limit: int) -> None:
        message = f"the daemon has {limit} connections already (limits.connections)"
        self._body = msgspec.json.encode(ErrorBody.of(HostOverloaded(message, "try again in a few seconds")))

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        head = (
            "HTTP/1.1 503 Service Unavailable\r\nContent-Type: application/json\r\nRetry-After: 1\r\n"
            f"Connection: close\r\nContent-Length: {len(self._body)}\r\n\r\n"
        )
        cast(asyncio.Transport, transport).write(head.encode() + self._body)
        # Closing before the request has arrived would reset the connection, and lose the answer.
        asyncio.get_running_loop().call_later(_REFUSED_LINGER, transport.close)


@asynccontextmanager
async def serving(sandboxes: Sandboxes, fronts: Sequence[Front]) -> AsyncIterator[None]:
    # aiohttp would log each malformed request with its bytes, which may hold a token.
    logging.getLogger("aiohttp").setLevel(logging.CRITICAL)
    api = sandboxes.host.config.api
    certificate = Certificate(api.tls_cert, api.tls_key) if api.tls_cert and api.tls_key else None
    unix, tcp = open_listeners(sandboxes.host.config)
    async with AsyncExitStack() as stack:
        runners: list[web.AppRunner] = []
        stack.push_async_callback(lambda: asyncio.gather(*(runner.cleanup() for runner in runners)))
        stack.push_async_callback(_drain, sandboxes, fronts, runners)
        for sock in filter(None, (unix, tcp)):
            runner = web.AppRunner(
                make_app(sandboxes, fronts, trusted=sock is unix),
                access_log=None,
                handler_cancellation=True,
                auto_decompress=False,
                keepalive_timeout=_IDLE_SECONDS,
                # aiohttp waits twice: before it cancels the requests, and after.
                shutdown_timeout=_FINISH_SECONDS / 2,
                max_line_size=1 << 17,
            )
            await runner.setup()
            runners.append(runner)
            stack.callback((await _accept(sandboxes.host, runner, sock, certificate)).close)
        yield


async def _drain(sandboxes: Sandboxes, fronts: Sequence[Front], runners: list[web.AppRunner]) -> None:
    """Answer whoever has connected. To a caller of /run_code, a dropped connection is a failed test."""
    await sandboxes.stop()
    for _ in range(int(_FINISH_SECONDS / _DRAIN_STEP)):
        await asyncio.sleep(_DRAIN_STEP)
        connections = (it for runner in runners if runner.server for it in runner.server.connections)
        if not (any(front.unanswered for front in fronts) or any(map(_is_unused, connections))):
            return


def _is_unused(connection: web.RequestHandler) -> bool:
    # aiohttp has no public count of a connection's requests.
    return bool(connection.transport) and not getattr(connection, "_request_count", 1)


def _close_if_unused(connection: web.RequestHandler) -> None:
    """It has shown no token, and would hold one of the connections for good."""
    if _is_unused(connection):
        connection.force_close()


async def _accept(
    host: Host, runner: web.AppRunner, sock: socket.socket, certificate: Certificate | None
) -> asyncio.AbstractServer:
    loop, server = asyncio.get_running_loop(), runner.server
    assert server

    def protocol() -> asyncio.BaseProtocol:
        # Each listener has its own count, so that a flood on TCP leaves the operator's socket open.
        limit = host.config.limits.connections
        if len(server.connections) >= limit:
            return _Refusal(limit)
        connection = server()
        loop.call_later(_FIRST_REQUEST_SECONDS, _close_if_unused, connection)
        return connection

    if sock.family == socket.AF_UNIX:
        return await loop.create_unix_server(protocol, sock=sock, backlog=BACKLOG, **_KEEP_FILE)
    if certificate is None:
        return await loop.create_server(protocol, sock=sock, backlog=BACKLOG)

    def under_tls() -> asyncio.BaseProtocol:
        certificate.refresh()
        return protocol()

    return await loop.create_server(
        under_tls,
        sock=sock,
        backlog=BACKLOG,
        ssl=certificate.context,
        ssl_handshake_timeout=_HANDSHAKE_SECONDS,
    )
