"""Serve the API until told to stop, then finish what is under way."""

import asyncio
import logging
import socket
import sys
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

from aiohttp import web

from sandboxd.api.app import Budgets, make_app
from sandboxd.api.budget import Budget
from sandboxd.api.connections import Connections
from sandboxd.api.front import Front
from sandboxd.api.listeners import BACKLOG, open_listeners
from sandboxd.api.replies import OUTPUT_MEMORY, OutputMemory
from sandboxd.api.tls import Certificate
from sandboxd.service import Sandboxes

# What takes longer is cut off, and its client sends it again to the next daemon.
_FINISH_SECONDS = 3.0
_DRAIN_STEP = 0.02
_HANDSHAKE_SECONDS = 20.0
# From Python 3.13, closing a server would unlink the socket that systemd still holds.
_KEEP_FILE: dict[str, Any] = {"cleanup_socket": False} if sys.version_info >= (3, 13) else {}


@asynccontextmanager
async def serving(sandboxes: Sandboxes, fronts: Sequence[Front], docker: Front) -> AsyncIterator[None]:
    """`docker` has a socket to itself, and `fronts` share the others."""
    # aiohttp would log each malformed request with its bytes, which may hold a token.
    logging.getLogger("aiohttp").setLevel(logging.CRITICAL)
    api = sandboxes.host.config.api
    certificate = Certificate(api.tls_cert, api.tls_key) if api.tls_cert and api.tls_key else None
    sockets = open_listeners(sandboxes.host.config)
    async with AsyncExitStack() as stack:
        runners: list[web.AppRunner] = []
        listeners: list[Connections] = []
        budgets = Budgets(Budget)
        stack.push_async_callback(lambda: asyncio.gather(*(runner.cleanup() for runner in runners)))
        stack.push_async_callback(_drain, sandboxes, fronts, listeners)
        output_memory = OutputMemory(sandboxes.host)
        for name, sock in sockets.items():
            runner = web.AppRunner(
                make_app(sandboxes, [docker] if name == "docker" else fronts, budgets, trusted=name != "tcp"),
                handler_cancellation=True,
                # aiohttp waits twice: before it cancels the requests, and after.
                shutdown_timeout=_FINISH_SECONDS / 2,
            )
            runner.app[OUTPUT_MEMORY] = output_memory
            await runner.setup()
            runners.append(runner)
            assert runner.server
            # Each listener has its own count, so that a flood on TCP leaves the operator's socket open.
            listeners.append(Connections(runner.server, sandboxes.host))
            stack.callback((await _accept(listeners[-1].accept, sock, certificate)).close)
        yield


async def _drain(sandboxes: Sandboxes, fronts: Sequence[Front], listeners: list[Connections]) -> None:
    """Answer whoever has connected. To a caller of /run_code, a dropped connection is a failed test."""
    await sandboxes.stop()
    for _ in range(int(_FINISH_SECONDS / _DRAIN_STEP)):
        await asyncio.sleep(_DRAIN_STEP)
        if not (any(front.unanswered for front in fronts) or any(it.any_unused() for it in listeners)):
            return


async def _accept(
    protocol: Callable[[], asyncio.BaseProtocol], sock: socket.socket, certificate: Certificate | None
) -> asyncio.AbstractServer:
    loop = asyncio.get_running_loop()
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
