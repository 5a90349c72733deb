"""A listener's connections, and the typed errors for what never reaches a front."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from typing import cast

import msgspec
from aiohttp import web
from aiohttp.http_exceptions import HttpProcessingError, LineTooLong

from sandboxd.api.intake import MOST_PARAMETERS
from sandboxd.errors import HostOverloaded, InvalidRequest, LimitExceeded, SandboxdError
from sandboxd.model.status import ErrorBody
from sandboxd.model.units import KIB, MIB, format_size
from sandboxd.service import Host

# Room for a filter with the most and the longest labels, in 4-byte characters, quoted three times as by E2B.
_LONGEST_URL = 2 * MIB
# aiohttp's router takes time by the square of a path's length.
_LONGEST_PATH = 4 * KIB
_LONGEST_HEADER = 8190
_IDLE_SECONDS = 600.0
_FIRST_REQUEST_SECONDS = 30.0
# Closing before the whole request has arrived would reset the connection, and lose the answer.
_LINGER_SECONDS = 1.0


class Connections:
    def __init__(self, server: web.Server, host: Host | None) -> None:
        """Without a `host` there is no limit."""
        self._server = server
        self._host = host
        self._open: set[_Connection] = set()
        server.request_handler = partial(_check_url, server.request_handler)

    def accept(self) -> asyncio.BaseProtocol:
        if self._host and len(self._open) >= (limit := self._host.config.limits.connections):
            return _Refusal(limit)
        return _Connection(self._server, self._open)

    def any_unused(self) -> bool:
        return any(connection.is_unused for connection in self._open)


class _Connection(web.RequestHandler):
    def __init__(self, server: web.Server, all_open: set["_Connection"]) -> None:
        super().__init__(
            server,
            loop=asyncio.get_running_loop(),
            access_log=None,  # type: ignore[arg-type]
            auto_decompress=False,
            keepalive_timeout=_IDLE_SECONDS,
            max_line_size=_LONGEST_URL,
            max_field_size=_LONGEST_HEADER,
            read_bufsize=64 * KIB,
        )
        self._all_open = all_open
        self._first_request: asyncio.TimerHandle | None = None

    @property
    def is_unused(self) -> bool:
        # aiohttp has no public count of a connection's requests.
        return bool(self.transport) and not getattr(self, "_request_count", 1)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._all_open.add(self)
        self._first_request = self._loop.call_later(_FIRST_REQUEST_SECONDS, self._close_if_unused)

    def connection_lost(self, exc: BaseException | None) -> None:
        self._all_open.discard(self)
        if self._first_request:
            self._first_request.cancel()
        super().connection_lost(exc)

    def handle_error(
        self,
        request: web.BaseRequest,
        status: int = 500,
        exc: BaseException | None = None,
        message: str | None = None,
    ) -> web.StreamResponse:
        if not isinstance(exc, HttpProcessingError):
            return super().handle_error(request, status, exc, message)
        # aiohttp's own message quotes the request, which may hold a token.
        error: SandboxdError = InvalidRequest("the request is not valid HTTP/1.1, or has too many headers")
        if isinstance(exc, LineTooLong):
            error = LimitExceeded(
                f"the URL is over {format_size(_LONGEST_URL)}, or a header is over {_LONGEST_HEADER} bytes"
            )
        self.close()  # from here on, what arrives is dropped
        if self.transport:
            self.transport.resume_reading()
        return _LastResponse(body=_encode(error), status=error.status, headers=_LAST_HEADERS)

    def _close_if_unused(self) -> None:
        """It has shown no token, and would hold one of the connections for good."""
        if self.is_unused:
            self.force_close()


_LAST_HEADERS = {"Content-Type": "application/json", "Connection": "close"}


class _LastResponse(web.Response):
    async def write_eof(self, data: bytes = b"") -> None:
        await super().write_eof(data)
        await asyncio.sleep(_LINGER_SECONDS)


class _Refusal(asyncio.Protocol):
    """Answers one connection too many, without reading it."""

    def __init__(self, limit: int) -> None:
        message = f"the daemon has {limit} connections already (limits.connections)"
        self._body = _encode(HostOverloaded(message, "try again in a few seconds"))

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        head = (
            "HTTP/1.1 503 Service Unavailable\r\nContent-Type: application/json\r\nRetry-After: 1\r\n"
            f"Connection: close\r\nContent-Length: {len(self._body)}\r\n\r\n"
        )
        cast(asyncio.Transport, transport).write(head.encode() + self._body)
        asyncio.get_running_loop().call_later(_LINGER_SECONDS, transport.close)


def _check_url(
    route: Callable[[web.BaseRequest], Awaitable[web.StreamResponse]], request: web.BaseRequest
) -> Awaitable[web.StreamResponse]:
    if len(url := request.raw_path) > _LONGEST_PATH:
        if url.find("?", 0, _LONGEST_PATH + 1) < 0:
            return _refuse(LimitExceeded(f"the URL's path is over {_LONGEST_PATH} bytes"))
        if url.count("&") >= MOST_PARAMETERS:
            return _refuse(LimitExceeded(f"the URL has over {MOST_PARAMETERS} query parameters"))
    return route(request)


async def _refuse(error: SandboxdError) -> web.StreamResponse:
    return web.Response(body=_encode(error), status=error.status, content_type="application/json")


def _encode(error: SandboxdError) -> bytes:
    return msgspec.json.encode(ErrorBody.of(error))
