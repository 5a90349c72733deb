"""Routes that only other daemons call. They are the fleet's own protocol, not a front."""

import re

from aiohttp import web

from sandboxd.api.v1.routes import Routes
from sandboxd.errors import NotFound
from sandboxd.fleet.membership import Membership
from sandboxd.fleet.wire import PATH, Answer, Changes, Holdings, Inquiry, Offer, Report, Stored
from sandboxd.model.reference import DIGEST
from sandboxd.templates.store import Store


def peer_routes(member: Membership, store: Store) -> Routes:
    routes = Routes()

    @routes.add("GET", f"{PATH}/report", "admin")
    async def report() -> Report:
        return member.report()

    @routes.add("POST", f"{PATH}/offers", "admin")
    async def offer(body: Offer) -> Answer:
        return await member.offers.take(body)

    @routes.add("DELETE", f"{PATH}/offers", "admin")
    async def withdraw(key: str) -> None:
        member.offers.withdraw(key)

    @routes.add("GET", f"{PATH}/holdings", "admin")
    async def holdings(key: str | None = None, checkpoint: str | None = None) -> Holdings:
        return member.creates.holdings(key, checkpoint)

    @routes.add("POST", f"{PATH}/stored", "admin")
    async def stored(body: Inquiry) -> Stored:
        return await member.stores.answer(body)

    @routes.add("GET", f"{PATH}/recipes", "admin")
    async def recipes(instance: str = "", after: int = 0) -> Changes:
        return await member.recipes.page(after if instance == member.instance else 0)

    @routes.add("POST", f"{PATH}/pull", "admin")
    async def pull(node: str) -> None:
        if peer := member.peers.named(node):
            await member.recipes.pull(peer)

    @routes.add("GET", f"{PATH}/roots/{{digest}}", "admin")
    async def root(digest: str) -> web.StreamResponse:
        if not (re.fullmatch(DIGEST, digest) and store.root(digest).exists()):
            raise NotFound(f"there is no upload {digest!r}")
        return web.FileResponse(store.root(digest))

    return routes
