"""The warm pool: ready clones for each template on each NUMA node, refilled behind the requests."""

import asyncio
import copy
import time
from collections import Counter, deque
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field

from sandboxd.backends.base import Image, Site
from sandboxd.background import Background, as_error
from sandboxd.engine.pool.clones import Clone, Clones
from sandboxd.engine.pool.pace import Pace
from sandboxd.errors import SandboxdError
from sandboxd.host import journal

# One lost restore is chance. This many in a row is the template or the host.
_FAILURES_TO_GIVE_UP = 3
_LONGEST_BACK_OFF = 60.0
# A clone that has been silent for longer must answer again before it is handed out. A busy pool turns
# over faster than this, and an idle one is left asleep.
_TRUSTED_FOR = 5.0
_CHECK_SHARE_OF_RESTORE = 0.125
# A refill begins at full priority, so a shelf that is over half full lets the first command go ahead.
_HEAD_START = 0.2


@dataclass(eq=False)
class _Shelf:
    image: Image
    node: int
    target: int = 0
    ready: deque[Clone] = field(default_factory=deque)
    waiters: deque[asyncio.Future[Clone | SandboxdError]] = field(default_factory=deque)
    making: int = 0
    failures: int = 0
    error: SandboxdError | None = None
    resting: bool = False
    served_at: float = 0.0

    @property
    def shortfall(self) -> int:
        wanted = len(self.waiters) + (0 if self.resting else self.target)
        return wanted - len(self.ready) - self.making

    @property
    def has_work(self) -> bool:
        return self.shortfall > 0 or (not self.resting and any(clone.cold for clone in self.ready))


class Pool:
    def __init__(self, site: Site, clones: Clones, counters: Counter[str], cpus: Mapping[int, int]) -> None:
        self._site = site
        self._clones = clones
        self._counters = counters
        self._cpus = cpus
        self._shelves: dict[str, dict[int, _Shelf]] = {}
        self._short: dict[int, set[_Shelf]] = {node: set() for node in cpus}
        self._making: dict[int, set[Pace]] = {node: set() for node in cpus}
        self._work = Background()
        self._closed = False

    def warm(self, template: str) -> dict[int, int]:
        return {node: len(shelf.ready) for node, shelf in self._shelves.get(template, {}).items()}

    def target(self, template: str) -> int:
        return sum(shelf.target for shelf in self._shelves.get(template, {}).values())

    def pooled_on(self, node: int) -> int:
        return sum(len(shelves[node].ready) for shelves in self._shelves.values() if node in shelves)

    def trouble(self, template: str) -> SandboxdError | None:
        return next((s.error for s in self._shelves.get(template, {}).values() if s.error), None)

    def stock(self, image: Image) -> None:
        """Keep clones of this image for its template, in place of any other's."""
        shelves = self._shelves.get(image.template, {})
        if any(shelf.image != image for shelf in shelves.values()):
            self.drop(image.template)
        shelves = self._shelves.setdefault(image.template, {})
        size = self._site.config.pool.size if image.recipe.pool is None else image.recipe.pool
        for node in self._clones.plans:
            shelf = shelves.setdefault(node, _Shelf(image, node))
            shelf.target = min(max(self._cpus[node], 4), 32) if size is None else size
            self._settle(shelf)

    def drop(self, template: str) -> None:
        """Callers who are waiting already still get their clones."""
        for shelf in self._shelves.pop(template, {}).values():
            shelf.target = 0
            self._settle(shelf)

    async def claim(self, image: Image, node: int) -> tuple[Clone, bool]:
        """A clone for one caller alone, and whether it was ready. The caller sets its `on_death`."""
        shelf = self._shelves.get(image.template, {}).get(node)
        if shelf is None or shelf.image != image:
            shelf = _Shelf(image, node)
        hit = True
        while True:
            if shelf.ready:
                clone = shelf.ready.popleft()
                # Even with no delay, the reply goes out first.
                delay = _HEAD_START if 2 * len(shelf.ready) > shelf.target else 0
                asyncio.get_running_loop().call_later(delay, self._settle, shelf)
            else:
                clone, hit = await self._wait(shelf), False
            if await self._is_sound(clone):
                return clone, hit

    async def close(self) -> None:
        self._closed = True
        for template in list(self._shelves):
            self.drop(template)
        await self._work.cancel()

    async def _wait(self, shelf: _Shelf) -> Clone:
        waiter: asyncio.Future[Clone | SandboxdError] = asyncio.get_running_loop().create_future()
        shelf.waiters.append(waiter)
        # Other templates' too, since they hold the places of the restores that this caller needs.
        for pace in self._making[shelf.node]:
            pace.hurry()
        self._settle(shelf)
        try:
            answer = await asyncio.shield(waiter)
        except asyncio.CancelledError:
            if not waiter.done():
                shelf.waiters.remove(waiter)
            elif isinstance(clone := waiter.result(), Clone) and not clone.discarded:
                shelf.ready.append(clone)
                self._settle(shelf)
            raise
        if isinstance(answer, SandboxdError):
            raise copy.copy(answer)
        return answer

    async def _is_sound(self, clone: Clone) -> bool:
        if time.monotonic() - clone.checked_at > _TRUSTED_FOR:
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

    def _settle(self, shelf: _Shelf) -> None:
        """Serve the shelf's waiters, shed its surplus, and start the restores that its node has room for."""
        while shelf.ready and shelf.waiters:
            shelf.waiters.popleft().set_result(shelf.ready.popleft())
        while len(shelf.ready) > shelf.target:
            self._clones.discard(shelf.ready.pop())
        node, short = shelf.node, self._short[shelf.node]
        short.add(shelf)
        least = 2 if self._cpus[node] > 1 or any(other.waiters for other in short) else 1
        limit = self._site.config.pool.refill_concurrency or max(least, self._cpus[node] // 4)
        while len(self._making[node]) < limit and not self._closed:
            short -= {other for other in short if not other.has_work}
            if not short:
                return
            chosen = min(short, key=lambda other: (len(other.waiters) <= other.making, other.served_at))
            chosen.served_at = time.monotonic()
            cold = None if chosen.shortfall > 0 else next(clone for clone in chosen.ready if clone.cold)
            if cold:
                chosen.ready.remove(cold)
            self._making[node].add(pace := Pace(awaited=any(other.waiters for other in short)))
            chosen.making += 1
            self._work.start(self._refill(chosen, pace, cold))

    async def _refill(self, shelf: _Shelf, pace: Pace, cold: Clone | None) -> None:
        try:
            if cold:
                cold.on_death = None
                await self._clones.prefault(clone := cold, pace)
            else:
                clone = await self._clones.make(shelf.image, shelf.node, pace)
                self._counters["restores"] += 1
                # While callers outrun the pool, their own commands fault the same pages in.
                if clone.cold and not pace.awaited:
                    await self._clones.prefault(clone, pace)
        except Exception as error:
            self._fail(shelf, as_error(error))
        else:
            clone.on_death = lambda clone, error: self._lose(shelf, clone, error)
            shelf.ready.append(clone)
            shelf.failures, shelf.error, shelf.resting = 0, None, False
        finally:
            shelf.making -= 1
            self._making[shelf.node].remove(pace)
            self._settle(shelf)

    def _fail(self, shelf: _Shelf, error: SandboxdError) -> None:
        self._counters["restore_failures"] += 1
        template = shelf.image.template
        journal.log(
            "warning", "restore_failed", f"{template}: {error}", template=template, numa_node=shelf.node
        )
        shelf.failures += 1
        if shelf.failures < _FAILURES_TO_GIVE_UP:
            return
        shelf.error = error
        while shelf.waiters:
            shelf.waiters.popleft().set_result(error)
        if not shelf.resting:
            shelf.resting = True
            rest = min(2.0 ** min(shelf.failures - _FAILURES_TO_GIVE_UP, 16), _LONGEST_BACK_OFF)
            asyncio.get_running_loop().call_later(rest, self._wake, shelf)

    def _wake(self, shelf: _Shelf) -> None:
        shelf.resting = False
        self._settle(shelf)

    def _lose(self, shelf: _Shelf, clone: Clone, error: SandboxdError) -> None:
        self._note_broken(clone, error.message)
        with suppress(ValueError):  # it may be on its way to a caller, who will see that it is dead
            shelf.ready.remove(clone)
        self._settle(shelf)

    def _note_broken(self, clone: Clone, cause: str) -> None:
        self._counters["pool_discards"] += 1
        journal.log("warning", "discarded", f"dropped from the pool: {cause}", sandbox_id=clone.id)
