"""The fleet's parts, wired together."""

import asyncio
import secrets
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import TypeVar

from sandboxd.background import Background
from sandboxd.client import branching, calls
from sandboxd.client.calls import Call
from sandboxd.engine import Engine
from sandboxd.errors import CheckpointNotFound, Conflict, DaemonUnavailable, NodeLost, NotFound
from sandboxd.fleet.creates import Creates
from sandboxd.fleet.line import Line
from sandboxd.fleet.link import Link
from sandboxd.fleet.load import Load
from sandboxd.fleet.peer import Peer
from sandboxd.fleet.peers import Peers
from sandboxd.fleet.placement import score
from sandboxd.fleet.recipes import Recipes
from sandboxd.fleet.wire import Report
from sandboxd.model.checkpoint import CheckpointInfo
from sandboxd.model.ids import tag_of
from sandboxd.model.sandbox import SandboxInfo

T = TypeVar("T")

# A peer that is silent holds up a new daemon's requests for no longer than this.
_FIRST_LOOK = 2.0
_OUTCOME_KEPT = 60.0


class Fleet:
    def __init__(self, engine: Engine) -> None:
        self.instance = secrets.token_hex(8)
        self.parked: Callable[[], Iterable[str]] = tuple
        self._engine = engine
        self._work = Background()
        self._builds: Counter[str] = Counter()
        self._link = Link(lambda: engine.config)
        self.peers = Peers(engine.config, self._link, self.instance)
        self.load = Load(engine, self.peers)
        self.recipes = Recipes(engine, self.peers, self.instance)
        self.line = Line(engine, self.peers, self.load, self.recipes)
        self.creates = Creates(engine, self.peers, self.load, self.line, self._work)
        self.peers.on_report = self.recipes.follow
        self._work.start(self.line.watch())
        self._joining = self._work.start(self._join())

    async def joined(self) -> None:
        """Before anything that needs to know the peers."""
        if not self._joining.done():
            await asyncio.wait([self._joining])

    async def close(self) -> None:
        await self._work.cancel()
        await self.peers.close()
        await self.recipes.close()
        await self._link.close()

    def report(self) -> Report:
        self.recipes.note_soon()
        return Report(
            name=self.peers.name,
            instance=self.instance,
            accepting=self.load.accepting,
            capacity=self.load.capacity,
            queued=self._engine.admission.queued,
            templates=self.load.stocks(),
            other=self.load.stock(""),
            recipes=self.recipes.digest,
            changes=self.recipes.changes,
            parked=frozenset(self.parked()),
            building=frozenset(self._builds),
        )

    async def owner(self, sandbox_id: str) -> Peer | None:
        """None is this node, also for a sandbox from before it had its present name."""
        leases = self._engine.leases
        if sandbox_id in leases.live or sandbox_id in leases.paused:
            return None
        tag = tag_of(sandbox_id)
        return await self.peers.find(tag) if tag and tag != self.peers.tag else None

    def home(self, template: str) -> Peer | None:
        """The node that builds a template first. None is this one."""
        if template in self._engine.config.templates or template in self._builds:
            return None
        for peer in self.peers:
            if template in peer.report.building and peer.state != "lost":
                return peer
        weights = {peer.name: peer.report.capacity for peer in self.peers.up() if peer.report.accepting}
        if self.load.accepting or not weights:
            weights[self.peers.name] = self.load.capacity
        return self.peers.named(max(weights, key=lambda name: score(template, name, weights[name])))

    def stay_home(self, template: str) -> None:
        """Through its build. Another node would answer for the old recipe, and call a failed build ready."""

        async def stay() -> None:
            with suppress(NotFound):
                while (await self._engine.catalog.settled(template, _OUTCOME_KEPT)).build:
                    pass
            await asyncio.sleep(_OUTCOME_KEPT)
            self._builds -= Counter([template])

        self._builds[template] += 1
        self._work.start(stay())

    async def sandboxes(self, labels: Mapping[str, str]) -> list[SandboxInfo]:
        there = await self.ask_all(calls.list_sandboxes(labels))
        return self._engine.leases.describe_all(labels) + [info for part in there for info in part.sandboxes]

    async def destroy(self, sandbox_id: str) -> None:
        if peer := await self.owner(sandbox_id):
            await peer.send(calls.destroy(sandbox_id), patient=True)
        else:
            self._engine.leases.destroy(sandbox_id)

    async def checkpoints(self) -> list[CheckpointInfo]:
        there = await self.ask_all(branching.checkpoints())
        return self._engine.branching.checkpoints() + [info for part in there for info in part.checkpoints]

    async def remove_checkpoint(self, name: str) -> None:
        elsewhere = await self.ask_all(branching.remove_checkpoint(name))
        with suppress(*((CheckpointNotFound,) if elsewhere else ())):
            self._engine.branching.remove_checkpoint(name)

    async def refuse_taken_checkpoint(self, name: str, owner: Peer | None) -> None:
        """`owner` is about to make it, and checks its own."""
        holder = await self.creates.node_with_checkpoint(name)
        if holder and holder != (owner or self.peers).name:
            raise Conflict(
                f"checkpoint {name!r} exists, on node {holder}", "remove it, or choose another name"
            )

    async def ask_all(self, call: Call[T], *, wait: bool = True) -> list[T]:
        """The peers' answers, but for "not found". It can `wait` for one that is down, until that is lost."""
        answers: list[T] = []

        async def ask(peer: Peer) -> None:
            with suppress(NodeLost, NotFound, *(() if wait else (DaemonUnavailable,))):
                answers.append(await peer.send(call, patient=wait))

        for outcome in await asyncio.gather(*map(ask, self.peers), return_exceptions=True):
            if outcome:
                raise outcome
        return answers

    async def _join(self) -> None:
        async def catch_up() -> None:
            await asyncio.wait([looking], timeout=_FIRST_LOOK)
            await opening
            await self.recipes.caught_up()
            self.load.starting = False

        opening, looking = self._work.start(self.recipes.open()), self._work.start(self.peers.start())
        await asyncio.wait([self._work.start(catch_up())], timeout=2 * _FIRST_LOOK)
