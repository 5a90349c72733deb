"""Routes for a sandbox's ports. HTTP to them is a front of its own."""

from contextlib import suppress
from typing import Annotated

import msgspec
from aiohttp import web
from msgspec import Meta

from sandboxd.api.auth import port_token
from sandboxd.api.bodies import BYTES
from sandboxd.api.v1.routes import Routes
from sandboxd.errors import InvalidRequest, SandboxdError
from sandboxd.model.ports import PortAccess
from sandboxd.model.status import ErrorBody
from sandboxd.model.units import MIB
from sandboxd.service import Host, Sandbox
from sandboxd.streams import join
from sandboxd.websocket import WebSocketStream

routes = Routes()
Port = Annotated[int, Meta(ge=1, le=65535)]


@routes.add("GET", "/v1/sandboxes/{id}/access")
async def port_access(host: Host, box: Sandbox) -> PortAccess:
    """Get the token that opens a sandbox's ports, and nothing else.

    `/v1/sandboxes/{id}/ports/{port}/PATH` passes any HTTP request or WebSocket on to that port.
    """
    api = host.config.api
    return PortAccess(token=port_token(api.tokens, box.info.id), domain=api.domain)


@routes.add("GET", "/v1/sandboxes/{id}/tunnel", gives=BYTES)
async def tunnel(box: Sandbox, request: web.Request, port: Port) -> web.StreamResponse:
    """Open a WebSocket that carries one TCP connection to a port in the sandbox.

    Binary messages of up to 1 MiB are the bytes, and an empty one ends them. A text message is an error.
    """
    socket = web.WebSocketResponse(compress=False, max_msg_size=MIB + 1)
    if not socket.can_prepare(request):
        raise InvalidRequest("the request is not for a WebSocket")
    await socket.prepare(request)
    with suppress(OSError):
        try:
            await join(WebSocketStream(socket), await box.connect(port), raise_broken=True)
        except SandboxdError as error:
            await socket.send_str(msgspec.json.encode(ErrorBody.of(error)).decode())
    return socket
