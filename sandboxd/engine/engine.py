"""`Sandboxes` for one host."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NoReturn

from sandboxd.engine.admission.queue import Admission
from sandboxd.engine.catalog.catalog import Catalog
from sandboxd.engine.host import LocalHost
from sandboxd.engine.images.drafts import Drafts
from sandboxd.engine.images.library import ImageLibrary
from sandboxd.engine.leases.table import Leases
from sandboxd.engine.one_shot import run_once, sandbox_for
from sandboxd.engine.pool.pool import Pool
from sandboxd.engine.programs.cases import run_cases
from sandboxd.engine.programs.queue import Programs
from sandboxd.engine.programs.runner import Runner
from sandboxd.engine.sandbox import LocalSandbox
from sandboxd.engine.snapshots.snapshots import Snapshots
from sandboxd.engine.snapshots.transfers import Transfers
from sandboxd.engine.templates import LocalTemplates
from sandboxd.errors import Conflict
from sandboxd.model.cases import CasesRequest, CasesResult
from sandboxd.model.checkpoint import (
    Arrived,
    CheckpointInfo,
    CheckpointRequest,
    Exported,
    ExportRequest,
    ImportSavedRequest,
)
from sandboxd.model.command import ExecResult, RunRequest
from sandboxd.model.diagnosis import Selection
from sandboxd.model.program import ProgramResult
from sandboxd.model.sandbox import CreateRequest, SandboxInfo
from sandboxd.service import Sink, Submission
from sandboxd.templates.store import Store


@dataclass(frozen=True)
class Engine:
    """Fronts see only the protocol. The other parts are public for the fleet, which places by them."""

    host: LocalHost
    templates: LocalTemplates
    store: Store
    catalog: Catalog
    pool: Pool
    admission: Admission
    leases: Leases
    snapshots: Snapshots
    runner: Runner
    programs: Programs
    transfers: Transfers

    @cached_property
    def drafts(self) -> Drafts:
        return Drafts(self.catalog, self.store)

    @cached_property
    def images(self) -> ImageLibrary:
        return ImageLibrary(self, self.drafts)

    @property
    def here(self) -> "Engine":
        return self

    async def owner(self, sandbox_id: str) -> None:
        return None

    async def tagged(self, tag: str) -> None:
        return None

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

    async def checkpoint(self, sandbox_id: str, request: CheckpointRequest) -> CheckpointInfo:
        return await self.snapshots.checkpoint(sandbox_id, request)

    async def checkpoints(self) -> list[CheckpointInfo]:
        return await self.snapshots.checkpoints()

    async def remove_checkpoint(self, name: str) -> None:
        self.snapshots.remove_checkpoint(name)

    async def export_checkpoint(self, name: str, request: ExportRequest) -> Exported:
        return await self.transfers.export_checkpoint(name, request)

    async def export_paused(self, sandbox_id: str, request: ExportRequest) -> Exported:
        return await self.transfers.export_paused(sandbox_id, request)

    async def import_saved(self, request: ImportSavedRequest) -> Arrived:
        return await self.transfers.import_saved(request, None)

    def metrics(self) -> bytes:
        return self.host.metrics()

    async def fleet_status(self) -> NoReturn:
        raise Conflict("this daemon is in no fleet", "set fleet.peers or fleet.dns, and restart it")

    async def fleet_why(self, selection: Selection, rollouts: bool) -> NoReturn:
        await self.fleet_status()

    async def run(self, request: RunRequest, new_key: bool = False, sink: Sink | None = None) -> ExecResult:
        (info,) = await self.create(sandbox_for(request, self.host.config), 1)
        return await run_once(self.sandbox(info.id), request, sink)

    async def run_cases(self, request: CasesRequest) -> CasesResult:
        return await run_cases(self.runner, request, self.host.config.commands.max_output)

    async def run_program(self, submission: Submission) -> ProgramResult:
        return await self.programs.run(submission)

    async def stop(self) -> None:
        await self.programs.stop()
