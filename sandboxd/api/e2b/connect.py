"""The Connect protocol in JSON. A stream is a run of envelopes, and its last one says how it ended."""

import asyncio
import struct
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from typing import TypeVar

import msgspec
from aiohttp import web

from sandboxd.api.bodies import json_response
from sandboxd.api.e2b.calls import read_body, unsupported
from sandboxd.api.intake import MAX_BODY, decode, read_json
from sandboxd.errors import InvalidRequest

T = TypeVar("T")

#: Seconds after which a silent stream gets a message.
KEEPALIVE = 30.0
_STREAM = "application/connect+json"
_ENVELOPE = struct.Struct(">BI")
_END = 2
_CODES = {
    400: "invalid_argument",
    401: "unauthenticated",
    404: "not_found",
    409: "already_exists",
    413: "invalid_argument",
    429: "resource_exhausted",
    501: "unimplemented",
    502: "unavailable",
    503: "unavailable",
    504: "deadline_exceeded",
}

_RESPONSE = "sandboxd.e2b.stream"


async def read_unary(request: web.Request, kind: type[T]) -> T:
    _require_json(request)
    return await read_body(request, kind)


async def read_stream(request: web.Request, kind: type[T]) -> AsyncGenerator[T, None]:
    _require_json(request)
    try:
        while first := await request.content.read(1):
            flags, size = _ENVELOPE.unpack(first + await request.content.readexactly(_ENVELOPE.size - 1))
            if flags or size > MAX_BODY:
                raise InvalidRequest("a message of the stream is compressed, or too large")
            yield decode(await read_json(request, size=size), kind)
    except asyncio.IncompleteReadError:
        raise InvalidRequest("the stream ends inside a message") from None


async def read_one(request: web.Request, kind: type[T]) -> T:
    async with aclosing(read_stream(request, kind)) as messages:
        if (message := await anext(messages, None)) is None or await request.content.read(1):
            raise InvalidRequest("the call takes exactly one message")
    return message


async def send(request: web.Request, *messages: object) -> None:
    await (await _stream(request)).write(b"".join(_envelope(0, message) for message in messages))


async def finish(request: web.Request, *messages: object, error: object = None) -> web.StreamResponse:
    stream = await _stream(request)
    end = _envelope(_END, {"error": error} if error else {})
    await stream.write_eof(b"".join(_envelope(0, message) for message in messages) + end)
    return stream


async def fail(request: web.Request, status: int, message: str) -> web.StreamResponse:
    error = {"code": _CODES.get(status, "internal"), "message": message}
    if request.content_type == _STREAM:
        with suppress(ConnectionError):
            return await finish(request, error=error)
    return json_response(error, status)


def _require_json(request: web.Request) -> None:
    if "proto" in request.content_type:
        raise unsupported("Connect's binary encoding", "use JSON")


def _envelope(flags: int, message: object) -> bytes:
    data = msgspec.json.encode(message)
    return _ENVELOPE.pack(flags, len(data)) + data


async def _stream(request: web.Request) -> web.StreamResponse:
    """The response under way. A handler's failure must end it, not begin another."""
    if _RESPONSE not in request:
        request[_RESPONSE] = web.StreamResponse(headers={"Content-Type": _STREAM})
        await request[_RESPONSE].prepare(request)
    stream: web.StreamResponse = request[_RESPONSE]
    return stream
