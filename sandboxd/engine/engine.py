"""The engine's parts, wired together."""

import os
import shutil
import time
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from pathlib import Path

from sandboxd.backends import open_backend
from sandboxd.backends.base import Site, jails_folder
from sandboxd.config import Config
from sandboxd.config.overrides import current_settings
from sandboxd.engine.admission.ledger import Capacity, host_capacity
from sandboxd.engine.admission.queue import Admission
from sandboxd.engine.catalog.builds import Builds
from sandboxd.engine.catalog.catalog import Catalog, Template
from sandboxd.engine.density.governor import Governor
from sandboxd.engine.leases.creates import Creates, need_of
from sandboxd.engine.leases.reclaim import Reclaim
from sandboxd.engine.leases.recovery import recover
from sandboxd.engine.leases.table import Leases, drain_mark, records_folder
from sandboxd.engine.networks import Networks
from sandboxd.engine.pool.clones import Clones
from sandboxd.engine.pool.pool import Pool
from sandboxd.engine.settings import Settings
from sandboxd.engine.snapshots.capture import Branching
from sandboxd.host import journal
from sandboxd.host.facts import host_info
from sandboxd.host.halt_polling import set_halt_polling
from sandboxd.host.launcher.client import Launcher, open_launcher
from sandboxd.host.slots import Slots
from sandboxd.host.topology import read_topology, reserve
from sandboxd.model.status import NodeStatus, Status
from sandboxd.model.template import TemplateInfo
from sandboxd.model.topology import Topology
from sandboxd.model.units import format_cpu_list
from sandboxd.templates.store import Store, locked
from sandboxd.trace.observer import Observer
from sandboxd.version import __version__

# Listed, so that `status` shows them before they first count.
_COUNTERS = (
    *("creates", "create_failures", "pool_hits", "pool_misses", "pool_discards"),
    *("restores", "restore_failures"),
    *("commands", "commands_timed_out", "commands_oom_killed", "commands_crashed", "commands_overloaded"),
    "commands_gated",
    *("destroyed", "expired", "crashed", "lost", "paused", "recovered"),
)


class Engine:
    def __init__(self, path: Path, config: Config, topology: Topology, launcher: Launcher) -> None:
        self.topology = topology
        self.launcher = launcher
        self.counters = Counter(dict.fromkeys(_COUNTERS, 0))
        self._started_at = time.time()
        slots = Slots(launcher, topology, config.host.first_uid, taps=config.backend == "firecracker")
        self.site = site = Site(config, launcher, slots)
        self.backend = backend = open_backend(site)
        self.networks = Networks(site, backend)
        self.store = Store(config.store)
        self.observer = Observer(config, topology)
        capacity = self._capacity(config)
        sizes = {node.id: node.memory for node in topology.nodes}
        usable = topology.usable()
        self.clones = Clones(
            site, backend, self.observer, {i: room.plan for i, room in capacity.nodes.items()}
        )
        self.pool = Pool(site, self.clones, self.counters, {node.id: len(node.cpus) for node in usable})
        builds = Builds(
            site,
            backend,
            self.store,
            self.clones,
            self.networks,
            {n.id: sizes[n.memory_node] for n in usable},
        )
        self.catalog = Catalog(site, backend, self.store, builds, self.clones, self.pool)
        self.admission = Admission(capacity, self.pool.warm)
        self.leases = Leases(site, self.clones, self.admission, self.networks, self.counters)
        self.governor = Governor(self.admission, self.leases.contention, topology)
        self._drain_mark = drain_mark(config.runtime_dir)
        self.admission.drain(self._drain_mark.exists())
        self.creates = Creates(site, self.catalog, self.admission, self.pool, self.leases, self.observer)
        self.branching = Branching(backend, self.store, self.leases, self.creates)
        self.settings = Settings(path, config, self._reconfigure, lambda: len(self.leases.live))
        self.catalog.on_change = lambda: self._resize(self.admission.ledger.capacity)
        self._resize(capacity)

    @property
    def config(self) -> Config:
        return self.site.config

    def reload(self) -> None:
        self.settings.reload()
        self.catalog.follow_config(recheck=True)

    def drain(self, on: bool) -> None:
        if on:
            self._drain_mark.touch()
        else:
            self._drain_mark.unlink(missing_ok=True)
        self.admission.drain(on)
        journal.log("info", "drain", "draining" if on else "admitting sandboxes again")

    def status(self) -> Status:
        ledger = self.admission.ledger
        return Status(
            version=__version__,
            backend=self.backend.name,
            backend_version=self.backend.version,
            unenforced=list(self.backend.capabilities.unenforced),
            host=host_info(),
            started_at=self._started_at,
            placement=self.config.placement,
            density=ledger.density,
            leased=len(self.leases.live),
            queued=self.admission.queued,
            nodes=[
                NodeStatus(
                    id=node.id,
                    cpus=format_cpu_list(node.cpus),
                    leased=ledger.leased(node=node.id),
                    pooled=self.pool.pooled_on(node.id),
                    slots=self.site.slots.count(node.id),
                    auto=self.governor.describe(node.id),
                    gated=self.leases.gate.waiting(node.id),
                )
                for node in self.topology.usable()
            ],
            templates=[self.describe(template) for template in self._active_templates()],
            cache_used=self.catalog.cache.used,
            cache_size=self.catalog.cache.budget,
            probes=self.observer.status(),
            counters=dict(self.counters),
            settings=current_settings(self.config),
            overridden_by=self.settings.overrides.owner if self.settings.overrides else None,
            config_error=self.settings.error,
            draining=self.admission.draining,
        )

    def describe(self, template: Template) -> TemplateInfo:
        name, ledger = template.name, self.admission.ledger
        trouble = self.pool.trouble(name) if template.state == "ready" else None
        ceiling, ceiling_by = ledger.ceiling(need_of(name, template.recipe))
        return TemplateInfo(
            name=name,
            state="failed" if trouble else template.state,
            source=template.source,
            recipe=template.recipe,
            key=template.image.key if template.image else None,
            detail=template.detail,
            error=f"its sandboxes do not start: {trouble}" if trouble else template.error,
            pooled=sum(self.pool.warm(name).values()),
            pool_target=self.pool.target(name),
            leased=ledger.leased(template=name),
            ceiling=ceiling,
            ceiling_by=ceiling_by,
        )

    def _active_templates(self) -> list[Template]:
        """`status` leaves out the idle ones, of which there may be thousands."""
        pooled, leased = (
            self.catalog.shelving.pooled,
            {lease.info.template for lease in self.leases.live.values()},
        )
        return [
            t
            for t in self.catalog.templates.values()
            if t.name in pooled or t.name in leased or (t.build and not t.queued) or (t.error and t.resident)
        ]

    def _capacity(self, config: Config) -> Capacity:
        return host_capacity(config, self.topology, shutil.disk_usage(config.store).total)

    def _resize(self, capacity: Capacity) -> None:
        images = (template.image for template in self.catalog.templates.values())
        reserves = {
            image.template: image.recipe.reserve for image in images if image and image.recipe.reserve
        }
        capacity = replace(capacity, reserves=reserves)
        self.governor.follow(self.config, capacity)
        self.leases.gate.follow(self.config.gate, {i: room.cpus for i, room in capacity.nodes.items()})
        self.admission.resize(capacity)

    def _reconfigure(self, config: Config) -> None:
        capacity = self._capacity(config)
        set_halt_polling(config.host.halt_poll_ns, config.runtime_dir)
        plans = {index: room.plan for index, room in capacity.nodes.items()}
        stale = plans != self.clones.plans or config.limits.pids != self.config.limits.pids
        self.site.config, self.clones.plans = config, plans
        journal.set_level(config.log_level)
        self.observer.reconfigure(config)
        self.catalog.keep_images = self.settings.overrides is not None
        self.catalog.follow_config()
        for template in list(self.catalog.shelving.pooled.values()):
            if stale:
                self.pool.drop(template.name)
            self.catalog.shelving.stock(template)
        self._resize(capacity)


@asynccontextmanager
async def open_engine(path: Path, config: Config) -> AsyncIterator[Engine]:
    """Leased sandboxes outlive this, unless the launcher is a private one."""
    async with AsyncExitStack() as stack:
        stack.enter_context(locked(config.store))
        if config.runtime_dir != config.store:
            config.runtime_dir.mkdir(mode=0o755, parents=True, exist_ok=True)
            stack.enter_context(locked(config.runtime_dir))
        leftovers = [jails_folder(config), records_folder(config.runtime_dir)]
        launcher = await stack.enter_async_context(open_launcher(config.runtime_dir, leftovers, config.agent))
        topology = reserve(read_topology(), config.host.reserved_cpus, os.sched_getaffinity(launcher.pid))
        engine = Engine(path, config, topology, launcher)
        stack.callback(engine.backend.close)
        set_halt_polling(config.host.halt_poll_ns, config.runtime_dir)
        stack.callback(set_halt_polling, None, config.runtime_dir)
        await engine.observer.start()
        stack.push_async_callback(engine.observer.close)
        stack.push_async_callback(engine.clones.close)
        stack.push_async_callback(engine.leases.work.cancel)
        stack.push_async_callback(engine.pool.close)
        stack.push_async_callback(engine.catalog.close)
        stack.callback(engine.governor.stop)
        await recover(engine.leases, engine.admission, engine.backend, engine.store)
        engine.branching.settle()
        engine.leases.work.start(engine.clones.disk.watch())
        engine.leases.work.start(Reclaim(engine.leases, engine.backend).run())
        engine.leases.work.start(engine.store.clear_abandoned_work())
        engine.catalog.follow_config()
        yield engine
