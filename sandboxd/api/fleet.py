"""Routes that describe a fleet, node by node."""

import asyncio
from typing import TypeVar

from aiohttp import web

from sandboxd.api import diagnosis
from sandboxd.api.routes import FLEET, route
from sandboxd.client import calls
from sandboxd.client.calls import Call
from sandboxd.engine import Engine
from sandboxd.errors import Conflict, SandboxdError
from sandboxd.fleet import Fleet
from sandboxd.fleet.peer import Peer
from sandboxd.model.diagnosis import Diagnosis
from sandboxd.model.fleet import FleetDiagnosis, FleetStatus, Member, NodeDiagnosis

T = TypeVar("T")


@route("GET", "/v1/fleet/status")
async def fleet_status(engine: Engine, request: web.Request) -> FleetStatus:
    """Describe each node of the fleet."""
    fleet = await _fleet(request)
    peers = fleet.peers
    own = Member(name=peers.name, url=peers.url, id_prefix=f"sb-{peers.tag}", state="up")

    async def member(peer: Peer) -> Member:
        status, problem = await _ask(peer, calls.status())
        return Member(
            name=peer.name,
            url=peer.url,
            id_prefix=f"sb-{peer.tag}",
            state=peer.state,
            problem=problem,
            status=status,
        )

    members = [own, *await asyncio.gather(*map(member, peers))]
    own.status = engine.status()
    members.sort(key=lambda it: it.name or "")
    return FleetStatus(node=peers.name, members=members + peers.unknown())


@route("GET", "/v1/fleet/why")
async def fleet_why(
    engine: Engine,
    request: web.Request,
    since: float | None = None,
    until: float | None = None,
    label: list[str] | None = None,
    sandbox: str | None = None,
    rollouts: bool = False,
) -> FleetDiagnosis:
    """Explain each node's slowest operations, or rollouts. A negative moment is that many seconds ago."""
    fleet = await _fleet(request)
    call = Call("GET", f"/v1/why?{request.rel_url.raw_query_string}", Diagnosis)

    async def of_peer(peer: Peer) -> NodeDiagnosis:
        found, problem = await _ask(peer, call)
        return NodeDiagnosis(node=peer.name, diagnosis=found, problem=problem)

    own = await diagnosis.why(engine, since, until, label, sandbox, rollouts)
    nodes = [NodeDiagnosis(node=fleet.peers.name, diagnosis=own)]
    nodes += await asyncio.gather(*map(of_peer, fleet.peers))
    return FleetDiagnosis(sorted(nodes, key=lambda it: it.node))


async def _fleet(request: web.Request) -> Fleet:
    if (fleet := request.app.get(FLEET)) is None:
        raise Conflict("this daemon is in no fleet", "set fleet.peers or fleet.dns, and restart it")
    await fleet.joined()
    return fleet


async def _ask(peer: Peer, call: Call[T]) -> tuple[T | None, str | None]:
    try:
        return await peer.send(call), None
    except SandboxdError as error:
        return None, peer.problem or error.message
