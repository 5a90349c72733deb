"""Take back the memory that idle guests have freed, by inflating their balloons for a moment."""

import asyncio
import mmap
import os
import re
import time
from contextlib import aclosing, suppress
from weakref import WeakKeyDictionary

from sandboxd.backends.base import Backend, Site
from sandboxd.background import Background, as_error
from sandboxd.engine.leases.lease import Lease
from sandboxd.engine.leases.table import Leases
from sandboxd.engine.records import Held
from sandboxd.errors import SandboxdError, SandboxLost
from sandboxd.host import journal
from sandboxd.host.threads import private_memory, spare_mappings
from sandboxd.model.units import KIB, MIB, format_size

# Less is not worth waking a guest for. It also stays free, so that the guest never has to reclaim.
_MARGIN = 32 * MIB
_STEP = 0.25
_CPUS_PER_SQUEEZE = 8
_LONGEST_SQUEEZE = 60.0
_STEPS_WITHOUT_PROGRESS = 8
_DEFLATE_TRIES = 3
# While a command waits for the guest to have its memory again.
_SHORT_STEP = 0.01
_SHORT_STEPS_WITHOUT_PROGRESS = 50


class Reclaim:
    def __init__(self, site: Site, leases: Leases, backend: Backend, work: Background) -> None:
        self._site = site
        self._work = work
        self._leases = leases
        self._backend = backend
        self._turns = asyncio.Semaphore(max(1, (os.cpu_count() or 1) // _CPUS_PER_SQUEEZE))
        self._looked_at: WeakKeyDictionary[Lease, float] = WeakKeyDictionary()

    async def run(self) -> None:
        while self._backend.capabilities.snapshots:
            await asyncio.sleep(min(self._site.config.leases.reclaim_after / 2, 5))
            for lease in list(self._leases.live.values()):
                quiet_since = lease.commands.quiet_since
                rested = time.monotonic() - quiet_since > self._site.config.leases.reclaim_after
                if rested and self._looked_at.get(lease) != quiet_since and self._undisturbed(lease):
                    self._looked_at[lease] = quiet_since
                    await self._turns.acquire()
                    self._work.start(self._try(lease))

    async def _try(self, lease: Lease) -> None:
        try:
            with suppress(SandboxdError, OSError, TimeoutError):
                await self._squeeze(lease)
        finally:
            lease.stirred_at = time.monotonic()
            self._turns.release()

    def _undisturbed(self, lease: Lease) -> bool:
        return not (lease.exit_reason or lease.is_frozen or lease.commands.running or lease.streams.count)

    async def _squeeze(self, lease: Lease) -> None:
        before = private_memory(lease.info.pid)
        if before < 2 * _MARGIN:
            return
        free = await _free_memory(lease)
        if before - (lease.info.memory - free) < _MARGIN or not self._undisturbed(lease):
            return
        async with lease.ballooning, lease.commands.held_back() as wanted:
            if not self._undisturbed(lease):
                return
            lease.note(Held(True))
            try:
                await self._inflate(lease, free, wanted)
            finally:
                await self._deflate(lease)
            await _await_free(lease, free - _MARGIN // 2)
        given = format_size(max(0, before - private_memory(lease.info.pid)))
        journal.log("info", "reclaimed", f"gave {given} back to the host", sandbox_id=lease.id)

    async def _inflate(self, lease: Lease, free: int, wanted: asyncio.Event) -> None:
        process, at_first = lease.clone.machine.process, free
        asked, stalled, deadline = 0, 0, time.monotonic() + _LONGEST_SQUEEZE
        with suppress(TimeoutError):  # a guest that is slow to answer must still get its memory back
            while free > _MARGIN and stalled < _STEPS_WITHOUT_PROGRESS and time.monotonic() < deadline:
                # Firecracker maps over each page that it takes, which can split a mapping in three.
                room = await asyncio.to_thread(spare_mappings, process.pid) // 2 * mmap.PAGESIZE
                taken = min(asked, at_first - free)
                size = min(taken + room, at_first - _MARGIN // 2)
                if size >= asked + MIB:
                    await self._backend.balloon(process, asked := size)
                with suppress(TimeoutError):
                    await asyncio.wait_for(wanted.wait(), _STEP)
                if wanted.is_set() or not self._undisturbed(lease):
                    return
                free, earlier = await _free_memory(lease), free
                stalled = stalled + 1 if free >= earlier else 0

    async def _deflate(self, lease: Lease) -> None:
        """A sandbox that is left without its memory would fail right programs, so it is lost instead."""
        for tries_left in reversed(range(_DEFLATE_TRIES)):
            if lease.exit_reason:
                return
            try:
                await self._backend.balloon(lease.clone.machine.process, 0)
            except (SandboxdError, OSError) as error:
                if not tries_left:
                    message = f"the sandbox could not be given its memory back: {as_error(error).message}"
                    lease.end(SandboxLost(message, "run the rollout again in a new one"))
                await asyncio.sleep(_STEP)
            else:
                lease.note(Held(False))
                return


async def _await_free(lease: Lease, size: int) -> None:
    """A guest empties its balloon in its own time. Its processes may have taken some of that meanwhile."""
    most, stalled, deadline = 0, 0, time.monotonic() + _LONGEST_SQUEEZE
    while most < size and stalled < _SHORT_STEPS_WITHOUT_PROGRESS and time.monotonic() < deadline:
        with suppress(TimeoutError):
            free = await _free_memory(lease)
            most, stalled = (free, 0) if free > most else (most, stalled + 1)
        await asyncio.sleep(_SHORT_STEP)


async def _free_memory(lease: Lease) -> int:
    """The guest's word, which can only cost itself memory."""
    async with (
        asyncio.timeout(_STEP * _STEPS_WITHOUT_PROGRESS),
        aclosing(lease.read_file("/proc/meminfo")) as text,
    ):
        match = re.search(rb"MemFree: +(\d{1,12})", await anext(text, b""))
    return min(int(match[1]) * KIB, lease.info.memory) if match else 0
