"""All workers, as the main process sees them. They follow its config, pools, cache and probes."""

import asyncio
import socket
from collections.abc import AsyncIterator, Collection, Mapping
from contextlib import asynccontextmanager
from typing import Any

from sandboxd.backends.base import Image
from sandboxd.engine.engine import Engine
from sandboxd.engine.others import Figures, Others
from sandboxd.model.diagnosis import SandboxActivity
from sandboxd.model.roster import MAIN
from sandboxd.workers.account import Account, Keys
from sandboxd.workers.handover import PROBES
from sandboxd.workers.messages import Report
from sandboxd.workers.process import WorkerProcess

# A worker that takes longer counts with its last report.
_PATIENCE = 5.0


class Crew(Others):
    def __init__(self) -> None:
        self.workers: dict[int, WorkerProcess] = {}
        self.keys = Keys()
        #: What the main process's fronts call, once they serve.
        self.sandboxes: object = None
        self._renewable = False
        self._stocked: dict[str, tuple[Image, float | None]] = {}

    @asynccontextmanager
    async def running(
        self, engine: Engine, listeners: Mapping[int, Mapping[str, socket.socket]]
    ) -> AsyncIterator[None]:
        """Entered once every worker's leases are counted. `listeners` are each worker's own."""
        self._parts = parts = engine.machinery
        engine.host.reconfigured.add(lambda: self.tell_all("reconfigure", parts.site.config))
        engine.catalog.gone.add(lambda key: self.tell_all("forget_image", key))
        parts.watch.damaged.add(lambda *damage: self.tell_all("lose_image", *damage))
        parts.pool.stocked.add(self._stock)
        parts.pool.dropped.add(self._drop)
        parts.observer.probes_changed.add(lambda: list(map(self._lend_probes, self.workers.values())))
        if parts.site.launcher.cgroup:
            parts.observer.probes.set_slots(parts.site.launcher.cgroup)
        try:
            for number in parts.site.roster.workers:
                account = Account(number, engine, self.keys, lambda: self.sandboxes)
                self.workers[number] = WorkerProcess(number, engine, account, listeners[number], self._brief)
            await asyncio.gather(*(worker.first_start for worker in self.workers.values()))
            yield
        finally:
            await self.stop()

    def open_for_renewal(self) -> None:
        """Until the API listens, no worker's leases expire."""
        self._renewable = True
        self.tell_all("open_for_renewal")

    async def stop(self) -> None:
        await asyncio.gather(*(worker.stop() for worker in self.workers.values()))

    async def call_all(self, name: str, *arguments: object) -> list[Any]:
        """The workers' lists, joined."""
        answers = await asyncio.gather(*(it.call(name, *arguments) for it in self.workers.values()))
        return [item for answer in answers for item in answer]

    def reports(self) -> list[Report]:
        return [report for worker in self.workers.values() if (report := worker.account.report)]

    def figures(self) -> Collection[Figures]:
        return [report.figures for report in self.reports()]

    async def catch_up(self) -> None:
        await asyncio.wait([worker.ask_for_report() for worker in self.workers.values()], timeout=_PATIENCE)

    async def activity(self, seconds: float) -> list[SandboxActivity]:
        return await self.call_all("activity", seconds)

    def _brief(self, worker: WorkerProcess) -> None:
        worker.tell("reconfigure", self._parts.site.config)
        inherited = self._parts.site.roster.inherited
        worker.tell("leave_to_main", [it for it, number in inherited.items() if number == MAIN])
        for stock in self._stocked.values():
            worker.tell("stock", *stock)
        self._lend_probes(worker)
        if self._renewable:
            worker.tell("open_for_renewal")

    def tell_all(self, name: str, *arguments: object) -> None:
        for worker in self.workers.values():
            worker.tell(name, *arguments)

    def _stock(self, image: Image, demand: float | None) -> None:
        self._stocked[image.pool] = image, demand
        self.tell_all("stock", image, demand)

    def _drop(self, name: str) -> None:
        if self._stocked.pop(name, None):
            self.tell_all("drop", name)

    def _lend_probes(self, worker: WorkerProcess) -> None:
        worker.handover.send(PROBES, self._parts.observer.probes.descriptors())
