"""In a fleet, which node serves each of E2B's calls."""

from typing import TYPE_CHECKING

from aiohttp import web
from msgspec import Struct

from sandboxd.api.e2b.calls import Refusal, Scope, access_token, gone, read_body
from sandboxd.api.e2b.names import our_name, their_name
from sandboxd.api.relay import relay
from sandboxd.api.routes import FLEET
from sandboxd.errors import NodeLost
from sandboxd.fleet import Fleet
from sandboxd.fleet.peer import Peer

if TYPE_CHECKING:
    from sandboxd.api.e2b.front import E2bFront


class _Named(Struct):
    name: str | None = None
    alias: str | None = None


async def pass_on(
    front: "E2bFront", fleet: Fleet, scope: Scope, request: web.Request
) -> web.StreamResponse | None:
    """None if the call is this node's to serve."""
    tokens, sandbox_id = front.engine.config.api.tokens, request.headers.get("E2b-Sandbox-Id", "")
    if scope == "envd":  # its Authorization header names the guest's user
        if (peer := await fleet.owner(sandbox_id)) is None:
            return None
        token, user = access_token(tokens, sandbox_id) or "", request.headers.get("Authorization", "")
        return await relay(request, peer, {"X-Access-Token": token, "Authorization": user})
    try:
        if (peer := await _owner(fleet, request)) is None:
            return None
        scheme = request.headers.get("X-Forwarded-Proto", request.scheme)
        return await relay(request, peer, {"X-API-KEY": tokens.admin or "", "X-Forwarded-Proto": scheme})
    except NodeLost as error:
        if "id" in request.match_info:
            raise Refusal(404, gone(error)) from None
        raise


async def catch_up(request: web.Request, reference: str) -> None:
    """Before a template is looked up. It may be new, and its files still on their way to this node."""
    if fleet := request.app.get(FLEET):
        await fleet.joined()
        name = reference.partition(":")[0]
        for pending in fleet.recipes.pending():
            if name in (pending, their_name(pending).partition(":")[0]):
                await fleet.recipes.install(pending)


async def spread(request: web.Request) -> None:
    """After a template has changed, and before the caller hears of it."""
    if fleet := request.app.get(FLEET):
        await fleet.recipes.spread()


async def _owner(fleet: Fleet, request: web.Request) -> Peer | None:
    parts = request.match_info
    if "id" in parts:
        peer = await fleet.owner(parts["id"])
        if request.path.endswith("/snapshots") and (name := (await read_body(request, _Named)).name):
            await fleet.refuse_taken_checkpoint(our_name(name), peer)
        return peer
    await fleet.joined()
    if "ticket" in parts:
        tag, dash, _ = parts["ticket"].partition("-")
        return next((peer for peer in fleet.peers.up() if dash and peer.tag == tag), None)
    # A build is several calls, and one node must see them all.
    if request.path == "/v3/templates":
        body = await read_body(request, _Named)
        return fleet.home((body.name or body.alias or "").partition(":")[0])
    if "name" in parts and request.method != "DELETE":
        return fleet.home(parts["name"].partition(":")[0])
    return None
