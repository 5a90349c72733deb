"""Routes that only other daemons call."""

import re
from collections.abc import Callable

from aiohttp import web

from sandboxd.api.routes import Handler, Route
from sandboxd.engine import Engine
from sandboxd.errors import NotFound
from sandboxd.fleet import Fleet
from sandboxd.fleet.wire import PATH, Answer, Changes, Holdings, Offer, Report
from sandboxd.model.reference import DIGEST

PEER_ROUTES: list[Route] = []


def _route(method: str, path: str) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        PEER_ROUTES.append(Route(method, PATH + path, "admin", handler, None, None))
        return handler

    return register


@_route("GET", "/report")
async def report(fleet: Fleet) -> Report:
    return fleet.report()


@_route("POST", "/offers")
async def offer(fleet: Fleet, body: Offer) -> Answer:
    return await fleet.line.take(body)


@_route("DELETE", "/offers")
async def withdraw(fleet: Fleet, key: str) -> None:
    fleet.line.withdraw(key)


@_route("GET", "/holdings")
async def holdings(fleet: Fleet, key: str | None = None, checkpoint: str | None = None) -> Holdings:
    return fleet.creates.holdings(key, checkpoint)


@_route("GET", "/recipes")
async def recipes(fleet: Fleet, instance: str = "", after: int = 0) -> Changes:
    return await fleet.recipes.page(after if instance == fleet.instance else 0)


@_route("POST", "/pull")
async def pull(fleet: Fleet, node: str) -> None:
    if peer := fleet.peers.named(node):
        await fleet.recipes.pull(peer)


@_route("GET", "/roots/{digest}")
async def root(engine: Engine, digest: str) -> web.StreamResponse:
    if not (re.fullmatch(DIGEST, digest) and engine.store.root(digest).exists()):
        raise NotFound(f"there is no upload {digest!r}")
    return web.FileResponse(engine.store.root(digest))
