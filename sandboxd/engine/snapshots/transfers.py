"""Export and import: checkpoints and paused sandboxes go from host to host through a registry."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from sandboxd.backends.base import Backend
from sandboxd.background import Listeners
from sandboxd.engine.leases.table import Leases
from sandboxd.engine.snapshots import artifacts
from sandboxd.engine.snapshots.artifacts import Artifacts, Found, Kind, parse_destination
from sandboxd.engine.snapshots.saved import Saved, SavedStore, kept_until
from sandboxd.engine.snapshots.snapshots import Snapshots
from sandboxd.errors import Conflict, InvalidRequest, SandboxNotFound
from sandboxd.host import journal
from sandboxd.host.install.versions import numbers
from sandboxd.model.checkpoint import Arrived, Exported, ExportRequest, ImportSavedRequest
from sandboxd.model.reference import Reference, parse_reference

# Each takes a thread and a core, which the sandboxes need too.
_AT_ONCE = 4

#: Raises if another host has a checkpoint of that name, or a sandbox of that id.
CheckOthers = Callable[[Kind, str], Awaitable[None]]


async def no_others(kind: Kind, name: str) -> None:
    """For a host that is in no fleet."""


@dataclass(eq=False)
class Transfers:
    _backend: Backend
    _artifacts: Artifacts
    _snapshots: Snapshots
    _leases: Leases
    _checkpoints: SavedStore
    _paused: SavedStore

    def __post_init__(self) -> None:
        #: The id of a paused sandbox that has been imported.
        self.arrived: Listeners[[str]] = Listeners()
        self._turns = asyncio.Semaphore(_AT_ONCE)

    async def export_checkpoint(self, name: str, request: ExportRequest) -> Exported:
        reference, entry = parse_destination(request.reference), self._snapshots.find_checkpoint(name)
        exported = await self._export("checkpoint", self._checkpoints, name, entry, reference, request.remove)
        if request.remove and self._checkpoints.entries.get(name) is entry:
            self._checkpoints.remove(name)
        return exported

    async def export_paused(self, sandbox_id: str, request: ExportRequest) -> Exported:
        reference = parse_destination(request.reference)
        async with self._snapshots.turn(sandbox_id):
            if self._leases.describe(sandbox_id).state != "paused":
                raise Conflict(f"sandbox {sandbox_id} is running", "pause it, or export a checkpoint of it")
            entry = self._paused.entries[sandbox_id]
            exported = await self._export(
                "paused", self._paused, sandbox_id, entry, reference, request.remove
            )
            if request.remove and sandbox_id in self._leases.paused:
                reason = SandboxNotFound(f"the sandbox was exported to {exported.reference}", "import it")
                self._snapshots.end_paused(sandbox_id, reason, "destroyed")
        return exported

    async def import_saved(self, request: ImportSavedRequest, check_others: CheckOthers) -> Arrived:
        """A resend finds what the first try brought."""
        reference = parse_reference(request.reference)
        if not self._backend.capabilities.snapshots:
            raise InvalidRequest(
                f"the {self._backend.name} backend cannot import sandboxes", "use firecracker"
            )
        found = await self._artifacts.find(reference)
        kind, name = found.description.kind, request.name or found.description.name
        if kind == "paused" and request.name:
            raise InvalidRequest(f"{reference} is a paused sandbox, which keeps its id", "give no name")
        store = self._paused if kind == "paused" else self._checkpoints
        async with self._snapshots.turn(name):
            earlier = store.entries.get(name)
            if not earlier or earlier.imported_from != found.artifact.digest:
                if earlier or (kind == "paused" and name in self._leases.live):
                    raise Conflict(f"{name!r} exists already", "remove it first")
                entry = self._accept(found, request.keep_for)
                try:
                    await self._import(found, store, name, entry, check_others)
                finally:  # a caller may hang up just after it is published
                    if kind == "paused" and store.entries.get(name) is entry:
                        self._leases.add_paused(entry.info)
                        self.arrived.notify(name)
            elif request.keep_for:
                await store.keep_until(name, until := kept_until(request.keep_for))
                if kind == "paused":
                    self._leases.describe(name).kept_until = until
        if kind == "paused":
            return Arrived(sandbox=self._leases.describe(name))
        return Arrived(checkpoint=self._snapshots.describe_checkpoint(name))

    async def _export(
        self, kind: Kind, store: SavedStore, name: str, entry: Saved, reference: Reference, remove: bool
    ) -> Exported:
        async with store.reading(name, entry) as folder, self._turns:
            vmm = None if entry.info.without_memory else await self._backend.saved_by(folder)
            if remove and not self._can_read(vmm):
                raise Conflict(
                    f"{name} needs Firecracker {vmm}, so no host with {self._backend.version} imports it",
                    "export it without removing it, since only the copy here has that binary",
                )
            description = artifacts.describe(kind, name, entry, vmm)
            exported = await self._artifacts.push(reference, description, folder, only_copy=remove)
        journal.log("info", "exported", f"{name} is at {exported.reference}", sandbox_id=entry.info.id)
        return exported

    def _can_read(self, vmm: str | None) -> bool:
        """Only the series that wrote a snapshot is sure to read it."""
        return not vmm or numbers(vmm)[:2] == numbers(self._backend.version)[:2]

    def _accept(self, found: Found, keep_for: float | None) -> Saved:
        """What to store. Raises before any file is fetched, if this host could not load it."""
        entry, vmm = found.description.saved, found.description.vmm
        problem = entry.problem(self._backend.traits())
        if not problem and not self._can_read(vmm):
            problem = f"it needs the series of Firecracker {vmm}, and this host has {self._backend.version}"
        if problem:
            raise Conflict(f"{found.reference} cannot be loaded here: {problem}", "import it on such a host")
        until = kept_until(keep_for) or entry.info.kept_until
        if until and until <= time.time():
            raise Conflict(f"{found.reference} has expired", "import it with a new `keep_for`")
        info = replace(entry.info, kept_until=until)
        return replace(entry, info=info, idempotency_key=None, imported_from=found.artifact.digest)

    async def _import(
        self, found: Found, store: SavedStore, name: str, entry: Saved, check_others: CheckOthers
    ) -> None:
        await check_others(found.description.kind, name)
        async with self._turns, store.workspace() as folder:
            entry.layers = await self._artifacts.fetch(found, folder, self._imported_layer)
            if not entry.info.without_memory:
                self._backend.lend_vmm(folder)
            await check_others(found.description.kind, name)  # the fetch may have taken minutes
            await store.publish(name, entry, folder)
        journal.log("info", "imported", f"{name} came from {found.reference}", sandbox_id=entry.info.id)

    def _imported_layer(self, digest: str) -> Path | None:
        return self._checkpoints.imported_layer(digest) or self._paused.imported_layer(digest)
