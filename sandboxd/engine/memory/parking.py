"""Parking: an idle sandbox's memory goes to swap. The guest runs on, and reads back what it touches."""

import asyncio
import math
import os
import time
from collections import Counter
from contextlib import suppress
from functools import partial

from sandboxd.backends.base import Site
from sandboxd.background import Background, as_error, to_its_end
from sandboxd.engine.leases.lease import Lease
from sandboxd.engine.memory.idle import Idle, Rest
from sandboxd.errors import SandboxdError
from sandboxd.host import journal
from sandboxd.host.memory import HostMemory
from sandboxd.host.swap import SwapFiles
from sandboxd.model.units import MIB, format_size

# Less is not worth a slower wake.
_LEAST = 16 * MIB
# A call stops the parking between steps.
_STEP = 32 * MIB
_STEPS_WITHOUT_PROGRESS = 3
_BETWEEN_STEPS = 1.0
_AT_ONCE = min(8, 1 + (os.cpu_count() or 1) // 2)
_PAUSE_AFTER_FAILURE = 30.0
_TIDY_EVERY = 5.0


class Parking:
    def __init__(
        self,
        site: Site,
        idle: Idle,
        memory: HostMemory,
        swap: SwapFiles,
        work: Background,
        counters: Counter[str],
    ) -> None:
        self._site, self._idle, self._memory, self._swap = site, idle, memory, swap
        self._work, self._counters = work, counters
        self._under_way: dict[Lease, int] = {}
        self._pressed: set[int] = set()
        self._swapped, self._worked_at = 0, -math.inf
        self._not_before, self._failure = -math.inf, ""

    def inherit(self, lease: Lease) -> None:
        """An earlier daemon may have parked it, or died while it did."""
        if cgroup := lease.clone.slot.cgroup:
            cgroup.forbid_swap()
            lease.parked = self._memory.swapped(cgroup) > 0
            if lease.parked:
                lease.clone.watch.swapped = partial(self._memory.swapped, cgroup)

    def press(self, node: int, on: bool) -> None:
        """While a NUMA node is pressed, its idle sandboxes are parked at once."""
        (self._pressed.add if on else self._pressed.discard)(node)

    def note_progress(self) -> None:
        """Another worker's parking shows as growth of the swap."""
        before, self._swapped = self._swapped, self._memory.swapped()
        if self._under_way or self._swapped > before:
            self._worked_at = time.monotonic()

    @property
    def is_under_way(self) -> bool:
        return time.monotonic() - self._worked_at < _BETWEEN_STEPS

    def start_due(self) -> None:
        after, now = self._site.config.leases.park_after, time.monotonic()
        if after is None or now < self._not_before or len(self._under_way) >= _AT_ONCE:
            return
        due = [
            (rest.since, lease, rest)
            for lease, rest in self._idle.rests.items()
            if rest.since is not None and lease not in self._under_way
            # Losing its pages can itself make a guest look busy, so a parking that stopped is taken up again.
            if max(rest.resident, rest.parking_from) >= _LEAST
            # A guest that reads its memory back by itself waits twice as long each time.
            if now - rest.since >= (1 if lease.info.node in self._pressed else after) * 2**rest.parks
            if self._is_undisturbed(lease, rest)
        ]
        for _, lease, rest in sorted(due, key=lambda it: it[0])[: _AT_ONCE - len(self._under_way)]:
            self._under_way[lease] = rest.resident
            self._work.start(self._try(lease, rest))

    async def tidy(self) -> None:
        while True:
            if not self._under_way:
                with suppress(SandboxdError, OSError):  # the next round tries again
                    # A few pages outlive their sandbox, and would keep a file for ever.
                    await self._swap.remove(all_of_them=self._memory.swapped() < _LEAST // 4)
            await asyncio.sleep(_TIDY_EVERY)

    def _is_undisturbed(self, lease: Lease, rest: Rest) -> bool:
        return self._idle.rest_of(lease) is rest and rest.since is not None and not lease.ballooning.locked()

    async def _try(self, lease: Lease, rest: Rest) -> None:
        try:
            await self._park(lease, rest)
        except (SandboxdError, OSError) as error:
            self._not_before = time.monotonic() + _PAUSE_AFTER_FAILURE
            self._counters["park_failures"] += 1
            if (failure := f"idle sandboxes keep their memory: {as_error(error)}") != self._failure:
                journal.log("warning", "not_parked", failure)
            self._failure = failure
        finally:
            del self._under_way[lease]
        self.start_due()

    async def _park(self, lease: Lease, rest: Rest) -> None:
        self._memory.check_swap()
        await self._swap.require(sum(self._under_way.values()), self._site.config.leases.park_space)
        slot, stalled = lease.clone.slot, 0
        rest.parking_from = max(rest.parking_from, rest.resident)
        while slot.cgroup and stalled < _STEPS_WITHOUT_PROGRESS:
            async with slot.wiring:  # keeps the slot from its next sandbox
                if not self._is_undisturbed(lease, rest):
                    return
                lease.clone.watch.swapped = partial(self._memory.swapped, slot.cgroup)
                freed = await to_its_end(self._memory.push_out, slot.cgroup, _STEP)
            if self._idle.rest_of(lease) is not rest:  # a call has come
                return
            lease.parked = self._memory.swapped(slot.cgroup) > 0
            self._idle.note_size(lease, rest, self._memory.resident(lease.info.pid))
            stalled = stalled + 1 if freed < MIB else 0
        self._finish(lease, rest)

    def _finish(self, lease: Lease, rest: Rest) -> None:
        given = f"gave {format_size(max(0, rest.parking_from - rest.resident))} back"
        rest.parking_from, rest.parks, self._failure = 0, min(rest.parks + 1, 16), ""
        if rest.since is not None:  # else its guest has set to work meanwhile
            rest.since = time.monotonic()
        if rest.resident >= _LEAST:
            self._counters["park_failures"] += 1
            message = f"{given}, but the kernel would not swap out {format_size(rest.resident)}"
            journal.log("warning", "not_parked", message, sandbox_id=lease.id)
        else:
            self._counters["parks"] += 1
            journal.log("info", "parked", given, sandbox_id=lease.id)
