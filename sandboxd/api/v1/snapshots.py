"""Routes for fork, checkpoints, pause and resume."""

from sandboxd.api.v1.routes import Routes
from sandboxd.model.checkpoint import (
    CheckpointInfo,
    CheckpointList,
    CheckpointRequest,
    ForkRequest,
    ResumeRequest,
)
from sandboxd.model.sandbox import SandboxInfo, SandboxList
from sandboxd.service import Sandbox, Sandboxes

routes = Routes()


@routes.add("POST", "/v1/sandboxes/{id}/fork", waits_for="room")
async def fork(box: Sandbox, body: ForkRequest) -> SandboxList:
    """Lease copies that go on from the sandbox's memory, processes and disk."""
    return SandboxList(await box.fork(body))


@routes.add("POST", "/v1/sandboxes/{id}/pause")
async def pause(box: Sandbox, memory: bool = True) -> SandboxInfo:
    """Put a sandbox on disk, and free its CPU and memory. It stays until it is resumed or destroyed.

    Without `memory`, only its files are kept.
    """
    return await box.pause(memory)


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
