"""Routes for fork, checkpoints, pause and resume."""

from sandboxd.api.routes import route
from sandboxd.engine import Engine
from sandboxd.model.checkpoint import (
    CheckpointInfo,
    CheckpointList,
    CheckpointRequest,
    ForkRequest,
    ResumeRequest,
)
from sandboxd.model.sandbox import SandboxInfo, SandboxList


@route("POST", "/v1/sandboxes/{id}/fork")
async def fork(engine: Engine, id: str, body: ForkRequest) -> SandboxList:
    """Lease copies that go on from the sandbox's memory, processes and disk."""
    return SandboxList([lease.info for lease in await engine.branching.fork(id, body)])


@route("POST", "/v1/sandboxes/{id}/pause")
async def pause(engine: Engine, id: str) -> SandboxInfo:
    """Put a sandbox on disk, and free its CPU and memory. It stays until it is resumed or destroyed."""
    return await engine.branching.pause(id)


@route("POST", "/v1/sandboxes/{id}/resume")
async def resume(engine: Engine, id: str, body: ResumeRequest) -> SandboxInfo:
    """Bring a paused sandbox back, with a new lease."""
    return await engine.branching.resume(id, body)


@route("POST", "/v1/sandboxes/{id}/checkpoints")
async def checkpoint(engine: Engine, id: str, body: CheckpointRequest) -> CheckpointInfo:
    """Store a sandbox's state under a name, to create from. The sandbox runs on."""
    return await engine.branching.checkpoint(id, body)


@route("GET", "/v1/checkpoints")
async def list_checkpoints(engine: Engine) -> CheckpointList:
    """List the checkpoints."""
    return CheckpointList(engine.branching.checkpoints())


@route("DELETE", "/v1/checkpoints/{name}")
async def remove_checkpoint(engine: Engine, name: str) -> None:
    """Remove a checkpoint. Sandboxes that came from it run on."""
    engine.branching.remove_checkpoint(name)
