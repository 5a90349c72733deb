"""A worker's `Supply`. The other end is `account.Account`, in the main process."""

import functools
import pickle
import time
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager

from sandboxd.backends.base import Image
from sandboxd.config.languages import Language
from sandboxd.engine.admission.ledger import Grant, Need
from sandboxd.engine.leasing import Machinery
from sandboxd.engine.programs.choice import memory_of
from sandboxd.engine.supply import Elsewhere, Room, Wanted
from sandboxd.model.program import Source
from sandboxd.model.sandbox import Size
from sandboxd.model.template import Recipe
from sandboxd.trace.stopwatch import Stopwatch
from sandboxd.workers.link import Link

_LANGUAGE_TRUSTED_FOR = 1.0
_MOST_POOL_NAMES = 4096
# Most creates get the image that the last one got.
_unpickle = functools.lru_cache(256)(pickle.loads)


class RemoteSupply:
    def __init__(self, parts: Machinery, main: Link) -> None:
        self._site, self._pool, self._main = parts.site, parts.pool, main
        #: Those of the leases that it takes over, until it tells the main process of them.
        self._inherited: Counter[Grant] | None = Counter()
        #: As of the last create that went there.
        self._leased: dict[int, int] = {}
        #: The pool that each template's last create took from.
        self._pools: dict[str, str] = {}
        self._languages: dict[str, tuple[float, Language, int]] = {}

    def hand_in_inherited(self) -> Counter[Grant]:
        inherited, self._inherited = self._inherited, None
        return +(inherited or Counter())

    @asynccontextmanager
    async def room(self, wanted: Wanted, waits: Stopwatch) -> AsyncIterator[Room]:
        warm = self._pool.warm(self._pools.get(wanted.template, wanted.template))
        async with self._main.hold("room", tuple(wanted), warm, soon=False) as answer:
            if isinstance(answer, int):
                raise Elsewhere(answer)
            pickled, grants, spent, leased = answer
            waits.take_in(spent, "admission")
            self._leased |= leased
            if len(self._pools) > _MOST_POOL_NAMES:
                self._pools.clear()
            self._pools[wanted.template] = (image := _unpickle(pickled)).pool
            yield image, grants

    async def admit(self, need: Need, count: int, timeout: float) -> list[Grant]:
        async with self._main.hold("admit", need, count, timeout) as grants:
            return list(grants)

    def enter(self, grant: Grant) -> None:
        assert self._inherited is not None
        self._inherited[grant] += 1

    def release(self, grant: Grant) -> None:
        if self._inherited is None:
            self._main.tell("release", grant)
        else:
            self._inherited[grant] -= 1

    def discount(self, node: int, unused: int) -> None:
        self._main.tell("discount", node, unused)

    def set_short(self, nodes: frozenset[int]) -> None:
        """The main process watches the same memory."""

    def leased_on(self, node: int) -> int:
        return self._leased.get(node, 0)

    async def image(self, template: str, size: Size, waits: Stopwatch) -> Image:
        pickled, spent = await self._main.call("image", template, size)
        waits.take_in(spent, "backlog")
        image: Image = _unpickle(pickled)
        return image

    def blank(self, sized: Recipe) -> AbstractAsyncContextManager[Image]:
        return self._main.hold("blank", sized)

    async def look_up(self, name: str) -> Language:
        """Before `choose` is asked about a source in that language."""
        known = self._languages.get(name)
        if known is None or time.monotonic() - known[0] > _LANGUAGE_TRUSTED_FOR:
            language, usual = await self._main.call("language", name)
            known = self._languages[name] = time.monotonic(), language, usual
        return known[1]

    def choose(self, source: Source) -> tuple[Language, int | None]:
        _, language, usual = self._languages[source.language]
        return language, memory_of(self._site.config.run_code, source, usual)

    def turn(self, key: str, arrived: float, timeout: float) -> AbstractAsyncContextManager[None]:
        return self._main.hold("turn", key, arrived, timeout)
