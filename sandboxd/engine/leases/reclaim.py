"""Take back the memory that idle guests have freed, by inflating their balloons for a moment."""

import asyncio
import os
import re
import time
from contextlib import aclosing, suppress
from weakref import WeakKeyDictionary

from sandboxd.backends.base import Backend, Site
from sandboxd.background import Background
from sandboxd.engine.leases.lease import Lease
from sandboxd.engine.leases.table import Leases
from sandboxd.engine.records import Held
from sandboxd.errors import SandboxdError
from sandboxd.host import journal
from sandboxd.host.threads import private_memory
from sandboxd.model.units import KIB, MIB, format_size

# Less is not worth waking a guest for. It also stays free, so that the guest never has to reclaim.
_MARGIN = 32 * MIB
_STEP = 0.25
_CPUS_PER_SQUEEZE = 8
_LONGEST_SQUEEZE = 60.0
_STEPS_WITHOUT_PROGRESS = 8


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
            self._turns.release()

    def _undisturbed(self, lease: Lease) -> bool:
        return not (lease.exit_reason or lease.is_frozen or lease.commands.timed())

    async def _squeeze(self, lease: Lease) -> None:
        before = private_memory(lease.info.pid)
        if before < 2 * _MARGIN:
            return
        free = await _free_memory(lease)
        if before - (lease.info.memory - free) < _MARGIN or not self._undisturbed(lease):
            return
        quiet_since, process = lease.commands.quiet_since, lease.clone.machine.process
        async with lease.ballooning:
            lease.note(Held(True))
            try:
                await self._backend.balloon(process, free - _MARGIN // 2)
                stalled, deadline = 0, time.monotonic() + _LONGEST_SQUEEZE
                while free > _MARGIN and stalled < _STEPS_WITHOUT_PROGRESS and time.monotonic() < deadline:
                    await asyncio.sleep(_STEP)
                    if lease.commands.quiet_since != quiet_since or not self._undisturbed(lease):
                        break
                    free, earlier = await _free_memory(lease), free
                    stalled = stalled + 1 if free >= earlier else 0
            finally:
                await self._backend.balloon(process, 0)
                lease.note(Held(False))
        given = format_size(max(0, before - private_memory(lease.info.pid)))
        journal.log("info", "reclaimed", f"gave {given} back to the host", sandbox_id=lease.id)


async def _free_memory(lease: Lease) -> int:
    """The guest's word, which can only cost itself memory."""
    async with (
        asyncio.timeout(_STEP * _STEPS_WITHOUT_PROGRESS),
        aclosing(lease.read_file("/proc/meminfo")) as text,
    ):
        match = re.search(rb"MemFree: +(\d{1,12})", await anext(text, b""))
    return min(int(match[1]) * KIB, lease.info.memory) if match else 0
