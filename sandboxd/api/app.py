"""The path that every request takes: its token, the host that must serve it, then its front."""

from collections.abc import Iterable
from functools import partial

from aiohttp import web
from aiohttp.http import HttpProcessingError

from sandboxd.api.bodies import MAX_BODY
from sandboxd.api.front import TRUSTED, Endpoint, Front
from sandboxd.api.relay import relay
from sandboxd.errors import InvalidRequest
from sandboxd.model.fleet import ANY_NODE, MISDIRECTED, NODE_HEADER
from sandboxd.service import Sandboxes


def make_app(sandboxes: Sandboxes, fronts: Iterable[Front], *, trusted: bool) -> web.Application:
    app = web.Application(client_max_size=MAX_BODY)
    app[TRUSTED] = trusted
    for front in fronts:
        for endpoint in front.endpoints():
            app.router.add_route(endpoint.method, endpoint.path, partial(_handle, sandboxes, front, endpoint))
    return app


async def _handle(
    sandboxes: Sandboxes, front: Front, endpoint: Endpoint, request: web.Request
) -> web.StreamResponse:
    config, scope = sandboxes.host.config, endpoint.scope
    if (addressee := request.headers.get(NODE_HEADER)) is not None:
        # An address may have passed from one host to another.
        if config.fleet.enabled and addressee not in (ANY_NODE, config.fleet.tag):
            return web.Response(status=MISDIRECTED)
        sandboxes = sandboxes.here
    try:
        if scope != "open" and not request.app[TRUSTED]:
            front.authorise(request, scope, config.api.tokens)
        if endpoint.locate and (other := await endpoint.locate(sandboxes, request)):
            return await relay(request, other, front.credentials(request, scope, config.api.tokens))
        return await endpoint.serve(sandboxes, request)
    except (HttpProcessingError, web.RequestPayloadError):
        return await front.refuse(request, scope, InvalidRequest("the request's body is broken"))
    except Exception as error:
        return await front.refuse(request, scope, error)
