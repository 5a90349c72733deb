"""Read a request's body within its limits and its share of memory, and refuse it before it is parsed."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

import msgspec
from aiohttp import web

from sandboxd.api.budget import Share
from sandboxd.errors import HostOverloaded, InvalidRequest, LimitExceeded
from sandboxd.model.text import shortened
from sandboxd.model.units import KIB, MIB, format_size

T = TypeVar("T")
#: From the start of a body, the moment on the event loop's clock at which it stops waiting for memory.
Deadline = Callable[[bytes], float]

MAX_BODY = 64 * MIB
#: In one JSON body. It is more than execve takes as arguments and variables.
MOST_VALUES = 1 << 19
MOST_PARAMETERS = 1024
#: The request's `Share`, unless it `is_small`.
SHARE = "sandboxd.share"

_KEPT = "sandboxd.body"
# Up to this a body never waits, so a destroy, a kill or a renewal always gets through.
_SMALL = 16 * KIB
# About what Python takes for a short string or a small dict's entry.
_VALUE_SIZE = 96
# While others wait, a sender that holds memory may fall `_GRACE` seconds behind `_LEAST_RATE`.
_LEAST_RATE = 256 * KIB
_GRACE = 5.0
_LOOK_EVERY = 0.5


def is_small(request: web.Request) -> bool:
    return not request.body_exists or (request.content_length or MAX_BODY) <= _SMALL


def decode(data: bytes, kind: type[T], hint: str | None = None) -> T:
    try:
        return msgspec.json.decode(data or b"{}", type=kind)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise InvalidRequest(f"bad request: {shortened(str(error), 500)}", hint) from None


async def keep_body(request: web.Request) -> None:
    """Let the body be read more than once."""
    request[_KEPT] = await read_bytes(request)


async def read_bytes(
    request: web.Request, size: int | None = None, deadline: Deadline | None = None
) -> bytes:
    """The body, or its next `size` bytes. They count until the request ends, or reads its next."""
    if _KEPT in request:
        return bytes(request[_KEPT])
    if SHARE not in request:
        return await (request.content.read() if size is None else request.content.readexactly(size))
    if size is None and (request.content_length or 0) > MAX_BODY:
        raise _too_large()
    share: Share = request[SHARE]
    share.budget.settle(share, 0)
    data = await _receive(request, share, MAX_BODY + 1 if size is None else size, deadline)
    share.budget.settle(share, share.held)
    if len(data) > MAX_BODY:
        raise _too_large()
    if len(data) < (size or 0):
        raise asyncio.IncompleteReadError(b"", size)
    return data


async def read_json(
    request: web.Request,
    most_values: int = MOST_VALUES,
    *,
    size: int | None = None,
    deadline: Deadline | None = None,
) -> bytes:
    """As `read_bytes`, and what counts is the size once parsed. The caller keeps only the parsed form."""
    data = await read_bytes(request, size, deadline)
    if len(data) > _SMALL:
        if (values := count_values(data, most_values)) > most_values:
            raise LimitExceeded(f"the request has over {most_values} values", "send large data as a file")
        # One wide character makes Python take up to four bytes for each of its string.
        width = 1 if data.isascii() and b"\\u" not in data else 4
        share: Share = request[SHARE]
        share.budget.settle(share, width * len(data) + _VALUE_SIZE * values)
    return data


def count_values(data: bytes, most: int) -> int:
    """The members of a JSON text's arrays and objects, an empty one counting as one. It stops past `most`."""
    text = data.replace(b"\\\\", b"").replace(b'\\"', b"") if b"\\" in data else data
    count, in_string = 0, False
    for start in range(0, len(text), 64 * KIB):
        parts = text[start : start + 64 * KIB].split(b'"')
        outside = b"".join(parts[in_string::2])
        in_string ^= len(parts) % 2 == 0
        if (count := count + sum(map(outside.count, (b",", b"[", b"{")))) > most:
            break
    return count


def _too_large() -> LimitExceeded:
    return LimitExceeded(f"the request is over {format_size(MAX_BODY)}", "send large data as a file")


async def _receive(request: web.Request, share: Share, most: int, deadline: Deadline | None) -> bytes:
    pieces: list[bytes] = []
    content, size, grace = request.content, 0, _GRACE
    while size < most and not content.at_eof():
        if not (piece := content.read_nowait(min(most - size, MIB))):
            with suppress(TimeoutError):
                async with asyncio.timeout(_LOOK_EVERY if share.held else None):
                    began = asyncio.get_running_loop().time()
                    piece = await content.read(min(most - size, 64 * KIB))
            if share.held and share.budget.waiting:
                # A stall of the daemon itself is not the sender's.
                grace -= min(asyncio.get_running_loop().time() - began, _LOOK_EVERY)
        if (grace := min(_GRACE, grace + len(piece) / _LEAST_RATE)) < 0:
            raise HostOverloaded(
                "the request's body came too slowly, while others waited for memory (limits.request_memory)",
                "send it again",
            )
        if not piece:
            continue
        if (
            pieces and len(pieces[-1]) < KIB
        ):  # or a body that came byte by byte would take many times its size
            pieces[-1] += piece
        else:
            pieces.append(piece)
        size += len(piece)
        if size > _SMALL and not share.budget.try_take(share, size - share.held):
            await _wait(request, share, size - share.held, deadline and deadline(pieces[0]))
    return b"".join(pieces)


async def _wait(request: web.Request, share: Share, size: int, deadline: float | None) -> None:
    if transport := request.transport:
        transport.pause_reading()
    try:
        async with asyncio.timeout_at(deadline):
            await share.budget.wait(share, size)
    except TimeoutError:
        raise HostOverloaded("the request is waiting for memory (limits.request_memory)") from None
    finally:
        if transport and not transport.is_closing():
            transport.resume_reading()
