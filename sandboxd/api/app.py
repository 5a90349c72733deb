"""The path that every request takes: its token, the process and host that serve it, then its front."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial

from aiohttp import web
from aiohttp.http import HttpProcessingError

from sandboxd.api.budget import Budget
from sandboxd.api.front import TRUSTED, WORK, Endpoint, Front, Wait
from sandboxd.api.intake import SHARE, is_small
from sandboxd.api.relay import relay
from sandboxd.api.siblings import Siblings
from sandboxd.background import Background
from sandboxd.errors import InvalidRequest
from sandboxd.model.fleet import ANY_NODE, MISDIRECTED, NODE_HEADER
from sandboxd.service import Sandboxes

#: By what a request may wait for, and whether another host has passed it on. A request of one kind may
#: be waiting for one of another kind to end, so they must not wait for the same memory.
Budgets = defaultdict[tuple[Wait, bool], Budget]
_SIBLINGS: web.AppKey[Siblings | None] = web.AppKey("siblings")
_EIGHTHS: dict[Wait, int] = {"room": 4, "command": 3, "reader": 1}


def make_app(
    sandboxes: Sandboxes,
    fronts: Sequence[Front],
    budgets: Budgets,
    siblings: Siblings | None,
    *,
    trusted: bool,
) -> web.Application:
    app = web.Application()
    app[TRUSTED], app[WORK], app[_SIBLINGS] = trusted, Background(), siblings
    app.on_cleanup.append(lambda _: app[WORK].cancel())
    for front in fronts:
        front.prepare(app)
        for endpoint in front.endpoints():
            handler = partial(_within_budget, budgets, sandboxes, fronts, front, endpoint)
            app.router.add_route(endpoint.method, endpoint.path, handler)
    return app


async def _within_budget(
    budgets: Budgets,
    sandboxes: Sandboxes,
    fronts: Sequence[Front],
    front: Front,
    endpoint: Endpoint,
    request: web.Request,
) -> web.StreamResponse:
    for other in fronts:
        if claimed := other.claim(request):
            front, endpoint = other, claimed
    if is_small(request):
        return await _handle(sandboxes, front, endpoint, request)
    config = sandboxes.host.config
    wait = endpoint.waits_for if endpoint.locate else "room"
    budget = budgets[wait, config.fleet.enabled and NODE_HEADER in request.headers]
    limit = config.limits.request_memory * _EIGHTHS[wait] // (16 if config.fleet.enabled else 8)
    if request.app[_SIBLINGS]:  # what they pass on has budgets of its own
        limit //= 2
    with budget.share(limit) as request[SHARE]:
        return await _handle(sandboxes, front, endpoint, request)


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
        if siblings := request.app[_SIBLINGS]:
            sandbox_id = endpoint.sandbox_id(request) if endpoint.sandbox_id else None
            if sibling := siblings.serving(sandbox_id, endpoint.in_any_worker, request.app[TRUSTED]):
                return await front.pass_on(request, sibling)
        if endpoint.locate and (other := await endpoint.locate(sandboxes, request)):
            credentials = front.credentials(request, scope, config.api.tokens)
            return await relay(request, other, front.target(request), credentials)
        return await endpoint.serve(sandboxes, request)
    except (HttpProcessingError, web.RequestPayloadError):
        return await front.refuse(request, scope, InvalidRequest("the request's body is broken"))
    except Exception as error:
        return await front.refuse(request, scope, error)
