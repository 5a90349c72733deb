"""Replies and query parameters that every front writes or reads alike."""

from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing

import msgspec
from aiohttp import web

from sandboxd.errors import InvalidRequest, SandboxdError

BYTES = "application/octet-stream"


def json_response(data: object, status: int = 200) -> web.Response:
    return web.Response(body=msgspec.json.encode(data), status=status, content_type="application/json")


def parse_labels(pairs: list[str]) -> dict[str, str]:
    """From the repeated query parameter `label=KEY=VALUE`."""
    labels: dict[str, str] = {}
    for pair in pairs:
        key, equals, value = pair.partition("=")
        if not (key and equals):
            raise InvalidRequest(f"{pair!r} is not a label", "write label=KEY=VALUE")
        if labels.setdefault(key, value) != value:
            raise InvalidRequest(f"the label {key!r} is given two values", "a sandbox must match every label")
    return labels


async def file_response(
    request: web.Request,
    pieces: AsyncGenerator[bytes, None],
    headers: Mapping[str, str] = {"Content-Type": BYTES},
) -> web.StreamResponse:
    async with aclosing(pieces):
        first, second = await anext(pieces, b""), await anext(pieces, b"")
        if not second:
            return web.Response(body=first, headers=headers)
        response = web.StreamResponse(headers=headers)
        try:
            await response.prepare(request)
            await response.write(first + second)
            async for piece in pieces:
                await response.write(piece)
        except (SandboxdError, ConnectionError):
            # Ending the stream in order would pass half a file off as whole.
            if request.transport:
                request.transport.abort()
        return response
