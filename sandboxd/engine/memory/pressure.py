"""What happens as a NUMA node's memory runs out, so that the kernel's OOM killer never has to pick."""

import asyncio
import time
from collections.abc import Mapping
from contextlib import suppress

from sandboxd.background import as_error
from sandboxd.engine.leases.lease import Lease
from sandboxd.engine.leasing import Leasing
from sandboxd.engine.memory.idle import Idle
from sandboxd.engine.memory.parking import Parking
from sandboxd.engine.supply import Supply
from sandboxd.errors import SandboxLost
from sandboxd.host import journal
from sandboxd.host.files import own_folder
from sandboxd.host.locks import exclusive
from sandboxd.host.memory import HostMemory, Room
from sandboxd.model.roster import MAIN
from sandboxd.model.units import MIB, format_size

# The share of the memory that is still free when idle sandboxes are parked at once; when creates and commands
# wait; when the largest sandbox is ended unless parking helps; and when it is anyway, and all are slowed.
_TIGHT, _SHORT, _OUT, _FLOOR = 0.25, 0.12, 0.06, 0.03
_LOOK, _LOOK_WHEN_TIGHT, _PAUSE_AFTER_FAILURE = 0.5, 0.1, 10.0
# To end a smaller sandbox would help nothing.
_WORTH_ENDING = 32 * MIB
_LONGEST_EXIT = 10.0


class Pressure:
    def __init__(
        self, leasing: Leasing, supply: Supply, idle: Idle, parking: Parking, memory: HostMemory
    ) -> None:
        self._leases, self._parts, self._supply = leasing.leases, leasing.machinery, supply
        self._idle, self._parking, self._memory = idle, parking, memory
        self._stalls: dict[Lease, float] = {}
        self._short: frozenset[int] = frozenset()
        self._looked_at = 0.0
        self._braking: asyncio.Task[None] | None = None
        self._ending: asyncio.Task[None] | None = None

    async def run(self) -> None:
        while True:
            try:
                rooms = await asyncio.to_thread(self._rooms)
                self._act(rooms)
                pause = _LOOK_WHEN_TIGHT if _below(_TIGHT, rooms) else _LOOK
            except Exception as error:
                journal.log("error", "memory_unwatched", str(as_error(error)))
                pause = _PAUSE_AFTER_FAILURE
            await asyncio.sleep(pause)

    def _rooms(self) -> dict[int, Room]:
        return self._memory.rooms({node: plan.mems for node, plan in self._parts.clones.plans.items()})

    def _act(self, rooms: Mapping[int, Room]) -> None:
        if self._parts.site.roster.me == MAIN and (self._braking is None or self._braking.done()):
            self._braking = self._parts.work.start(asyncio.to_thread(self._brake, rooms))
        turns = self._leases.turns
        for node, room in rooms.items():
            turns.set_spare(node, room.above(_SHORT) * self._parts.site.roster.share)
            self._parking.press(node, room.above(_TIGHT) < 0 or turns.has_waiters(node))
        if (short := frozenset(_below(_SHORT, rooms))) != self._short:
            self._short = short
            self._supply.set_short(short)
        if time.monotonic() - self._looked_at >= _LOOK - _LOOK_WHEN_TIGHT:
            self._looked_at = time.monotonic()
            self._idle.look()
            self._parking.start_due()
        self._excuse_stalls()
        self._parking.note_progress()
        level = _FLOOR if self._parking.is_under_way else _OUT
        if _below(level, rooms) and (self._ending is None or self._ending.done()):
            self._ending = self._parts.work.start(self._end_in_turn(level))

    def _brake(self, rooms: Mapping[int, Room]) -> None:
        """Blocks while the kernel drops page cache."""
        with suppress(OSError):  # `run` reads the same files, and reports it
            for node, room in rooms.items():
                self._memory.brake(node, room.above(_FLOOR))

    def _excuse_stalls(self) -> None:
        """On other nodes a stall comes from a sandbox's own limit, which its code can reach at will."""
        stalls = {}
        for lease in self._leases.live.values() if self._short else ():
            if lease.info.node in self._short and lease.commands.running and lease.clone.slot.cgroup:
                stalls[lease] = total = self._memory.stalled(lease.clone.slot.cgroup)
                lease.clone.watch.shortage += total - self._stalls.get(lease, total)
        self._stalls = stalls

    async def _end_in_turn(self, level: float) -> None:
        """One at a time on the whole host, each by a reading from after the last one's memory was freed."""
        async with exclusive(own_folder(self._parts.site.config.runtime_dir / "ending")):
            await self._end_largest(level)

    async def _end_largest(self, level: float) -> None:
        rooms = await asyncio.to_thread(self._rooms)
        nodes = _below(level, rooms)
        everyones = await asyncio.to_thread(self._memory.slot_sizes, nodes)
        leases = (lease for lease in self._leases.live.values() if lease.info.node in nodes)
        sizes = {lease: self._memory.resident(lease.info.pid) for lease in leases}
        # Where the host's other programs have taken the memory, ending every sandbox would not be enough.
        if not sizes or sum(everyones) < -sum(rooms[node].above(level) for node in nodes):
            return
        largest = max(sizes, key=sizes.__getitem__)
        # A far larger one is another worker's to end, or is a build's and soon over.
        least = _WORTH_ENDING if _below(_FLOOR / 2, rooms) else max(_WORTH_ENDING, max(everyones) // 2)
        if sizes[largest] >= least:
            self._parts.counters["lost_for_memory"] += 1
            cause = f"the host ran out of memory, and this sandbox held {format_size(sizes[largest])} of it"
            largest.end(SandboxLost(cause, "run it again; if this recurs, lower host.memory_overcommit"))
            await asyncio.wait([largest.clone.machine.process.ended], timeout=_LONGEST_EXIT)


def _below(level: float, rooms: Mapping[int, Room]) -> set[int]:
    return {node for node, room in rooms.items() if room.above(level) < 0}
