"""Pass a request on to a peer, and its reply back. Both may be streams."""

from collections.abc import AsyncIterator, Awaitable, Callable, Mapping

from aiohttp import hdrs, web

from sandboxd.api.routes import FLEET
from sandboxd.errors import SandboxdError
from sandboxd.fleet import Fleet
from sandboxd.fleet.link import Body
from sandboxd.fleet.peer import Peer
from sandboxd.fleet.wire import MISDIRECTED
from sandboxd.model.fleet import ANY_NODE, NODE_HEADER
from sandboxd.model.units import MIB

# Up to this, a body goes in one piece, and a reply that breaks off is still a typed error.
_SMALL = MIB
_NOT_PASSED_ON = frozenset(
    ("connection", "keep-alive", "transfer-encoding", "te", "trailer", "upgrade", "expect", "date", "server")
)


def fleet_for(request: web.Request) -> Fleet | None:
    """None where the request must be served here. A peer's always must, so nothing goes in circles."""
    return None if NODE_HEADER in request.headers else request.app.get(FLEET)


@web.middleware
async def refuse_misdirected(
    request: web.Request, handler: Callable[[web.Request], Awaitable[web.StreamResponse]]
) -> web.StreamResponse:
    """An address may have passed from one node to another."""
    if request.headers.get(NODE_HEADER, ANY_NODE) not in (ANY_NODE, request.app[FLEET].peers.tag):
        return web.Response(status=MISDIRECTED)
    return await handler(request)


async def relay(
    request: web.Request, peer: Peer, credentials: Mapping[str, str] | None = None
) -> web.StreamResponse:
    """The caller has been authorised. With no other `credentials`, its own give way to this daemon's."""
    dropped = _NOT_PASSED_ON | {name.lower() for name in credentials or (hdrs.AUTHORIZATION,)}
    headers = {name: value for name, value in request.headers.items() if name.lower() not in dropped}
    headers |= credentials or {}
    body: Body = None
    if request.body_exists:
        small = request.content_length is not None and request.content_length <= _SMALL
        body = await request.read() if small or request.content.at_eof() else _Once(request)
    stream = None
    try:
        target = request.rel_url.raw_path_qs
        async with peer.exchange(request.method, target, headers, body, patient=True) as reply:
            kept = {name: it for name, it in reply.headers.items() if name.lower() not in _NOT_PASSED_ON}
            if reply.status == 204 or (reply.content_length is not None and reply.content_length <= _SMALL):
                return web.Response(status=reply.status, headers=kept, body=await reply.read())
            stream = web.StreamResponse(status=reply.status, headers=kept)
            await stream.prepare(request)
            async for piece in reply.content.iter_any():
                await stream.write(piece)
    except SandboxdError:
        if stream is None:
            raise
        if request.transport:  # ending it in order would pass half off as whole
            request.transport.abort()
    return stream


class _Once:
    """aiohttp repeats a PUT whose connection broke, which would send only the rest of the stream."""

    def __init__(self, request: web.Request) -> None:
        self._content = request.content
        self._used = False

    async def __aiter__(self) -> AsyncIterator[bytes]:
        if self._used:
            raise ConnectionResetError("it broke during an upload")
        self._used = True
        async for piece in self._content.iter_any():
            yield piece
