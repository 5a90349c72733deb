"""What each process of a daemon has for its own sandboxes."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

import psutil

from sandboxd.backends.base import Backend, Site
from sandboxd.background import Background
from sandboxd.config import Config
from sandboxd.engine.commands.recorder import Recorder
from sandboxd.engine.density.contention import Contention
from sandboxd.engine.density.gate import Gate
from sandboxd.engine.leases.table import Leases
from sandboxd.engine.networks import Networks
from sandboxd.engine.one_shot import run_once, sandbox_for
from sandboxd.engine.others import Figures
from sandboxd.engine.pool.clones import Clones
from sandboxd.engine.pool.disk import Disk
from sandboxd.engine.pool.image_watch import ImageWatch
from sandboxd.engine.pool.pool import Pool
from sandboxd.engine.pool.reaper import Reaper
from sandboxd.engine.programs.cases import run_cases
from sandboxd.engine.programs.queue import Programs
from sandboxd.engine.programs.runner import Runner
from sandboxd.engine.sandbox import LocalSandbox
from sandboxd.engine.snapshots.artifacts import Artifacts
from sandboxd.engine.snapshots.saved import SavedStore
from sandboxd.engine.snapshots.snapshots import Snapshots
from sandboxd.engine.snapshots.transfers import Transfers
from sandboxd.host import journal
from sandboxd.host.placement import NodePlan
from sandboxd.model.cases import CasesRequest, CasesResult
from sandboxd.model.checkpoint import CheckpointInfo, CheckpointRequest, Exported, ExportRequest
from sandboxd.model.command import ExecResult, RunRequest
from sandboxd.model.program import ProgramResult
from sandboxd.model.sandbox import CreateRequest, SandboxInfo
from sandboxd.model.topology import Topology
from sandboxd.service import Sink, Submission
from sandboxd.templates.store import Store
from sandboxd.trace.observer import Observer


@dataclass(frozen=True)
class Machinery:
    """The parts below the leases, and below the catalog."""

    site: Site
    backend: Backend
    topology: Topology
    store: Store
    counters: Counter[str]
    work: Background
    disk: Disk
    observer: Observer
    networks: Networks
    reaper: Reaper
    watch: ImageWatch
    clones: Clones
    pool: Pool
    gate: Gate
    recorder: Recorder
    artifacts: Artifacts
    checkpoints: SavedStore
    paused: SavedStore

    def reconfigure(self, config: Config, plans: Mapping[int, NodePlan]) -> None:
        self.site.config, self.clones.plans = config, plans
        journal.set_level(config.log_level)
        self.observer.reconfigure(config)
        self.follow_gate()

    def follow_gate(self) -> None:
        cpus = {node.id: len(node.cpus) * self.site.roster.share for node in self.topology.usable()}
        self.gate.follow(self.site.config.gate, cpus)


@dataclass(frozen=True)
class Leasing:
    """The calls of `Sandboxes` that lease and end sandboxes, in this process alone."""

    machinery: Machinery
    contention: Contention
    leases: Leases
    snapshots: Snapshots
    transfers: Transfers
    runner: Runner
    programs: Programs

    def figures(self) -> Figures:
        parts = self.machinery
        nodes, backlog = parts.site.slots.nodes, parts.observer.backlog
        return Figures(
            leased=len(self.leases.live),
            parked=sum(lease.parked for lease in self.leases.live.values()),
            backlog=len(backlog),
            backlog_seconds=backlog.longest_wait(),
            slots={node: parts.site.slots.count(node) for node in nodes},
            gated={node: parts.gate.waiting(node) for node in nodes},
            memory=psutil.Process().memory_info().rss,
        )

    def sandbox(self, sandbox_id: str) -> LocalSandbox:
        return LocalSandbox(sandbox_id, self.leases, self.snapshots)

    async def create(self, request: CreateRequest, count: int, new_key: bool = False) -> list[SandboxInfo]:
        return [lease.info for lease in await self.snapshots.create(request, count)]

    async def describe_all(self, labels: Mapping[str, str]) -> list[SandboxInfo]:
        return self.leases.describe_all(labels)

    async def destroy(self, sandbox_id: str) -> None:
        self.sandbox(sandbox_id).destroy()

    async def destroy_labelled(self, labels: Mapping[str, str]) -> list[str]:
        ids = [info.id for info in self.leases.describe_all(labels)]
        for sandbox_id in ids:
            self.sandbox(sandbox_id).destroy()
        return ids

    def destroy_keyed(self, key: str) -> None:
        for lease in self.leases.made_with(key):
            self.leases.destroy(lease.id)

    async def checkpoint(self, sandbox_id: str, request: CheckpointRequest) -> CheckpointInfo:
        return await self.snapshots.checkpoint(sandbox_id, request)

    async def export_paused(self, sandbox_id: str, request: ExportRequest) -> Exported:
        return await self.transfers.export_paused(sandbox_id, request)

    async def run(self, request: RunRequest, new_key: bool = False, sink: Sink | None = None) -> ExecResult:
        (info,) = await self.create(sandbox_for(request, self.machinery.site.config), 1, new_key)
        return await self.run_in(info.id, request, sink)

    async def run_in(self, sandbox_id: str, request: RunRequest, sink: Sink | None = None) -> ExecResult:
        """The rest of `run`, once it has its sandbox."""
        return await run_once(self.sandbox(sandbox_id), request, sink)

    async def run_cases(self, request: CasesRequest) -> CasesResult:
        return await run_cases(self.runner, request, self.machinery.site.config.commands.max_output)

    async def run_program(self, submission: Submission) -> ProgramResult:
        return await self.programs.run(submission)

    async def stop(self) -> None:
        await self.programs.stop()
