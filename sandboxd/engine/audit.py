"""While the daemon runs: clear away what belongs to no sandbox or build, and mend what leases have."""

import asyncio
from collections import Counter
from collections.abc import Awaitable
from dataclasses import dataclass

from sandboxd.background import as_error
from sandboxd.engine.leases.table import Leases
from sandboxd.engine.pool.reaper import Reaper
from sandboxd.host import journal, pit_threads
from sandboxd.host.files import names_in, remove_tree
from sandboxd.templates.work import WorkFolder

_EVERY = 10.0


@dataclass(eq=False)
class Audit:
    _reaper: Reaper
    _leases: Leases
    _work: WorkFolder
    _counters: Counter[str]

    def __post_init__(self) -> None:
        #: What could not be cleared is tried each time, and logged once.
        self._stubborn: set[str] = set()

    async def run(self) -> None:
        while True:
            for step in (self._sandboxes, self._records, self._work_folders, self._timer_threads):
                try:
                    await step()
                except Exception as error:
                    journal.log("error", "audit_failed", str(as_error(error)))
            await asyncio.sleep(_EVERY)

    async def _sandboxes(self) -> None:
        for sandbox_id in await self._reaper.leftovers():
            await self._clear(f"the remains of {sandbox_id}", self._reaper.clear(sandbox_id))

    async def _records(self) -> None:
        leases = self._leases
        for name in await asyncio.to_thread(names_in, leases.folder):
            # A record is written and its lease added in one step, and so are they removed.
            if not name.startswith(".") and name not in leases.live and (leases.folder / name).exists():
                await self._clear(f"the record {name}", self._remove_record(name))
        for lease in list(leases.live.values()):
            lease.mend_record()
            await asyncio.sleep(0)

    async def _remove_record(self, name: str) -> None:
        remove_tree(self._leases.folder / name)  # not on a thread, which could race a resume under that id

    async def _work_folders(self) -> None:
        for folder in await self._work.leftovers():
            await self._clear(str(folder), self._work.delete(folder))

    async def _timer_threads(self) -> None:
        clones = (lease.clone for lease in self._leases.live.values())
        cgroups = {it.machine.process.pid: it.slot.cgroup.path for it in clones if it.slot.cgroup}
        if cgroups:
            await asyncio.to_thread(pit_threads.confine_busy, cgroups)

    async def _clear(self, what: str, clearing: Awaitable[None]) -> None:
        try:
            await clearing
        except Exception as error:
            if what not in self._stubborn:
                self._stubborn.add(what)
                journal.log("error", "leftover_stays", f"cannot clear {what}: {as_error(error)}")
        else:
            self._stubborn.discard(what)
            self._counters["leftovers_cleared"] += 1
            journal.log("warning", "leftover_cleared", f"cleared {what}")
