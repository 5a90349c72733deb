"""Routes for fork, checkpoints, pause and resume."""

from sandboxd.api.v1.routes import Routes
from sandboxd.model.checkpoint import (
    Arrived,
    CheckpointInfo,
    CheckpointList,
    CheckpointRequest,
    Exported,
    ExportRequest,
    ForkRequest,
    ImportSavedRequest,
    ResumeRequest,
    SavedHere,
)
from sandboxd.model.sandbox import SandboxInfo, SandboxList, Seconds
from sandboxd.service import Sandbox, Sandboxes

routes = Routes()


@routes.add("POST", "/v1/sandboxes/{id}/fork", waits_for="room")
async def fork(box: Sandbox, body: ForkRequest) -> SandboxList:
    """Lease copies that go on from the sandbox's memory, processes and disk."""
    return SandboxList(await box.fork(body))


@routes.add("POST", "/v1/sandboxes/{id}/pause")
async def pause(box: Sandbox, memory: bool = True, keep_for: Seconds | None = None) -> SandboxInfo:
    """Put a sandbox on disk, and free its CPU and memory. It stays until it is resumed or destroyed.

    Without `memory`, only its files are kept. After `keep_for` seconds it is destroyed.
    """
    return await box.pause(memory, keep_for)


@routes.add("POST", "/v1/sandboxes/{id}/resume")
async def resume(box: Sandbox, body: ResumeRequest) -> SandboxInfo:
    """Bring a paused sandbox back, with a new lease."""
    return await box.resume(body)


@routes.add("POST", "/v1/sandboxes/{id}/checkpoints")
async def checkpoint(sandboxes: Sandboxes, id: str, body: CheckpointRequest) -> CheckpointInfo:
    """Store a sandbox's state under a name, to create from. The sandbox runs on."""
    return await sandboxes.checkpoint(id, body)


@routes.add("GET", "/v1/checkpoints")
async def list_checkpoints(sandboxes: Sandboxes) -> CheckpointList:
    """List the checkpoints."""
    return CheckpointList(await sandboxes.checkpoints())


@routes.add("DELETE", "/v1/checkpoints/{name}")
async def remove_checkpoint(sandboxes: Sandboxes, name: str) -> None:
    """Remove a checkpoint. Sandboxes that came from it run on."""
    await sandboxes.remove_checkpoint(name)


@routes.add("POST", "/v1/checkpoints/{name}/export", "admin")
async def export_checkpoint(sandboxes: Sandboxes, name: str, body: ExportRequest) -> Exported:
    """Push a checkpoint to a registry, with its image's layers."""
    return await sandboxes.export_checkpoint(name, body)


@routes.add("POST", "/v1/sandboxes/{id}/export", "admin")
async def export_paused(sandboxes: Sandboxes, id: str, body: ExportRequest) -> Exported:
    """Push a paused sandbox to a registry, with its image's layers."""
    return await sandboxes.export_paused(id, body)


@routes.add("POST", "/v1/admin/saved", "admin")
async def import_saved(sandboxes: Sandboxes, body: ImportSavedRequest) -> Arrived:
    """Bring an exported checkpoint or paused sandbox to the host that was asked."""
    return await sandboxes.import_saved(body)


@routes.add("GET", "/v1/admin/saved", "admin")
async def saved_here(sandboxes: Sandboxes) -> SavedHere:
    """List what only the host that was asked has on disk."""
    return SavedHere(
        checkpoints=[info.name for info in await sandboxes.here.checkpoints()],
        paused=[info.id for info in await sandboxes.here.describe_all({}) if info.state == "paused"],
    )
