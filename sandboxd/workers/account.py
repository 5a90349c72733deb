"""What one worker has been given, and the calls by which it asks for more. It outlives the worker's death."""

import asyncio
import pickle
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

import msgspec

from sandboxd.backends.base import Image
from sandboxd.config.languages import Language
from sandboxd.engine.admission.ledger import Grant, Need
from sandboxd.engine.engine import Engine
from sandboxd.engine.programs.choice import language_of
from sandboxd.engine.supply import Wanted
from sandboxd.model.diagnosis import Operation
from sandboxd.model.roster import MAIN
from sandboxd.model.sandbox import Size
from sandboxd.trace.stopwatch import Stopwatch
from sandboxd.workers.messages import Report

_MOST_PICKLED = 256
_operations = msgspec.msgpack.Decoder(list[Operation])


@dataclass
class Keys:
    """Idempotency keys, for the whole host."""

    #: The worker that has each one's sandboxes, or is making them.
    owners: dict[str, int] = field(default_factory=dict)
    #: The task in the main process that is waiting for each one's create, if any.
    callers: dict[str | None, object] = field(default_factory=dict)


class Account:
    def __init__(self, number: int, engine: Engine, keys: Keys, sandboxes: Callable[[], object]) -> None:
        """`sandboxes` gives what the main process's own fronts call."""
        self.report: Report | None = None
        self.joined = asyncio.Event()
        self.blank, self.turn = engine.supply.blank, engine.supply.turn
        self._number, self._engine, self._keys, self._sandboxes = number, engine, keys, sandboxes
        self._supply, self._reaper = engine.supply, engine.machinery.reaper
        self._grants: Counter[Grant] = Counter()
        self._images: set[str] = set()
        self._pickled: dict[int, tuple[Image, bytes]] = {}

    def join(self, grants: Counter[Grant], keys: list[str], images: set[str]) -> None:
        """A new process says what it has taken over. Until then, all that the last one had has counted."""
        before, self._grants = self._grants, grants
        for node in self._engine.admission.ledger.capacity.nodes:
            self.discount(node, 0)
        for grant in grants.elements():
            self._supply.enter(grant)
        for grant in before.elements():
            self._supply.release(grant)
        for key in list(self._keys.owners):
            self.forget_key(key)
        self._keys.owners |= dict.fromkeys(keys, self._number)
        for key in (*(images - self._images), *(self._images - images)):
            self.use_image(key, key in images)
        self._engine.machinery.checkpoints.read_new()
        self.joined.set()

    @asynccontextmanager
    async def room(self, asked: tuple[Any, ...], warm: Mapping[int, int]) -> AsyncIterator[object]:
        """A create whose key another process has gets that one's number."""
        wanted, waits, supply = Wanted(*asked), Stopwatch("template"), self._supply
        if (key := wanted.key) is not None:
            owner = (
                MAIN if self._engine.leases.has_key(key) else self._keys.owners.setdefault(key, self._number)
            )
            if owner != self._number:
                yield owner
                return
        async with supply.room(wanted, waits, warm, self._keys.callers.get(key)) as (image, grants):
            with self._giving(grants):
                leased = {grant.node: supply.leased_on(grant.node) for grant in grants}
                yield self._pickle(image), grants, waits.read(), leased

    @asynccontextmanager
    async def admit(self, need: Need, count: int, timeout: float) -> AsyncIterator[list[Grant]]:
        with self._giving(grants := await self._supply.admit(need, count, timeout)):
            yield grants

    def release(self, grant: Grant) -> None:
        if (left := self._grants.pop(grant) - 1) > 0:
            self._grants[grant] = left
        self._supply.release(grant)

    def discount(self, node: int, unused: int) -> None:
        self._supply.discount(node, unused, self._number)

    def forget_key(self, key: str) -> None:
        if self._keys.owners.get(key) == self._number:
            del self._keys.owners[key]

    def use_image(self, key: str, used: bool) -> None:
        (self._images.add if used else self._images.remove)(key)
        self._reaper.count_user(key, 1 if used else -1)

    async def image(self, template: str, size: Size) -> tuple[bytes, dict[str, float]]:
        image = await self._supply.image(template, size, waits := Stopwatch("backlog"))
        return self._pickle(image), waits.read()

    async def language(self, name: str) -> tuple[Language, int]:
        return language_of(self._engine.catalog, self._engine.host.config.run_code, name)

    async def ask(self, method: str, arguments: tuple[object, ...], named: dict[str, object]) -> object:
        """`method` is one of `Sandboxes`, or of a part of it, such as "templates.find"."""
        return await attrgetter(method)(self._sandboxes())(*arguments, **named)

    async def create(self, *arguments: Any) -> object:
        return await self._engine.create(*arguments)

    async def run_in(self, *arguments: Any) -> object:
        return await self._engine.run_in(*arguments)

    async def destroy(self, sandbox_id: str) -> None:
        await self._engine.destroy(sandbox_id)

    def take_report(self, report: Report) -> None:
        parts, self.report = self._engine.machinery, report
        parts.pool.elsewhere[self._number] = report.stocks
        parts.counters.update(report.counters)
        for operation in _operations.decode(report.operations):
            parts.observer.record(operation)
        self._engine.contention.add(report.losses)
        if report.recording:
            parts.recorder.take_in(self._number, report.recording)

    @contextmanager
    def _giving(self, grants: list[Grant]) -> Iterator[None]:
        self._grants.update(grants)
        try:
            yield
        except asyncio.CancelledError:  # the worker had given up before they reached it
            for grant in grants:
                self.release(grant)
            raise

    def _pickle(self, image: Image) -> bytes:
        if id(image) not in self._pickled:
            if len(self._pickled) >= _MOST_PICKLED:
                self._pickled.clear()
            self._pickled[id(image)] = image, pickle.dumps(image)
        return self._pickled[id(image)][1]
