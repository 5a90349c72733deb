"""The daemon as its operator sees it: status, settings and diagnosis."""

import shutil
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path

from sandboxd.backends.base import Backend, Site
from sandboxd.config import Config
from sandboxd.config.overrides import current_settings
from sandboxd.engine.admission.ledger import Capacity, host_capacity
from sandboxd.engine.admission.queue import Admission
from sandboxd.engine.catalog.catalog import Catalog
from sandboxd.engine.commands.recorder import Recorder
from sandboxd.engine.density.gate import Gate
from sandboxd.engine.density.governor import Governor
from sandboxd.engine.leases.table import Leases
from sandboxd.engine.metrics import exposition, host_metrics
from sandboxd.engine.pool.clones import Clones
from sandboxd.engine.pool.pool import Pool
from sandboxd.engine.records import drain_mark
from sandboxd.engine.settings import Settings
from sandboxd.engine.templates import LocalTemplates
from sandboxd.host import journal
from sandboxd.host.facts import host_info
from sandboxd.host.halt_polling import set_halt_polling
from sandboxd.model.status import NodeStatus, Status
from sandboxd.model.topology import Topology
from sandboxd.model.units import format_cpu_list
from sandboxd.trace.observer import Observer
from sandboxd.version import __version__


def capacity_of(config: Config, topology: Topology) -> Capacity:
    return host_capacity(config, topology, shutil.disk_usage(config.store).total)


class LocalHost:
    def __init__(
        self,
        path: Path,
        site: Site,
        backend: Backend,
        topology: Topology,
        *,
        observer: Observer,
        clones: Clones,
        pool: Pool,
        catalog: Catalog,
        templates: LocalTemplates,
        admission: Admission,
        governor: Governor,
        gate: Gate,
        leases: Leases,
        recorder: Recorder,
        counters: Counter[str],
    ) -> None:
        self.topology = topology
        self.can_snapshot, self.has_network = backend.capabilities.snapshots, backend.capabilities.taps
        self.holder_gone = site.launcher.listening
        self.settings = Settings(path, site.config, self._reconfigure, lambda: len(leases.live))
        self.override, self.clear_overrides = self.settings.override, self.settings.clear
        self.record, self.stop_recording = recorder.collect, recorder.stop
        self.why, self.operations = observer.why, observer.operations
        self.activity, self.latencies = observer.activity, observer.latencies
        self._site, self._backend, self._observer, self._clones = site, backend, observer, clones
        self._pool, self._catalog, self._templates = pool, catalog, templates
        self._admission, self._governor, self._gate = admission, governor, gate
        self._leases, self._counters = leases, counters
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

    def status(self) -> Status:
        ledger = self._admission.ledger
        return Status(
            version=__version__,
            backend=self._backend.name,
            backend_version=self._backend.version,
            unenforced=list(self._backend.capabilities.unenforced),
            host=host_info(),
            started_at=self._started_at,
            placement=self.config.placement,
            density=ledger.density,
            leased=len(self._leases.live),
            queued=self._admission.queued,
            backlog=len(self._observer.backlog),
            backlog_seconds=self._observer.backlog.longest_wait(),
            nodes=[
                NodeStatus(
                    id=node.id,
                    cpus=format_cpu_list(node.cpus),
                    leased=ledger.leased(node=node.id),
                    pooled=self._pool.pooled_on(node.id),
                    slots=self._site.slots.count(node.id),
                    auto=self._governor.describe(node.id),
                    gated=self._gate.waiting(node.id),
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
        )

    def metrics(self) -> bytes:
        store, cgroup = self.config.store, self._site.launcher.cgroup
        return exposition(host_metrics(self.status(), self._observer, self._catalog, store, cgroup))

    def _resize(self, capacity: Capacity) -> None:
        capacity = replace(capacity, reserves=dict(self._catalog.pooled.reserves))
        self._governor.follow(self.config, capacity)
        self._gate.follow(self.config.gate, {i: room.cpus for i, room in capacity.nodes.items()})
        self._admission.resize(capacity)

    def _reconfigure(self, config: Config) -> None:
        capacity = capacity_of(config, self.topology)
        set_halt_polling(config.host.halt_poll_ns, config.runtime_dir)
        plans = {index: room.plan for index, room in capacity.nodes.items()}
        stale = plans != self._clones.plans or config.limits.pids != self.config.limits.pids
        self._site.config, self._clones.plans = config, plans
        journal.set_level(config.log_level)
        self._observer.reconfigure(config)
        self._catalog.keep_images = self.settings.overrides is not None
        self._catalog.follow_config()
        for template in self._catalog.pooled.by_last_use():
            if stale:
                self._pool.drop(template.name)
            self._catalog.pooled.stock(template)
        self._catalog.demand.restock(anew=stale)
        self._resize(capacity)
