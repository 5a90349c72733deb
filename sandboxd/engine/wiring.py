"""The engine's parts, built from the bottom up and closed in reverse."""

import os
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

from sandboxd.backends import open_backend
from sandboxd.backends.base import Backend, Site, jails_folder
from sandboxd.background import Background
from sandboxd.config import Config
from sandboxd.engine.admission.queue import Admission
from sandboxd.engine.audit import Audit
from sandboxd.engine.catalog.catalog import Catalog
from sandboxd.engine.commands.recorder import Recorder
from sandboxd.engine.density.contention import Contention
from sandboxd.engine.density.gate import Gate
from sandboxd.engine.density.governor import Governor
from sandboxd.engine.engine import Engine
from sandboxd.engine.host import LocalHost, capacity_of
from sandboxd.engine.leases.creates import Creates
from sandboxd.engine.leases.reclaim import Reclaim
from sandboxd.engine.leases.recovery import recover
from sandboxd.engine.leases.table import Leases
from sandboxd.engine.networks import Networks
from sandboxd.engine.pool.clones import Clones
from sandboxd.engine.pool.disk import Disk
from sandboxd.engine.pool.image_watch import ImageWatch
from sandboxd.engine.pool.pool import Pool
from sandboxd.engine.pool.reaper import Reaper
from sandboxd.engine.programs.queue import Programs
from sandboxd.engine.programs.runner import Runner
from sandboxd.engine.records import records_folder
from sandboxd.engine.snapshots.artifacts import Artifacts
from sandboxd.engine.snapshots.capture import Captures
from sandboxd.engine.snapshots.files_only import FilesOnly
from sandboxd.engine.snapshots.saved import SavedStore
from sandboxd.engine.snapshots.snapshots import Snapshots
from sandboxd.engine.snapshots.transfers import Transfers
from sandboxd.engine.templates import LocalTemplates
from sandboxd.host.halt_polling import set_halt_polling
from sandboxd.host.launcher.client import open_launcher
from sandboxd.host.slots import Slots
from sandboxd.host.topology import read_topology, reserve
from sandboxd.model.topology import Topology
from sandboxd.templates.store import Store, locked
from sandboxd.trace.observer import Observer

# Listed, so that `status` shows them before they first count.
_COUNTERS = (
    *("creates", "create_failures", "pool_hits", "pool_misses", "pool_discards"),
    *("restores", "restore_failures"),
    *("commands", "commands_timed_out", "commands_oom_killed", "commands_crashed", "commands_overloaded"),
    "commands_gated",
    *("destroyed", "expired", "crashed", "lost", "paused", "recovered", "leftovers_cleared"),
    *("run_code_requests", "run_code_retries", "run_code_deferred", "run_code_compiles"),
)


@asynccontextmanager
async def open_engine(path: Path, config: Config) -> AsyncIterator[Engine]:
    """On this machine. Leased sandboxes outlive the engine, unless the launcher is a private one."""
    async with AsyncExitStack() as stack:
        stack.enter_context(locked(config.store))
        if config.runtime_dir != config.store:
            config.runtime_dir.mkdir(mode=0o755, parents=True, exist_ok=True)
            stack.enter_context(locked(config.runtime_dir))
        leftovers = [jails_folder(config), records_folder(config.runtime_dir)]
        launcher = await stack.enter_async_context(open_launcher(config.runtime_dir, leftovers, config.agent))
        topology = reserve(read_topology(), config.host.reserved_cpus, os.sched_getaffinity(launcher.pid))
        slots = Slots(launcher, topology, config.host.first_uid, taps=config.backend == "firecracker")
        backend = open_backend(site := Site(config, launcher, slots))
        stack.callback(backend.close)
        set_halt_polling(config.host.halt_poll_ns, config.runtime_dir)
        stack.callback(set_halt_polling, None, config.runtime_dir)
        yield await stack.enter_async_context(run_engine(path, site, backend, topology))


@asynccontextmanager
async def run_engine(path: Path, site: Site, backend: Backend, topology: Topology) -> AsyncIterator[Engine]:
    """On any backend and topology. `path` is the config file."""
    config, usable = site.config, topology.usable()
    counters, work = Counter(dict.fromkeys(_COUNTERS, 0)), Background()
    store, capacity = Store(config.store), capacity_of(config, topology)
    disk = Disk(config.store, guests_write=backend.capabilities.snapshots)
    cpus = {node.id: len(node.cpus) for node in usable}
    sizes = {node.id: node.memory for node in topology.nodes}

    observer, networks = Observer(config, topology), Networks(site, backend)
    reaper, watch = Reaper(site, backend), ImageWatch()
    clones = Clones(
        site, backend, observer, disk, reaper, watch, {i: room.plan for i, room in capacity.nodes.items()}
    )
    pool = Pool(site, clones, counters, cpus)
    memory = {node.id: sizes[node.memory_node] for node in usable}
    catalog = Catalog(site, backend, store, clones, reaper, watch, pool, networks, memory)
    watch.damaged.add(clones.lose_image)  # after the catalog, so that no pool refills from that image

    admission = Admission(capacity, pool.warm)
    gate, contention, recorder = Gate(counters), Contention(admission.ledger), Recorder()
    governor = Governor(admission, contention, topology)

    checkpoints = SavedStore(store.path / "checkpoints", store.work, backend, watch, work)
    paused = SavedStore(store.path / "paused", store.work, backend, watch, work)
    infos = [saved.info for saved in paused.entries.values()]
    leases = Leases(
        site,
        backend,
        clones,
        admission,
        networks,
        disk,
        gate,
        contention,
        recorder,
        work,
        counters,
        infos,
        paused.unreadable,
    )
    creates = Creates(site, catalog, admission, pool, clones, networks, leases, observer, counters)
    files_only = FilesOnly(site, backend, catalog, disk)
    captures = Captures(site, backend, clones, disk, files_only, work)
    snapshots = Snapshots(leases, creates, captures, files_only, checkpoints, paused, work)
    artifacts = Artifacts(site, store.work, disk)
    transfers = Transfers(backend, artifacts, snapshots, leases, admission, checkpoints, paused)
    runner = Runner(site, catalog, leases, snapshots, observer.backlog, counters, sum(cpus.values()))
    programs = Programs(site, runner, counters)

    templates = LocalTemplates(catalog, store, pool, admission.ledger)
    host = LocalHost(
        path,
        site,
        backend,
        topology,
        observer=observer,
        clones=clones,
        pool=pool,
        catalog=catalog,
        templates=templates,
        admission=admission,
        governor=governor,
        gate=gate,
        leases=leases,
        recorder=recorder,
        counters=counters,
    )
    async with AsyncExitStack() as stack:
        await observer.start()
        for close in (observer.close, watch.close, reaper.close, work.cancel, pool.close, catalog.close):
            stack.push_async_callback(close)
        stack.push_async_callback(artifacts.close)
        stack.push_async_callback(programs.stop)
        stack.callback(governor.stop)
        await recover(
            site, backend, store, catalog.cache.notes, clones, reaper, admission, leases, work, counters
        )
        await networks.recover({lease.clone.slot: lease.info.network for lease in leases.live.values()})
        work.start(networks.keep_proxy())
        snapshots.settle()
        work.start(disk.watch())
        work.start(Reclaim(site, leases, backend, work).run())
        work.start(Audit(reaper, leases, store.work, counters).run())
        await catalog.open()
        yield Engine(
            host, templates, store, catalog, pool, admission, leases, snapshots, runner, programs, transfers
        )
