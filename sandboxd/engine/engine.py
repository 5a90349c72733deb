"""`Sandboxes` for one host."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import NoReturn

from sandboxd.engine.admission.queue import Admission
from sandboxd.engine.catalog.catalog import Catalog
from sandboxd.engine.host import LocalHost
from sandboxd.engine.images.drafts import Drafts
from sandboxd.engine.images.library import ImageLibrary
from sandboxd.engine.leasing import Leasing
from sandboxd.engine.local_supply import LocalSupply
from sandboxd.engine.pool.pool import Pool
from sandboxd.engine.snapshots.transfers import CheckOthers, no_others
from sandboxd.engine.templates import LocalTemplates
from sandboxd.errors import Conflict, HostOverloaded
from sandboxd.model.checkpoint import Arrived, CheckpointInfo, Exported, ExportRequest, ImportSavedRequest
from sandboxd.model.diagnosis import Selection
from sandboxd.model.sandbox import CreateRequest, SandboxInfo
from sandboxd.templates.store import Store


@dataclass(frozen=True)
class Engine(Leasing):
    """Fronts see only the protocol. The other parts are public for the fleet and the workers."""

    host: LocalHost
    templates: LocalTemplates
    store: Store
    catalog: Catalog
    pool: Pool
    admission: Admission
    supply: LocalSupply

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

    async def create_anywhere(self, request: CreateRequest, count: int) -> list[SandboxInfo]:
        """As `create`, for a caller that needs the sandboxes in no particular process."""
        return await self.create(request, count)

    def has_key(self, key: str) -> bool:
        return self.leases.has_key(key)

    def kept_programs(self) -> Collection[str]:
        """The keys of the programs whose callers will come back."""
        return self.programs.kept

    async def checkpoints(self) -> list[CheckpointInfo]:
        return await self.snapshots.checkpoints()

    async def remove_checkpoint(self, name: str) -> None:
        self.snapshots.remove_checkpoint(name)

    async def export_checkpoint(self, name: str, request: ExportRequest) -> Exported:
        return await self.transfers.export_checkpoint(name, request)

    async def import_saved(
        self, request: ImportSavedRequest, check_others: CheckOthers = no_others
    ) -> Arrived:
        if self.admission.draining:
            raise HostOverloaded("this host is draining", "import it on another")
        return await self.transfers.import_saved(request, check_others)

    def answer_for(self, sandbox_id: str) -> None:
        """From now on the main process takes the calls about it, whichever worker its id names."""

    def metrics(self) -> bytes:
        return self.host.metrics()

    async def fleet_status(self) -> NoReturn:
        raise Conflict("this daemon is in no fleet", "set fleet.peers or fleet.dns, and restart it")

    async def fleet_why(self, selection: Selection, rollouts: bool) -> NoReturn:
        await self.fleet_status()
