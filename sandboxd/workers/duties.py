"""A worker's engine, and what the daemon's other processes may ask of it."""

import asyncio
import os
import socket
from collections import Counter
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import replace
from pathlib import Path

import msgspec

from sandboxd.backends.base import Image, jails_folder
from sandboxd.config import Config
from sandboxd.engine.leasing import Leasing
from sandboxd.engine.records import records_folder
from sandboxd.engine.roster import launcher_socket
from sandboxd.engine.wiring import make_leasing, make_machinery, open_backend_at, running
from sandboxd.host.files import own_folder
from sandboxd.host.launcher.client import join_launcher
from sandboxd.host.locks import exclusive
from sandboxd.host.placement import plan_placement
from sandboxd.model.checkpoint import CheckpointInfo, CheckpointRequest
from sandboxd.model.diagnosis import Operation, SandboxActivity
from sandboxd.model.roster import MAIN, Roster
from sandboxd.streams import KEEP_FILE
from sandboxd.trace.observer import Observer
from sandboxd.workers.link import Link
from sandboxd.workers.messages import Orders, Report, Start
from sandboxd.workers.supply import RemoteSupply
from sandboxd.workers.worker import Worker


class Duties:
    def __init__(
        self, leasing: Leasing, supply: RemoteSupply, worker: Worker, main: Link, operations: list[Operation]
    ) -> None:
        """`operations` fills with those that have yet to be reported."""
        self.worker, self.parts = worker, leasing.machinery
        self.create, self.run_cases, self.run_program = worker.create, worker.run_cases, worker.run_program
        self.run_in, self.describe_all = leasing.run_in, leasing.describe_all
        self.destroy, self.destroy_labelled = leasing.destroy, leasing.destroy_labelled
        self.destroy_keyed, self.drop = leasing.destroy_keyed, self.parts.pool.drop
        self.lose_image, self.open_for_renewal = self.parts.clones.lose_image, leasing.leases.open_for_renewal
        self._own, self._supply, self._main, self._operations = leasing, supply, main, operations

    def join(self) -> None:
        leases, reaper = self._own.leases, self.parts.reaper
        keys = [key for lease in leases.live.values() if (key := lease.terms.idempotency_key)]
        self._main.tell("join", self._supply.hand_in_inherited(), keys, set(reaper.image_users))
        reaper.use_changed.add(lambda key, used: self._main.tell("use_image", key, used))

    def reconfigure(self, config: Config) -> None:
        plans = plan_placement(self.parts.topology, config.placement)
        self.parts.reconfigure(_own_share(config, self.parts.site.roster), plans)

    def stock(self, image: Image, demand: float | None) -> None:
        if (roster := self.parts.site.roster).me in roster.active:
            self.parts.pool.stock(image, demand)

    def forget_image(self, key: str) -> None:
        self.parts.backend.forget(self.parts.store.image(key))

    async def checkpoint(self, sandbox_id: str, request: CheckpointRequest) -> CheckpointInfo:
        async with self._own.snapshots.turn(f"checkpoint {request.name}"):
            self.parts.checkpoints.read(request.name)
            try:
                return await self._own.checkpoint(sandbox_id, request)
            finally:  # the main process keeps them
                self.parts.checkpoints.entries.pop(request.name, None)

    async def has(self, sandbox_id: str) -> bool:
        return sandbox_id in self._own.leases.live or sandbox_id in self._own.leases.paused

    def leave_to_main(self, sandbox_ids: list[str]) -> None:
        self.parts.site.roster.inherited.update(dict.fromkeys(sandbox_ids, MAIN))

    async def activity(self, seconds: float) -> list[SandboxActivity]:
        return (await self.parts.observer.activity(seconds)).sandboxes

    async def report(self, orders: Orders) -> Report:
        self._own.contention.on, self.parts.observer.probes.lenders_status = (
            orders.gather_losses,
            orders.probes,
        )
        return self.news(orders.recording)

    def news(self, recording: tuple[str, Mapping[str, str]] | None) -> Report:
        parts = self.parts
        report = Report(
            figures=self._own.figures(),
            stocks=parts.pool.stocks(),
            kept_programs=frozenset(self._own.programs.kept),
            counters=Counter(parts.counters),
            operations=msgspec.msgpack.encode(self._operations),
            losses=self._own.contention.collect(),
            recording=parts.recorder.hand_over(recording),
        )
        parts.counters.clear()
        self._operations.clear()
        return report


@asynccontextmanager
async def open_worker(
    start: Start, sockets: Mapping[str, socket.socket], others: Mapping[int, Path]
) -> AsyncIterator[Duties]:
    """With its leases taken over. `sockets` are those of `start`. `others` are as for `Worker`."""
    roster, topology, operations = start.roster, start.topology, list[Operation]()
    config = _own_share(start.config, roster)
    _stay_on_one_node(start)
    async with AsyncExitStack() as stack:
        # The last daemon's worker may have outlived its main process by a moment.
        await stack.enter_async_context(exclusive(own_folder(roster.own(config.runtime_dir))))
        leftovers = [roster.own(jails_folder(config)), roster.own(records_folder(config.runtime_dir))]
        path = str(launcher_socket(config, roster.me))
        launcher = await stack.enter_async_context(join_launcher(path, leftovers, config.agent))
        launcher.cgroup = start.cgroup
        site, backend = stack.enter_context(open_backend_at(config, launcher, topology, roster))
        parts = make_machinery(site, backend, topology, Observer(config, topology, roster, operations.append))
        main = Link()
        leasing = make_leasing(parts, supply := RemoteSupply(parts, main))
        duties = Duties(leasing, supply, Worker(leasing, supply, main, others), main, operations)
        await main.open(sockets["link"], duties)
        # Without the main process nothing can be admitted, and the next daemon wants this worker's place.
        main.closed.add_done_callback(orphaned := lambda _: os._exit(1))
        stack.push_async_callback(main.close)
        stack.callback(main.closed.remove_done_callback, orphaned)
        stack.callback(lambda: main.tell("take_report", duties.news(None)))
        await stack.enter_async_context(running(leasing, supply, parts.store.notes(), duties.worker.close))
        duties.join()
        loop = asyncio.get_running_loop()
        stack.callback(
            (await loop.create_unix_server(lambda: Link(duties), sock=sockets["links"], **KEEP_FILE)).close
        )
        yield duties


def _own_share(config: Config, roster: Roster) -> Config:
    """What is counted in each process's own memory is divided."""
    limits, run_code, count = config.limits, config.run_code, len(roster.active)
    shares = {
        name: max(1, getattr(limits, name) // count)
        for name in ("connections", "request_memory", "output_memory")
    }
    cache = run_code.compile_cache // count
    return replace(config, limits=replace(limits, **shares), run_code=replace(run_code, compile_cache=cache))


def _stay_on_one_node(start: Start) -> None:
    """So that its own memory is near. Its sandboxes are on every NUMA node."""
    nodes = [node for node in start.topology.nodes if node.cpus & os.sched_getaffinity(0)]
    if len(nodes) > 1:
        with suppress(OSError):
            os.sched_setaffinity(0, nodes[start.roster.me % len(nodes)].cpus & os.sched_getaffinity(0))
