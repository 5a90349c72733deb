"""The engine's parts, built from the bottom up and closed in reverse."""

import os
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, closing, contextmanager
from functools import partial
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
from sandboxd.engine.leasing import Leasing, Machinery
from sandboxd.engine.local_supply import LocalSupply
from sandboxd.engine.memory.idle import Idle
from sandboxd.engine.memory.parking import Parking
from sandboxd.engine.memory.pressure import Pressure
from sandboxd.engine.networks import Networks
from sandboxd.engine.others import Others
from sandboxd.engine.pool.clones import Clones
from sandboxd.engine.pool.disk import Disk
from sandboxd.engine.pool.image_watch import ImageWatch
from sandboxd.engine.pool.pool import Pool
from sandboxd.engine.pool.reaper import Reaper
from sandboxd.engine.programs.queue import Programs
from sandboxd.engine.programs.runner import Runner
from sandboxd.engine.records import records_folder
from sandboxd.engine.roster import claims_of, draw_up_roster
from sandboxd.engine.snapshots.artifacts import Artifacts
from sandboxd.engine.snapshots.capture import Captures
from sandboxd.engine.snapshots.files_only import FilesOnly
from sandboxd.engine.snapshots.saved import SavedStore
from sandboxd.engine.snapshots.snapshots import Snapshots
from sandboxd.engine.snapshots.transfers import Transfers
from sandboxd.engine.supply import Supply
from sandboxd.engine.templates import LocalTemplates
from sandboxd.host.halt_polling import set_halt_polling
from sandboxd.host.launcher.client import Launcher, open_launcher
from sandboxd.host.memory import HostMemory
from sandboxd.host.placement import plan_placement
from sandboxd.host.slots import Slots
from sandboxd.host.swap import SwapFiles
from sandboxd.host.topology import read_topology, reserve
from sandboxd.model.roster import MAIN, Roster
from sandboxd.model.topology import Topology
from sandboxd.templates.store import Note, Store, locked
from sandboxd.trace.observer import Observer

# Listed, so that `status` shows them before they first count.
_COUNTERS = (
    *("creates", "create_failures", "pool_hits", "pool_misses", "pool_discards"),
    *("restores", "restore_failures"),
    *("commands", "commands_timed_out", "commands_oom_killed", "commands_crashed", "commands_overloaded"),
    "commands_gated",
    *("destroyed", "expired", "crashed", "lost", "paused", "recovered", "leftovers_cleared"),
    *("parks", "park_failures", "lost_for_memory", "worker_restarts"),
    *("run_code_requests", "run_code_retries", "run_code_deferred", "run_code_compiles"),
)


@asynccontextmanager
async def open_site(config: Config) -> AsyncIterator[tuple[Site, Backend, Topology]]:
    """For the main process. Leased sandboxes outlive it, unless the launcher is a private one."""
    async with AsyncExitStack() as stack:
        stack.enter_context(locked(config.store))
        if config.runtime_dir != config.store:
            config.runtime_dir.mkdir(mode=0o755, parents=True, exist_ok=True)
            stack.enter_context(locked(config.runtime_dir))
        leftovers = [jails_folder(config), records_folder(config.runtime_dir)]
        launcher = await stack.enter_async_context(open_launcher(config.runtime_dir, leftovers, config.agent))
        topology = reserve(read_topology(), config.host.reserved_cpus, os.sched_getaffinity(launcher.pid))
        roster = await draw_up_roster(config, launcher)
        site, backend = stack.enter_context(open_backend_at(config, launcher, topology, roster))
        set_halt_polling(config.host.halt_poll_ns, config.runtime_dir)
        stack.callback(set_halt_polling, None, config.runtime_dir)
        yield site, backend, topology


@contextmanager
def open_backend_at(
    config: Config, launcher: Launcher, topology: Topology, roster: Roster
) -> Iterator[tuple[Site, Backend]]:
    claims = claims_of(config, roster.me) if roster.workers else None
    slots = Slots(
        launcher, topology, config.host.first_uid, taps=config.backend == "firecracker", claims=claims
    )
    with closing(open_backend(site := Site(config, launcher, slots, roster))) as backend:
        yield site, backend


def make_machinery(site: Site, backend: Backend, topology: Topology, observer: Observer) -> Machinery:
    config, roster = site.config, site.roster
    counters, work = Counter(dict.fromkeys(_COUNTERS, 0)), Background()
    store = Store(config.store, None if roster.me == MAIN else site.jails / "work")
    disk = Disk(config.store, guests_write=backend.capabilities.snapshots, share=roster.share)
    reaper, watch = Reaper(site, backend), ImageWatch()
    clones = Clones(site, backend, observer, disk, reaper, watch, plan_placement(topology, config.placement))
    saved = partial(SavedStore, scratch=store.work, backend=backend, watch=watch, work=work)
    return Machinery(
        site=site,
        backend=backend,
        topology=topology,
        store=store,
        counters=counters,
        work=work,
        disk=disk,
        observer=observer,
        networks=Networks(site, backend),
        reaper=reaper,
        watch=watch,
        clones=clones,
        pool=Pool(site, clones, counters, {node.id: len(node.cpus) for node in topology.usable()}),
        gate=Gate(counters),
        recorder=Recorder(),
        artifacts=Artifacts(site, store.work, disk),
        checkpoints=saved(store.path / "checkpoints", is_ours=lambda _: roster.me == MAIN),
        paused=saved(store.path / "paused", is_ours=roster.is_mine),
    )


def make_leasing(parts: Machinery, supply: Supply) -> Leasing:
    site, backend, clones, disk, work = parts.site, parts.backend, parts.clones, parts.disk, parts.work
    counters, paused, contention = parts.counters, parts.paused, Contention(supply.leased_on)
    parts.watch.damaged.add(clones.lose_image)  # after any catalog, so that no pool refills from that image
    parts.follow_gate()
    leases = Leases(
        site,
        backend,
        clones,
        supply,
        parts.networks,
        disk,
        parts.gate,
        contention,
        parts.recorder,
        work,
        counters,
        [saved.info for saved in paused.entries.values()],
        paused.unreadable,
    )
    creates = Creates(site, supply, parts.pool, clones, parts.networks, leases, parts.observer, counters)
    files_only = FilesOnly(site, backend, supply, disk)
    captures = Captures(site, backend, clones, disk, files_only, work)
    snapshots = Snapshots(leases, creates, captures, files_only, parts.checkpoints, paused, work)
    runner = Runner(site, supply, leases, snapshots, parts.observer.backlog, counters)
    transfers = Transfers(backend, parts.artifacts, snapshots, leases, parts.checkpoints, paused)
    return Leasing(parts, contention, leases, snapshots, transfers, runner, Programs(site, runner, counters))


@asynccontextmanager
async def running(
    leasing: Leasing, supply: Supply, notes: Mapping[str, Note], *closers: Callable[[], Awaitable[None]]
) -> AsyncIterator[None]:
    """Take over this process's leases, and start its chores. `closers` end what was built on its pool."""
    parts, leases = leasing.machinery, leasing.leases
    site, backend, work = parts.site, parts.backend, parts.work
    reaper, counters = parts.reaper, parts.counters
    async with AsyncExitStack() as stack:
        await parts.observer.start()
        for close in (parts.observer.close, parts.watch.close, reaper.close, work.cancel, parts.pool.close):
            stack.push_async_callback(close)
        for later in (*closers, parts.artifacts.close, leasing.programs.stop):
            stack.push_async_callback(later)
        await recover(site, backend, parts.store, notes, parts.clones, reaper, supply, leases, work, counters)
        await parts.networks.recover({lease.clone.slot: lease.info.network for lease in leases.live.values()})
        work.start(parts.networks.keep_proxy())
        leasing.snapshots.settle()
        work.start(parts.disk.watch())
        work.start(Reclaim(site, leases, backend, work).run())
        if site.launcher.cgroup and backend.capabilities.snapshots:
            swap = SwapFiles(site.config.store, site.launcher, parts.disk)
            watch_memory(leasing, supply, HostMemory(site.launcher.cgroup), swap)
        work.start(Audit(reaper, leases, parts.store.work, counters).run())
        yield


def watch_memory(leasing: Leasing, supply: Supply, memory: HostMemory, swap: SwapFiles) -> None:
    parts, leases = leasing.machinery, leasing.leases
    idle = Idle(leases, memory, supply.discount)
    parking = Parking(parts.site, idle, memory, swap, parts.work, parts.counters)
    for lease in leases.live.values():
        parking.inherit(lease)
    parts.work.start(Pressure(leasing, supply, idle, parking, memory).run())
    parts.work.start(parking.tidy())


@asynccontextmanager
async def recovered_engine(
    path: Path, site: Site, backend: Backend, topology: Topology, others: Others
) -> AsyncIterator[Engine]:
    """`path` is the config file. `catalog.open` must follow, once the `others`' leases are counted too."""
    parts = make_machinery(site, backend, topology, Observer(site.config, topology, site.roster))
    store, pool, clones, usable = parts.store, parts.pool, parts.clones, topology.usable()
    sizes = {node.id: node.memory for node in topology.nodes}
    memory = {node.id: sizes[node.memory_node] for node in usable}
    catalog = Catalog(site, backend, store, clones, parts.reaper, parts.watch, pool, parts.networks, memory)
    admission = Admission(capacity_of(site.config, topology), pool.warm)
    supply = LocalSupply(site, catalog, admission, clones, sum(len(node.cpus) for node in usable))
    leasing = make_leasing(parts, supply)
    governor = Governor(admission, leasing.contention, topology)
    templates = LocalTemplates(catalog, store, pool, admission.ledger)
    host = LocalHost(path, leasing, catalog, templates, admission, governor, others)
    async with running(leasing, supply, catalog.cache.notes, catalog.close):
        try:
            yield Engine(
                **vars(leasing),
                host=host,
                templates=templates,
                store=store,
                catalog=catalog,
                pool=pool,
                admission=admission,
                supply=supply,
            )
        finally:
            governor.stop()


@asynccontextmanager
async def run_engine(path: Path, site: Site, backend: Backend, topology: Topology) -> AsyncIterator[Engine]:
    """In one process, on any backend and topology."""
    async with recovered_engine(path, site, backend, topology, Others()) as engine:
        await engine.catalog.open()
        yield engine
