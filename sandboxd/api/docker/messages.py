"""The reply of a pull, a load or a build: JSON objects as they come, of which the last may be an error."""

from contextlib import suppress
from typing import Self

import msgspec
from aiohttp import web

from sandboxd.background import as_error
from sandboxd.model.text import sendable


class Messages:
    """As a context, it reports the block's failure in the stream, if the status has gone out already."""

    def __init__(self, request: web.Request) -> None:
        self.response = web.StreamResponse(headers={"Content-Type": "application/json"})
        self._request = request

    @property
    def begun(self) -> bool:
        return self.response.prepared

    async def send(self, **fields: object) -> None:
        await self.response.prepare(self._request)
        await self.response.write(msgspec.json.encode(fields) + b"\r\n")

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, _: object, error: BaseException | None, traceback: object) -> bool:
        if not (self.begun and isinstance(error, Exception)):
            return False
        if not isinstance(error, ConnectionResetError) or self._request.transport:
            message = sendable(str(as_error(error)))
            with suppress(ConnectionError):
                await self.send(errorDetail={"message": message}, error=message)
        return True
