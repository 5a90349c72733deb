"""The daemon's parts, put together: the engine, the fleet where there is one, and the fronts."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from sandboxd.api.docker.front import DockerFront
from sandboxd.api.docker.table import Containers
from sandboxd.api.e2b.front import E2bFront
from sandboxd.api.peer import peer_routes
from sandboxd.api.ports.front import PortsFront
from sandboxd.api.run_code import RunCodeFront
from sandboxd.api.server import serving
from sandboxd.api.v1.front import V1Front
from sandboxd.api.v1.routes import Routes
from sandboxd.engine.engine import Engine
from sandboxd.fleet.fleet import Fleet
from sandboxd.fleet.membership import Membership
from sandboxd.service import Sandboxes


@asynccontextmanager
async def serve(engine: Engine) -> AsyncIterator[None]:
    async with AsyncExitStack() as stack:
        sandboxes: Sandboxes = engine
        for_peers = Routes()
        if engine.host.config.fleet.enabled:
            member = Membership(engine)
            stack.push_async_callback(member.close)
            sandboxes, for_peers = Fleet(engine, member), peer_routes(member, engine.store)
        # V1Front is last, since it answers every path that is left.
        fronts = [RunCodeFront(), E2bFront(), PortsFront(), V1Front(for_peers)]
        containers = await stack.enter_async_context(Containers(sandboxes.here).open())
        if engine.host.config.docker.enabled:
            fronts.insert(0, DockerFront(containers, shared=True))
        await stack.enter_async_context(serving(sandboxes, fronts, DockerFront(containers, shared=False)))
        engine.leases.open_for_renewal()
        yield
