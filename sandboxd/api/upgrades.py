"""An HTTP connection after "101 Switching Protocols", as a plain byte stream."""

import asyncio
from collections.abc import Mapping
from typing import Any

from aiohttp import ClientResponse, web

from sandboxd.streams import PIECE, SocketStream, Stream


def upgrade_headers(headers: Mapping[str, str]) -> dict[str, str]:
    """Empty unless the message asks for a WebSocket, or grants one."""
    wanted = headers.get("Upgrade", "")
    asked = wanted.lower() == "websocket" and "upgrade" in headers.get("Connection", "").lower()
    return {"Connection": "Upgrade", "Upgrade": wanted} if asked else {}


async def accept_upgrade(
    request: web.Request, headers: Mapping[str, str]
) -> tuple[web.StreamResponse, Stream]:
    """The handler must close the stream, and return the response."""
    response = web.StreamResponse(status=101, headers=headers)
    response.headers.update(upgrade_headers(request.headers))
    response.force_close()
    await response.prepare(request)
    return response, take_connection(request)


def take_connection(request: web.Request) -> Stream:
    reader = _Reader(PIECE)
    request.protocol.set_parser(reader)  # type: ignore[arg-type]
    return _take_over(request.protocol, reader)


def upgraded(reply: ClientResponse) -> Stream:
    if reply.connection is None or reply.connection.protocol is None:
        raise ConnectionResetError("the connection closed at its upgrade")
    reader = _Reader(PIECE)
    reply.connection.protocol.set_parser(reader, None)
    return _take_over(reply.connection.protocol, reader)


class _Reader(asyncio.StreamReader):
    """Also a parser to aiohttp, which gives it the bytes that came right behind the HTTP message."""

    def feed_data(self, data: Any) -> Any:
        super().feed_data(data)
        return False, b""


def _take_over(old: Any, reader: _Reader) -> Stream:
    """aiohttp's protocol would close the connection as soon as the other end has finished sending."""
    if (transport := old.transport) is None:
        raise ConnectionResetError("the connection closed at its upgrade")
    transport.set_protocol(protocol := asyncio.StreamReaderProtocol(reader))
    protocol.connection_made(transport)
    return _Upgraded(
        old, reader, asyncio.StreamWriter(transport, protocol, reader, asyncio.get_running_loop())
    )


class _Upgraded(SocketStream):
    def __init__(self, old: asyncio.Protocol, reader: _Reader, writer: asyncio.StreamWriter) -> None:
        super().__init__(reader, writer)
        self._old: asyncio.Protocol | None = old

    def close(self) -> None:
        super().close()
        if (old := self._old) is not None:
            self._old = None
            asyncio.get_running_loop().call_soon(old.connection_lost, None)
