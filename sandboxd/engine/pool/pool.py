"""The warm pool: ready clones of each image that has one, on each NUMA node, refilled behind the requests."""

import asyncio
import copy
import math
import time
from collections import Counter, OrderedDict, deque
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field

from sandboxd.backends.base import Image, Site
from sandboxd.background import Background, Listeners, as_error
from sandboxd.engine.pool.clones import Clone, Clones
from sandboxd.engine.pool.pace import Pace
from sandboxd.errors import SandboxdError, SandboxLost
from sandboxd.host import journal

# One lost restore is chance. This many in a row is the template or the host. Restores that were under way
# together count as one, since a single fault fails them all.
FAILURES_TO_GIVE_UP = 3
_LONGEST_BACK_OFF = 60.0
# A clone that has been silent for longer must answer again before it is handed out. A busy pool turns
# over faster than this, and an idle one is left asleep.
_TRUSTED_FOR = 5.0
_CHECK_SHARE_OF_RESTORE = 0.125
# A refill begins at full priority, so a pool that is over half full lets the first command go ahead.
_HEAD_START = 0.2
# A pool that follows demand keeps this fraction of its full size, for the first of a burst.
_IDLE_FRACTION = 4


@dataclass(eq=False)
class _NodePool:
    """One image's ready clones on one NUMA node."""

    image: Image
    node: int
    target: int = 0
    ready: deque[Clone] = field(default_factory=deque)
    waiters: OrderedDict[asyncio.Future[Clone | SandboxdError], None] = field(default_factory=OrderedDict)
    making: int = 0
    failures: int = 0
    error: SandboxdError | None = None
    resting: bool = False
    #: Goes up with each failure that counts.
    round: int = 0

    def add(self, clone: Clone) -> None:
        """Callers take from the front, so a clone that is warm goes ahead of the cold ones."""
        place = len(self.ready) if clone.cold else sum(not other.cold for other in self.ready)
        self.ready.insert(place, clone)

    @property
    def shortfall(self) -> int:
        wanted = len(self.waiters) + (0 if self.resting else self.target)
        return wanted - len(self.ready) - self.making

    @property
    def has_work(self) -> bool:
        return self.shortfall > 0 or (not self.resting and bool(self.ready) and self.ready[-1].cold)


class _Turns:
    """Which of a NUMA node's pools gets the next restore: first those that callers wait for, each in turn."""

    def __init__(self) -> None:
        #: The pools that have waiters.
        self.awaited: set[_NodePool] = set()
        self._urgent: OrderedDict[_NodePool, None] = OrderedDict()
        self._others: OrderedDict[_NodePool, None] = OrderedDict()

    def update(self, pool: _NodePool) -> None:
        (self.awaited.add if pool.waiters else self.awaited.discard)(pool)
        urgent = len(pool.waiters) > pool.making
        for line, belongs in ((self._urgent, urgent), (self._others, not urgent and pool.has_work)):
            if belongs:
                line.setdefault(pool)
            else:
                line.pop(pool, None)

    def take(self) -> _NodePool | None:
        """`update` puts it back, at the end of its line."""
        while line := self._urgent or self._others:
            if (pool := line.popitem(last=False)[0]).has_work:
                return pool
        return None


@dataclass(frozen=True)
class Stock:
    """What one process has in one pool. `warm` is by NUMA node."""

    warm: dict[int, int]
    target: int
    trouble: SandboxdError | None


class Pool:
    def __init__(self, site: Site, clones: Clones, counters: Counter[str], cpus: Mapping[int, int]) -> None:
        #: Told of each call of `stock`, and of `drop`.
        self.stocked: Listeners[[Image, float | None]] = Listeners()
        self.dropped: Listeners[[str]] = Listeners()
        #: Each worker's `stocks`, which count in the figures of this one.
        self.elsewhere: dict[int, dict[str, Stock]] = {}
        self._site = site
        self._clones = clones
        self._counters = counters
        self._cpus = cpus
        self._pools: dict[str, dict[int, _NodePool]] = {}
        self._turns = {node: _Turns() for node in cpus}
        self._making: dict[int, set[Pace]] = {node: set() for node in cpus}
        self._work = Background()
        self._closed = False

    def warm(self, name: str) -> dict[int, int]:
        """In this process. `name` is an image's `pool`."""
        return {node: len(pool.ready) for node, pool in self._pools.get(name, {}).items()}

    def stocks(self) -> dict[str, Stock]:
        return {name: self._stock_of(name) for name in self._pools}

    def pooled(self, name: str) -> int:
        return sum(sum(it.warm.values()) for it in self._all_stocks(name))

    def target(self, name: str) -> int:
        return sum(it.target for it in self._all_stocks(name))

    def pooled_on(self, node: int) -> int:
        return sum(it.warm.get(node, 0) for name in self._pools for it in self._all_stocks(name))

    def trouble(self, name: str) -> SandboxdError | None:
        return next((it.trouble for it in self._all_stocks(name) if it.trouble), None)

    def stock(self, image: Image, demand: float | None = None) -> None:
        """Keep clones of this image, in place of any other's. A `demand` on the host may call for fewer."""
        pools = self._pools.get(image.pool, {})
        if any(pool.image != image for pool in pools.values()):
            self.drop(image.pool)
        pools = self._pools.setdefault(image.pool, {})
        size = self._site.config.pool.size if image.recipe.pool is None else image.recipe.pool
        for node in self._clones.plans:
            pool = pools.setdefault(node, _NodePool(image, node))
            pool.target = full = min(max(self._cpus[node], 4), 32) if size is None else size
            if demand is not None:
                share = math.ceil(demand / len(self._clones.plans))
                pool.target = min(full, max(share, full // _IDLE_FRACTION, 1))
            pool.target = math.ceil(pool.target / len(self._site.roster.active))
            self._settle(pool)
        self.stocked.notify(image, demand)

    def drop(self, name: str) -> None:
        """Callers who are waiting already still get their clones."""
        for pool in self._pools.pop(name, {}).values():
            pool.target = 0
            self._settle(pool)
        self.dropped.notify(name)

    async def claim(self, image: Image, node: int) -> tuple[Clone, bool]:
        """A clone for one caller alone, and whether it was ready. The caller sets its `on_death`."""
        if image.blank:
            return await self._claim_blank(image, image.blank, node)
        pool, hit = self._pool_of(image, node), True
        while True:
            if pool.ready:
                clone = pool.ready.popleft()
                self._refill_soon(pool)
            else:
                clone, hit = await self._wait(pool), False
            if await self._is_sound(clone):
                return clone, hit

    async def close(self) -> None:
        self._closed = True
        for name in list(self._pools):
            self.drop(name)
        await self._work.cancel()

    def _stock_of(self, name: str) -> Stock:
        pools = self._pools.get(name, {}).values()
        error = next((pool.error for pool in pools if pool.error), None)
        return Stock(self.warm(name), sum(pool.target for pool in pools), error)

    def _all_stocks(self, name: str) -> list[Stock]:
        return [self._stock_of(name), *(own[name] for own in self.elsewhere.values() if name in own)]

    def _pool_of(self, image: Image, node: int) -> _NodePool:
        """An image that has none gets one that ends with its waiters."""
        pool = self._pools.get(image.pool, {}).get(node)
        return pool if pool and pool.image == image else _NodePool(image, node)

    def _refill_soon(self, pool: _NodePool) -> None:
        # Even with no delay, the reply goes out first.
        delay = _HEAD_START if 2 * len(pool.ready) > pool.target else 0
        asyncio.get_running_loop().call_later(delay, self._settle, pool)

    async def _claim_blank(self, image: Image, blank: Image, node: int) -> tuple[Clone, bool]:
        pool, hit, failures = self._pool_of(blank, node), True, 0
        while True:
            hit = hit and bool(pool.ready)
            clone = pool.ready.popleft() if pool.ready else await self._wait(pool)
            try:
                # The mount proves that it answers.
                if await self._is_sound(clone, ask=False):
                    clone.on_death = None
                    await self._clones.mount(clone, image)
                    return clone, hit
            except (SandboxLost, OSError) as error:
                self._note_broken(clone, str(error))
                hit, failures = False, failures + 1
                if failures == FAILURES_TO_GIVE_UP:
                    raise as_error(error) from None
            finally:
                self._refill_soon(pool)

    async def _wait(self, pool: _NodePool) -> Clone:
        waiter: asyncio.Future[Clone | SandboxdError] = asyncio.get_running_loop().create_future()
        pool.waiters[waiter] = None
        # Other templates' too, since they hold the places of the restores that this caller needs.
        for pace in self._making[pool.node]:
            pace.hurry()
        self._settle(pool)
        try:
            answer = await asyncio.shield(waiter)
        except asyncio.CancelledError:
            if not waiter.done():
                del pool.waiters[waiter]
                self._turns[pool.node].update(pool)
            elif isinstance(clone := waiter.result(), Clone) and not clone.discarded:
                pool.add(clone)
                self._settle(pool)
            raise
        if isinstance(answer, SandboxdError):
            raise copy.copy(answer)
        return answer

    async def _is_sound(self, clone: Clone, *, ask: bool = True) -> bool:
        if self._clones.saw_full_disk(clone) and not clone.discarded:
            self._note_broken(clone, "the store's disk was full under it")
            self._clones.discard(clone)
        elif ask and time.monotonic() - clone.checked_at > _TRUSTED_FOR:
            try:
                async with asyncio.timeout(self._site.config.timeouts.restore * _CHECK_SHARE_OF_RESTORE):
                    await self._clones.refresh(clone)
            except (SandboxdError, TimeoutError) as error:
                if not clone.discarded:
                    self._note_broken(clone, str(error) or "it does not answer")
                self._clones.discard(clone)
            except asyncio.CancelledError:
                self._clones.discard(clone)
                raise
        return not (clone.discarded or clone.machine.process.ended.done())

    def _settle(self, pool: _NodePool) -> None:
        """Serve the pool's waiters, shed its surplus, and start the restores that its node has room for."""
        while pool.ready and pool.waiters:
            pool.waiters.popitem(last=False)[0].set_result(pool.ready.popleft())
        while len(pool.ready) > pool.target:
            self._clones.discard(pool.ready.pop())
        node, turns = pool.node, self._turns[pool.node]
        turns.update(pool)
        least = 2 if self._cpus[node] > 1 or turns.awaited else 1
        limit = self._site.config.pool.refill_concurrency or max(least, self._cpus[node] // 4)
        if not turns.awaited:  # one group may want the whole NUMA node's restores from this process
            limit = math.ceil(limit / len(self._site.roster.active))
        while len(self._making[node]) < limit and not self._closed and (chosen := turns.take()):
            cold = None if chosen.shortfall > 0 else next(clone for clone in chosen.ready if clone.cold)
            if cold:
                chosen.ready.remove(cold)
            self._making[node].add(pace := Pace(awaited=bool(turns.awaited)))
            chosen.making += 1
            turns.update(chosen)
            self._work.start(self._refill(chosen, pace, cold))

    async def _refill(self, pool: _NodePool, pace: Pace, cold: Clone | None) -> None:
        began_in = pool.round
        try:
            # A restore always comes before a `prefault`, since a caller's command faults the same pages in.
            if clone := cold:
                clone.on_death = None
                await self._clones.prefault(clone, pace)
            else:
                clone = await self._clones.make(pool.image, pool.node, pace)
                self._counters["restores"] += 1
        except Exception as error:
            self._fail(pool, as_error(error), began_in)
        else:
            if clone.discarded:
                self._note_broken(clone, "it died just after its last answer")
                return
            clone.on_death = lambda clone, error: self._lose(pool, clone, error)
            pool.add(clone)
            if pace.awaited or not clone.cold:  # else a `prefault` that always fails would never back off
                pool.failures, pool.error, pool.resting = 0, None, False
        finally:
            pool.making -= 1
            self._making[pool.node].remove(pace)
            self._settle(pool)

    def _fail(self, pool: _NodePool, error: SandboxdError, began_in: int) -> None:
        self._counters["restore_failures"] += 1
        template = pool.image.template
        journal.log(
            "warning", "restore_failed", f"{template}: {error}", template=template, numa_node=pool.node
        )
        if began_in != pool.round:
            return
        pool.round += 1
        pool.failures += 1
        if pool.failures < FAILURES_TO_GIVE_UP:
            return
        pool.error = error
        while pool.waiters:
            pool.waiters.popitem(last=False)[0].set_result(error)
        if not pool.resting:
            pool.resting = True
            rest = min(2.0 ** min(pool.failures - FAILURES_TO_GIVE_UP, 16), _LONGEST_BACK_OFF)
            asyncio.get_running_loop().call_later(rest, self._wake, pool)

    def _wake(self, pool: _NodePool) -> None:
        pool.resting = False
        self._settle(pool)

    def _lose(self, pool: _NodePool, clone: Clone, error: SandboxdError) -> None:
        self._note_broken(clone, error.message)
        with suppress(ValueError):  # it may be on its way to a caller, who will see that it is dead
            pool.ready.remove(clone)
        self._settle(pool)

    def _note_broken(self, clone: Clone, cause: str) -> None:
        self._counters["pool_discards"] += 1
        journal.log("warning", "discarded", f"dropped from the pool: {cause}", sandbox_id=clone.id)
