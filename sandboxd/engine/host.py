"""The daemon as its operator sees it: status, settings and diagnosis."""

import asyncio
import shutil
import time
from dataclasses import replace
from pathlib import Path

from sandboxd.background import Listeners
from sandboxd.config import Config
from sandboxd.config.overrides import current_settings
from sandboxd.engine.admission.ledger import Capacity, host_capacity
from sandboxd.engine.admission.queue import Admission
from sandboxd.engine.catalog.catalog import Catalog
from sandboxd.engine.density.governor import Governor
from sandboxd.engine.leasing import Leasing
from sandboxd.engine.metrics import exposition, host_metrics
from sandboxd.engine.others import Figures, Others
from sandboxd.engine.records import drain_mark
from sandboxd.engine.settings import Settings
from sandboxd.engine.templates import LocalTemplates
from sandboxd.host import journal
from sandboxd.host.facts import host_info
from sandboxd.host.halt_polling import set_halt_polling
from sandboxd.model.diagnosis import Activity, Diagnosis, Operations, Selection
from sandboxd.model.status import NodeStatus, Status
from sandboxd.model.topology import Topology
from sandboxd.model.units import format_cpu_list, format_duration
from sandboxd.version import __version__


def capacity_of(config: Config, topology: Topology) -> Capacity:
    return host_capacity(config, topology, shutil.disk_usage(config.store).total)


class LocalHost:
    def __init__(
        self,
        path: Path,
        leasing: Leasing,
        catalog: Catalog,
        templates: LocalTemplates,
        admission: Admission,
        governor: Governor,
        others: Others,
    ) -> None:
        parts = leasing.machinery
        site, backend, observer = parts.site, parts.backend, parts.observer
        self.topology = parts.topology
        self.can_snapshot, self.has_network = backend.capabilities.snapshots, backend.capabilities.taps
        self.holder_gone = site.launcher.listening
        self.settings = Settings(path, site.config, self._reconfigure, self._leased)
        #: Told of a new config, before any pool follows it.
        self.reconfigured: Listeners[[]] = Listeners()
        self.override, self.clear_overrides = self.settings.override, self.settings.clear
        self.record, self.stop_recording = parts.recorder.collect, parts.recorder.stop
        self.latencies, self.catch_up = observer.latencies, others.catch_up
        self._site, self._backend, self._observer, self._clones = site, backend, observer, parts.clones
        self._pool, self._catalog, self._templates = parts.pool, catalog, templates
        self._admission, self._governor, self._counters = admission, governor, parts.counters
        self._leasing, self._others = leasing, others
        self._started_at = time.time()
        self._drain_mark = drain_mark(site.config.runtime_dir)
        admission.drain(self._drain_mark.exists())
        catalog.pooled.reserves_changed.add(lambda: self._resize(admission.ledger.capacity))
        self._resize(admission.ledger.capacity)

    @property
    def config(self) -> Config:
        return self._site.config

    @property
    def draining(self) -> bool:
        return self._admission.draining

    def reload(self) -> None:
        self.settings.reload()
        self._catalog.follow_config(recheck=True)

    def drain(self, on: bool) -> None:
        if on:
            self._drain_mark.touch()
        else:
            self._drain_mark.unlink(missing_ok=True)
        self._admission.drain(on)
        journal.log("info", "drain", "draining" if on else "admitting sandboxes again")

    async def why(self, selection: Selection, rollouts: bool = False) -> Diagnosis:
        await self.catch_up()
        diagnosis, figures = await self._observer.why(selection, rollouts), self._figures()
        if (
            (backlog := sum(it.backlog for it in figures))
            and selection.until is None
            and not selection.sandbox
        ):
            diagnosis.notes.append(
                f"Not counted yet: the host's backlog of {backlog} programs, which have waited"
                f" up to {format_duration(max(it.backlog_seconds for it in figures))}."
            )
        return diagnosis

    async def operations(self, selection: Selection) -> Operations:
        await self.catch_up()
        return await self._observer.operations(selection)

    async def activity(self, seconds: float) -> Activity:
        ours, theirs = await asyncio.gather(self._observer.activity(seconds), self._others.activity(seconds))
        ours.sandboxes += theirs
        return ours

    def status(self) -> Status:
        ledger, figures = self._admission.ledger, self._figures()
        return Status(
            version=__version__,
            backend=self._backend.name,
            backend_version=self._backend.version,
            unenforced=list(self._backend.capabilities.unenforced),
            host=host_info(),
            started_at=self._started_at,
            placement=self.config.placement,
            density=ledger.density,
            leased=sum(it.leased for it in figures),
            parked=sum(it.parked for it in figures),
            short_of_memory=sorted(ledger.short),
            queued=self._admission.queued,
            backlog=sum(it.backlog for it in figures),
            backlog_seconds=max(it.backlog_seconds for it in figures),
            nodes=[
                NodeStatus(
                    id=node.id,
                    cpus=format_cpu_list(node.cpus),
                    leased=ledger.leased(node=node.id),
                    pooled=self._pool.pooled_on(node.id),
                    slots=sum(it.slots[node.id] for it in figures),
                    auto=self._governor.describe(node.id),
                    gated=sum(it.gated[node.id] for it in figures),
                )
                for node in self.topology.usable()
            ],
            templates=self._templates.active(),
            pools=self._catalog.demand.describe(),
            cache_used=self._catalog.cache.used,
            cache_size=self._catalog.cache.budget,
            probes=self._observer.status(),
            counters=dict(self._counters),
            settings=current_settings(self.config),
            overridden_by=self.settings.overrides.owner if self.settings.overrides else None,
            config_error=self.settings.error,
            draining=self._admission.draining,
            workers=len(self._site.roster.active),
        )

    def metrics(self) -> bytes:
        store, cgroup = self.config.store, self._site.launcher.cgroup
        memory = sum(it.memory for it in self._figures())
        return exposition(host_metrics(self.status(), self._observer, self._catalog, store, cgroup, memory))

    def _figures(self) -> list[Figures]:
        return [self._leasing.figures(), *self._others.figures()]

    def _leased(self) -> int:
        return sum(it.leased for it in self._figures())

    def _resize(self, capacity: Capacity) -> None:
        capacity = replace(capacity, reserves=dict(self._catalog.pooled.reserves))
        self._governor.follow(self.config, capacity)
        self._admission.resize(capacity)

    def _reconfigure(self, config: Config) -> None:
        capacity = capacity_of(config, self.topology)
        set_halt_polling(config.host.halt_poll_ns, config.runtime_dir)
        plans = {index: room.plan for index, room in capacity.nodes.items()}
        stale = plans != self._clones.plans or config.limits.pids != self.config.limits.pids
        self._leasing.machinery.reconfigure(config, plans)
        self.reconfigured.notify()
        self._catalog.keep_images = self.settings.overrides is not None
        self._catalog.follow_config()
        for template in self._catalog.pooled.by_last_use():
            if stale:
                self._pool.drop(template.name)
            self._catalog.pooled.stock(template)
        self._catalog.demand.restock(anew=stale)
        self._resize(capacity)
