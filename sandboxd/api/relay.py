"""Pass a request on to another host, and its reply back. Both may be streams, or become a WebSocket."""

from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import closing

from aiohttp import web

from sandboxd.api.intake import read_bytes
from sandboxd.api.upgrades import accept_upgrade, upgrade_headers, upgraded
from sandboxd.errors import SandboxdError
from sandboxd.model.units import MIB
from sandboxd.service import Body, OtherHost
from sandboxd.streams import join

# Up to this, a body goes in one piece, and a reply that breaks off is still a typed error.
_SMALL = MIB
_NOT_PASSED_ON = frozenset(
    ("connection", "keep-alive", "transfer-encoding", "te", "trailer", "upgrade", "expect", "date", "server")
)


async def relay(
    request: web.Request,
    host: OtherHost,
    target: str,
    credentials: Mapping[str, str],
    *,
    withheld: Iterable[str] = (),
    stamp: Mapping[str, str] = {},
) -> web.StreamResponse:
    """The caller has been authorised, and `credentials` replace its own. `stamp` goes on the reply."""
    dropped = _NOT_PASSED_ON | {name.lower() for name in (*credentials, *withheld)}
    headers = {name: value for name, value in request.headers.items() if name.lower() not in dropped}
    upgrade = upgrade_headers(request.headers)
    headers |= {**credentials, **upgrade}
    body: Body = None
    if request.body_exists:
        small = request.content_length is not None and request.content_length <= _SMALL
        body = await read_bytes(request) if small or request.content.at_eof() else _Once(request)
    stream = None
    try:
        async with host.exchange(request.method, target, headers, body, patient=True) as reply:
            kept = reply.headers.copy()
            for name in _NOT_PASSED_ON:
                kept.popall(name, None)
            kept.update(stamp)
            if reply.status == 101:
                if not (upgrade and upgrade_headers(reply.headers)):
                    raise ConnectionResetError("it switched to a protocol that was not asked for")
                with closing(upgraded(reply)) as far:
                    stream, near = await accept_upgrade(request, kept)
                    await join(near, far)
                return stream
            if reply.status in (204, 304) or (
                reply.content_length is not None and reply.content_length <= _SMALL
            ):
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
