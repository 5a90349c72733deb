"""The daemon's parts, put together: the engine, any workers, any fleet, and the fronts."""

import asyncio
import socket
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, closing
from pathlib import Path

from sandboxd.api.docker.front import DockerFront
from sandboxd.api.docker.table import Containers
from sandboxd.api.e2b.front import E2bFront
from sandboxd.api.front import Front
from sandboxd.api.listeners import bind_inner, open_listeners
from sandboxd.api.peer import peer_routes
from sandboxd.api.ports.front import PortsFront
from sandboxd.api.run_code import RunCodeFront
from sandboxd.api.server import serving
from sandboxd.api.siblings import Siblings, inner_socket, passed
from sandboxd.api.v1.front import V1Front
from sandboxd.api.v1.routes import Routes
from sandboxd.config import Config
from sandboxd.engine.engine import Engine
from sandboxd.engine.others import Others
from sandboxd.engine.wiring import open_site, recovered_engine
from sandboxd.fleet.fleet import Fleet
from sandboxd.fleet.membership import Membership
from sandboxd.model.roster import MAIN
from sandboxd.service import Sandboxes
from sandboxd.workers.crew import Crew
from sandboxd.workers.duties import open_worker
from sandboxd.workers.handover import PROBES, Dealer, receive_all
from sandboxd.workers.messages import Start
from sandboxd.workers.supervisor import Supervisor

_PASSED = (passed(True), passed(False))
#: The listeners whose connections are dealt to the workers. Docker's own stays with the main process.
_DEALT = ("unix", "tcp")
_LINKS = "links"


@asynccontextmanager
async def serve(path: Path, config: Config) -> AsyncIterator[Engine]:
    """The main process, which on a small host is the only one. `path` is the config file."""
    async with AsyncExitStack() as stack:
        site, backend, topology = await stack.enter_async_context(open_site(config))
        roster, crew, siblings = site.roster, Crew(), None
        others = crew if roster.workers else Others()
        engine = await stack.enter_async_context(recovered_engine(path, site, backend, topology, others))
        sockets: dict[str, socket.socket] = {}
        if roster.workers:
            sockets = _bind(stack, config, MAIN, *_PASSED)
            theirs = {number: _bind(stack, config, number, *_PASSED, _LINKS) for number in roster.workers}
            engine = Supervisor(**vars(engine), crew=crew)
            await stack.enter_async_context(crew.running(engine, theirs))
            siblings = await stack.enter_async_context(aclosing(Siblings(config, roster)))
        await engine.catalog.open()

        sandboxes: Sandboxes = engine
        for_peers = Routes()
        if config.fleet.enabled:
            member = Membership(engine)
            stack.push_async_callback(member.close)
            sandboxes, for_peers = Fleet(engine, member), peer_routes(member, engine.store)
        crew.sandboxes = sandboxes
        containers = await stack.enter_async_context(Containers(sandboxes.here).open())
        sockets |= open_listeners(config)
        dealt = {name: sockets.pop(name) for name in _DEALT if name in sockets and MAIN not in roster.active}
        fronts, docker = _fronts(config, containers, for_peers), DockerFront(containers, shared=False)
        await stack.enter_async_context(serving(sandboxes, fronts, docker, sockets, siblings))
        stack.push_async_callback(crew.stop)  # first, since what they finish may need this process
        if dealt:
            stack.enter_context(closing(Dealer(dealt, [crew.workers[it].handover for it in roster.active])))
        engine.leases.open_for_renewal()
        crew.open_for_renewal()
        yield engine


@asynccontextmanager
async def serve_as_worker(start: Start) -> AsyncIterator[asyncio.Future[None]]:
    """What it gives is done once the worker's launcher is gone."""
    config, roster, loop = start.config, start.roster, asyncio.get_running_loop()
    sockets = {name: socket.socket(fileno=descriptor) for name, descriptor in start.descriptors.items()}
    for sock in sockets.values():
        sock.set_inheritable(False)
    others = {number: inner_socket(config, number, _LINKS) for number in roster.workers}
    async with open_worker(start, sockets, others) as duties, aclosing(Siblings(config, roster)) as siblings:
        containers = Containers(duties.worker)  # which stays empty: the main process has them all
        fronts, docker = _fronts(config, containers, Routes()), DockerFront(containers, shared=False)
        own: Mapping[str, socket.socket | None] = {name: sockets.get(name) for name in (*_PASSED, *_DEALT)}
        async with serving(duties.worker, fronts, docker, own, siblings) as adopt:

            def take(name: str, descriptors: list[int]) -> None:
                if name == PROBES:
                    duties.parts.observer.probes.borrow(descriptors)
                elif descriptors:  # none arrives while this process has no room for it
                    adopt(name, socket.socket(fileno=descriptors[0]))

            loop.add_reader(handover := sockets["handover"].fileno(), receive_all, sockets["handover"], take)
            try:
                yield duties.parts.site.launcher.listening
            finally:
                loop.remove_reader(handover)
                receive_all(sockets["handover"], take)


def _fronts(config: Config, containers: Containers, for_peers: Routes) -> list[Front]:
    # V1Front is last, since it answers every path that is left.
    fronts = [RunCodeFront(), E2bFront(), PortsFront(), V1Front(for_peers)]
    return [DockerFront(containers, shared=True), *fronts] if config.docker.enabled else fronts


def _bind(stack: AsyncExitStack, config: Config, process: int, *names: str) -> dict[str, socket.socket]:
    return {name: stack.enter_context(bind_inner(inner_socket(config, process, name))) for name in names}
