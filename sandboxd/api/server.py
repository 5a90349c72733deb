"""Serve the API until told to stop, then finish what is under way."""

import asyncio
import logging
import socket
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import Any

from aiohttp import web

from sandboxd.api.app import Budgets, make_app
from sandboxd.api.budget import Budget
from sandboxd.api.connections import Connections
from sandboxd.api.front import Front
from sandboxd.api.listeners import BACKLOG
from sandboxd.api.replies import OUTPUT_MEMORY, OutputMemory
from sandboxd.api.siblings import Siblings, passed
from sandboxd.api.tls import Certificate
from sandboxd.background import Background
from sandboxd.service import Sandboxes
from sandboxd.streams import KEEP_FILE

# What takes longer is cut off, and its client sends it again to the next daemon.
_FINISH_SECONDS = 3.0
_DRAIN_STEP = 0.02
_HANDSHAKE_SECONDS = 20.0


@asynccontextmanager
async def serving(
    sandboxes: Sandboxes,
    fronts: Sequence[Front],
    docker: Front,
    sockets: Mapping[str, socket.socket | None],
    siblings: Siblings | None = None,
) -> AsyncIterator[Callable[[str, socket.socket], object]]:
    """`docker` has a socket to itself, and `fronts` share the others.

    Where `sockets` has None, another process accepts. Its connections go to the function that this gives.
    """
    # aiohttp would log each malformed request with its bytes, which may hold a token.
    logging.getLogger("aiohttp").setLevel(logging.CRITICAL)
    api = sandboxes.host.config.api
    certificate = Certificate(api.tls_cert, api.tls_key) if api.tls_cert and api.tls_key else None
    async with AsyncExitStack() as stack:
        runners: list[web.AppRunner] = []
        listeners: dict[str, Connections] = {}
        budgets, inner_budgets, adopting = Budgets(Budget), Budgets(Budget), Background()
        stack.push_async_callback(lambda: asyncio.gather(*(runner.cleanup() for runner in runners)))
        stack.push_async_callback(adopting.cancel)
        stack.push_async_callback(_drain, sandboxes, fronts, listeners.values())
        output_memory = OutputMemory(sandboxes.host)
        for name, sock in sockets.items():
            inner = name in (passed(True), passed(False))
            app = make_app(
                sandboxes,
                [docker] if name == "docker" else fronts,
                inner_budgets if inner else budgets,
                siblings,
                trusted=name not in ("tcp", passed(False)),
            )
            # aiohttp waits twice: before it cancels the requests, and after.
            runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=_FINISH_SECONDS / 2)
            runner.app[OUTPUT_MEMORY] = output_memory
            await runner.setup()
            runners.append(runner)
            assert runner.server
            # Each listener has its own count, so that a flood on TCP leaves the operator's socket open.
            listeners[name] = Connections(runner.server, None if inner else sandboxes.host)
            if sock:
                stack.callback((await _accept(listeners[name].accept, sock, certificate)).close)
        yield lambda name, sock: adopting.start(_adopt(listeners[name].accept, sock, certificate))


async def _adopt(
    protocol: Callable[[], asyncio.BaseProtocol], sock: socket.socket, certificate: Certificate | None
) -> None:
    tls: dict[str, Any] = {}
    if certificate and sock.family != socket.AF_UNIX:
        certificate.refresh()
        tls = {"ssl": certificate.context, "ssl_handshake_timeout": _HANDSHAKE_SECONDS}
    with suppress(OSError):  # its client has gone, or has failed the handshake
        await asyncio.get_running_loop().connect_accepted_socket(protocol, sock, **tls)


async def _drain(sandboxes: Sandboxes, fronts: Sequence[Front], listeners: Iterable[Connections]) -> None:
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
        return await loop.create_unix_server(protocol, sock=sock, backlog=BACKLOG, **KEEP_FILE)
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
