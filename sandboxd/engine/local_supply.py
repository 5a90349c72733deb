"""`Supply` in the main process, which has the catalog and the queue for room."""

import dataclasses
import time
from collections import Counter
from collections.abc import AsyncIterator, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass

from msgspec.structs import replace

from sandboxd.backends.base import Image, Site
from sandboxd.config.languages import Language
from sandboxd.engine.admission.ledger import Grant, Need
from sandboxd.engine.admission.queue import Admission
from sandboxd.engine.catalog.catalog import Catalog
from sandboxd.engine.pool.clones import Clones
from sandboxd.engine.programs.choice import language_of, memory_of
from sandboxd.engine.programs.turns import Turns
from sandboxd.engine.supply import Room, Wanted
from sandboxd.host import journal
from sandboxd.model.program import Source
from sandboxd.model.roster import MAIN
from sandboxd.model.sandbox import Size
from sandboxd.model.template import Recipe
from sandboxd.trace.stopwatch import Stopwatch

_RUNS_PER_CPU = 2


@dataclass(eq=False)
class LocalSupply:
    _site: Site
    _catalog: Catalog
    _admission: Admission
    _clones: Clones
    _cpus: int

    def __post_init__(self) -> None:
        self._unused: Counter[tuple[int, int]] = Counter()
        self._turns = Turns(lambda: self._site.config.run_code.concurrency or _RUNS_PER_CPU * self._cpus)

    @asynccontextmanager
    async def room(
        self, wanted: Wanted, waits: Stopwatch, warm: Mapping[int, int] | None = None, task: object = None
    ) -> AsyncIterator[Room]:
        """`warm` and `task` are as for `Admission.admit`."""
        name, size, count, left, _ = wanted
        deadline, catalog, admission = time.monotonic() + left, self._catalog, self._admission
        with catalog.holding(name):
            if size:  # refused before a guest of that size is booted
                sized = replace(catalog.find(name).recipe, **size)
                if error := admission.impossible(Need.of(name, sized), count):
                    raise error
                catalog.check_fits(name, sized)
            while True:
                image = await catalog.image(name, left, waits, size, count)
                waits.switch("admission")
                losses, need = self._clones.losses(image), Need.of(image.template, image.recipe, image.pool)
                if admission.ledger.short and admission.ledger.room(need) == (0, "memory"):
                    waits.switch("memory_pressure/create")
                left = max(0.0, deadline - time.monotonic())
                grants = await admission.admit(need, count, left, self._site.config.limits.queue, warm, task)
                newest = self._newest(image, need)
                if newest is not image or self._clones.losses(image) == losses:
                    break
                for grant in grants:  # the image was damaged meanwhile, and is built again
                    admission.release(grant)
                left = max(0.0, deadline - time.monotonic())
                waits.switch("template")
            yield newest, grants

    async def admit(self, need: Need, count: int, timeout: float) -> list[Grant]:
        return await self._admission.admit(need, count, timeout, self._site.config.limits.queue)

    def enter(self, grant: Grant) -> None:
        self._admission.ledger.enter(grant)

    def release(self, grant: Grant) -> None:
        self._admission.release(grant)

    def discount(self, node: int, unused: int, process: int = MAIN) -> None:
        before, self._unused[process, node] = self._unused[process, node], unused
        self._admission.discount(node, unused - before)

    def set_short(self, nodes: frozenset[int]) -> None:
        for node in nodes - self._admission.ledger.short:
            message = f"NUMA node {node} is short of memory, so creates and commands wait"
            journal.log("warning", "memory_short", message, numa_node=node)
        self._admission.set_short(nodes)

    def leased_on(self, node: int) -> int:
        return self._admission.ledger.leased(node=node)

    async def image(self, template: str, size: Size, waits: Stopwatch) -> Image:
        return await self._catalog.image(template, self._site.config.timeouts.create, waits, size)

    @asynccontextmanager
    async def blank(self, sized: Recipe) -> AsyncIterator[Image]:
        blank = await self._catalog.blank(sized)
        with self._catalog.cache.holding(blank.key):
            yield blank

    def choose(self, source: Source) -> tuple[Language, int | None]:
        language, usual = language_of(self._catalog, self._site.config.run_code, source.language)
        return language, memory_of(self._site.config.run_code, source, usual)

    def turn(self, key: str, arrived: float, timeout: float) -> AbstractAsyncContextManager[None]:
        return self._turns.take(key, arrived, timeout)

    def _newest(self, image: Image, need: Need) -> Image:
        """The template may have been rebuilt while the caller stood in line."""
        template = self._catalog.templates.get(image.template)
        newest = template.image if template else None
        if not newest or newest is image or Need.of(newest.template, newest.recipe) != need:
            return image
        if newest.needs_blank:
            return dataclasses.replace(newest, blank=image.blank) if image.blank else image
        return newest
