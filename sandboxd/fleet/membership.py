"""This host's part in a fleet: what it tells its peers, and what it learns from them."""

import asyncio
import secrets
from collections import Counter
from contextlib import suppress
from typing import TypeVar

from sandboxd.background import Background
from sandboxd.client.calls import Call
from sandboxd.engine.engine import Engine
from sandboxd.errors import DaemonUnavailable, NotFound, SandboxCrashed, SandboxLost
from sandboxd.fleet.creates import Creates
from sandboxd.fleet.link import Link
from sandboxd.fleet.load import Load
from sandboxd.fleet.offers import Offers
from sandboxd.fleet.peer import Peer
from sandboxd.fleet.peers import Peers
from sandboxd.fleet.placement import score
from sandboxd.fleet.programs import Programs, short_key
from sandboxd.fleet.recipe_sync import RecipeSync
from sandboxd.fleet.stores import Stores
from sandboxd.fleet.wire import Report
from sandboxd.model.ids import tag_of

T = TypeVar("T")

# A peer that is silent holds up a new daemon's requests for no longer than this.
_FIRST_LOOK = 2.0
_OUTCOME_KEPT = 60.0


class Membership:
    def __init__(self, engine: Engine) -> None:
        self.instance = secrets.token_hex(8)
        self._engine = engine
        self._work = Background()
        self._builds: Counter[str] = Counter()
        self._link = Link(lambda: engine.host.config)
        self.peers = Peers(engine.host.config, self._link, self.instance)
        #: The sandboxes here that were imported, or whose ids name another host.
        self._adopted: set[str] = set()
        for info in engine.leases.describe_all({}):
            if tag_of(info.id) != self.peers.tag:
                self._adopt(info.id)
        engine.transfers.arrived.add(self._adopt)
        self.recipes = RecipeSync(engine, self.peers, self.instance)
        self.stores = Stores(engine, self.peers, self.recipes, self._work)
        self.load = Load(engine, self.peers, self.stores)
        self.offers = Offers(engine, self.peers, self.load, self.recipes)
        self.creates = Creates(engine, self.peers, self.load, self.stores, self.offers, self._work)
        self.programs = Programs(engine, self.peers, self.load, self.recipes, self.joined)
        self.peers.reported.add(lambda peer: list(map(engine.answer_for, peer.report.adopted)))
        self._work.start(self.offers.watch())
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
        leases = self._engine.leases
        self._adopted = {it for it in self._adopted if it in leases.live or it in leases.paused}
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
            parked=frozenset(map(short_key, self._engine.kept_programs())),
            building=frozenset(self._builds),
            builds=self._engine.catalog.builds(),
            space=self.load.space(),
            reads_manifests=True,
            adopted=frozenset(self._adopted),
        )

    def home(self, template: str) -> Peer | None:
        """The host that builds a template first. None is this one."""
        if template in self._engine.host.config.templates or template in self._builds:
            return None
        for peer in self.peers:
            if template in peer.report.building and peer.state != "lost":
                return peer
        if "/" in template:  # a create may have taken an image to a host that has its layers
            if self.load.stock(template).holds:
                return None
            for peer in self.peers.up():
                if peer.report.templates.get(template, peer.report.other).holds:
                    return peer
        weights = {peer.name: peer.report.capacity for peer in self.peers.up() if peer.report.accepting}
        if self.load.accepting or not weights:
            weights[self.peers.name] = self.load.capacity
        return self.peers.named(max(weights, key=lambda name: score(template, name, weights[name])))

    def stay_home(self, template: str) -> None:
        """Through its build. Another host would answer for the old recipe, and call a failed build ready."""

        async def stay() -> None:
            with suppress(NotFound):
                while (await self._engine.catalog.settled(template, _OUTCOME_KEPT)).build:
                    pass
            await asyncio.sleep(_OUTCOME_KEPT)
            self._builds -= Counter([template])

        self._builds[template] += 1
        self._work.start(stay())

    async def ask_all(self, call: Call[T], *, wait: bool = True) -> list[T]:
        """The peers' answers, but for "gone". It can `wait` for one that is down, until that is lost."""
        await self.joined()
        answers: list[T] = []

        async def ask(peer: Peer) -> None:
            with suppress(SandboxLost, SandboxCrashed, NotFound, *(() if wait else (DaemonUnavailable,))):
                answers.append(await peer.send(call, patient=wait))

        for outcome in await asyncio.gather(*map(ask, self.peers), return_exceptions=True):
            if outcome:
                raise outcome
        return answers

    def _adopt(self, sandbox_id: str) -> None:
        self._adopted.add(sandbox_id)
        self.peers.adopters.put(sandbox_id, self.peers.tag)

    async def _join(self) -> None:
        async def catch_up() -> None:
            await asyncio.wait([looking], timeout=_FIRST_LOOK)
            await opening
            await self.recipes.caught_up()
            self.load.starting = False

        opening, looking = self._work.start(self.recipes.open()), self._work.start(self.peers.start())
        await asyncio.wait([self._work.start(catch_up())], timeout=2 * _FIRST_LOOK)
