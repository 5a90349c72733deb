"""A TCP connection carried by a WebSocket, which passes TLS and proxies with its half-close intact.

Binary messages are the bytes, and an empty one ends them. A text message is an error in JSON.
"""

import aiohttp
import msgspec
from aiohttp import web

from sandboxd.model.status import ErrorBody


class WebSocketStream:
    def __init__(self, socket: aiohttp.ClientWebSocketResponse | web.WebSocketResponse) -> None:
        self._socket = socket

    async def read(self) -> bytes:
        message = await self._socket.receive()
        if message.type is aiohttp.WSMsgType.BINARY:
            return bytes(message.data)
        try:
            raise msgspec.json.decode(message.data, type=ErrorBody).to_error()
        except (TypeError, msgspec.DecodeError):
            raise ConnectionResetError("the tunnel broke") from None

    async def write(self, data: bytes) -> None:
        if data:
            await self._socket.send_bytes(data)

    async def write_eof(self) -> None:
        await self._socket.send_bytes(b"")

    def close(self) -> None:
        """Its owner closes the WebSocket, which takes a handshake."""
