"""Creates that are offered to this host. Those that stand in line are handed back once a peer has room."""

import asyncio
import secrets
import time
from collections import Counter
from dataclasses import dataclass, replace
from itertools import islice

from sandboxd.engine.engine import Engine
from sandboxd.errors import SandboxdError
from sandboxd.fleet.load import Load
from sandboxd.fleet.peers import Peers
from sandboxd.fleet.placement import PATIENCE, Wish, choose
from sandboxd.fleet.recipe_sync import RecipeSync
from sandboxd.fleet.wire import Answer, Offer, Report
from sandboxd.model.reference import parse_reference
from sandboxd.model.sandbox import CreateRequest, SandboxInfo
from sandboxd.model.status import ErrorBody
from sandboxd.model.template import template_name

_LOOK_EVERY = 0.1
# Placements for each look, which commands in flight wait for.
_MOST_LOOKED_AT = 32
# Places in line for each look, so that a long line makes it no slower.
_MOST_PASSED = 1024


def wish_of(request: CreateRequest, count: int) -> Wish:
    name = template_name(request.template) if request.image is None else str(parse_reference(request.image))
    return Wish(name, count, request.group, tuple(request.size.items()))


def _may_have_room(report: Report) -> bool:
    stocks = report.other, *report.templates.values()
    return report.accepting and (any(it.room for it in stocks) or bool(report.space and not report.queued))


@dataclass(eq=False)
class _Movable:
    wish: Wish
    since: float
    not_before: float
    scope: asyncio.Timeout
    instead: str | None = None


class Offers:
    def __init__(self, engine: Engine, peers: Peers, load: Load, recipes: RecipeSync) -> None:
        self._engine = engine
        self._peers = peers
        self._load = load
        self._recipes = recipes
        self._movable: dict[object, _Movable] = {}
        self._keys: Counter[str | None] = Counter()

    def has_key(self, key: str | None) -> bool:
        return key is not None and (key in self._keys or self._engine.has_key(key))

    async def take(self, offer: Offer) -> Answer:
        wish, key = wish_of(offer.request, offer.count), offer.request.idempotency_key
        leases: list[SandboxInfo] = []
        instead = result = failure = None
        await self._recipes.install(wish.template)
        if offer.wait or self.has_key(key) or self._has_room(wish):
            self._keys[key] += 1
            try:
                leases, instead = await self._create(offer, wish)
            finally:
                self._keys[key] -= 1
                if not self._keys[key]:
                    del self._keys[key]
        if leases and offer.run:
            try:
                result = await self._engine.run_in(leases[0].id, offer.run)
            except SandboxdError as error:  # the caller must hear of it, so it is no reason to try elsewhere
                failure = ErrorBody.of(error)
        return Answer(
            sandboxes=leases,
            instead=instead,
            result=result,
            failure=failure,
            stock=self._load.stock(wish.template),
            queued=self._engine.admission.queued,
            space=self._load.space(),
        )

    def withdraw(self, key: str) -> None:
        self._engine.destroy_keyed(key)

    async def watch(self) -> None:
        while True:
            await asyncio.sleep(_LOOK_EVERY)
            if self._movable and self._engine.admission.queued:
                self._hand_back()

    def _has_room(self, wish: Wish) -> bool:
        self._engine.catalog.find(wish.template)  # a wrong name is an error, whatever the room
        return (
            self._load.accepting and self._load.stock(wish.template, self._load.need(wish)).room >= wish.count
        )

    async def _create(self, offer: Offer, wish: Wish) -> tuple[list[SandboxInfo], str | None]:
        task = asyncio.current_task()
        now, delay = time.monotonic(), 0.0 if offer.movable else offer.movable_after
        entry = _Movable(wish, now - offer.waited, now + (delay or 0.0), asyncio.timeout(None))
        try:
            async with entry.scope:
                if delay is not None:
                    self._movable[task] = entry
                leases = await self._engine.create_anywhere(offer.request, offer.count)
        except TimeoutError:
            if not entry.scope.expired():
                raise
            return [], entry.instead
        finally:
            self._movable.pop(task, None)
        return leases, None

    def _hand_back(self) -> None:
        if not any(_may_have_room(peer.report) for peer in self._peers.up()):
            return
        now, stuck = time.monotonic(), set()
        # The last in line first: they have the longest wait ahead, and the least to lose.
        for task in islice(self._engine.admission.tasks_from_last(), _MOST_PASSED):
            if (entry := self._movable.get(task)) is None or now < entry.not_before:
                continue
            wish, waited = entry.wish, now - entry.since
            kind = (wish.template, wish.count, wish.size, waited >= PATIENCE)
            if kind in stuck or (wish.group is not None and waited < PATIENCE):
                continue
            others = [
                replace(host, room=0) if host.name == self._peers.name else host
                for host in self._load.candidates(wish)
            ]
            choice = choose(others, wish, secrets.token_hex(8), waited)
            if choice.wait or not (peer := self._peers.named(choice.host)):
                stuck.add(kind)
                if len(stuck) >= _MOST_LOOKED_AT:
                    return
                continue
            peer.offered[wish.template] += wish.count  # until its next report
            entry.instead = peer.name
            entry.scope.reschedule(0)
            del self._movable[task]
