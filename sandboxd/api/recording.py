"""Routes for recording episodes."""

from sandboxd.api.routes import route
from sandboxd.engine import Engine
from sandboxd.model.recording import Recorded, RecordRequest


@route("PUT", "/v1/admin/recordings/{id}", "admin")
async def record(engine: Engine, id: str, body: RecordRequest) -> Recorded:
    """Start or go on recording commands and written files, and collect the finished episodes."""
    return engine.leases.recorder.collect(id, body)


@route("DELETE", "/v1/admin/recordings/{id}", "admin")
async def stop_recording(engine: Engine, id: str) -> None:
    """Stop recording, and drop what was not collected."""
    engine.leases.recorder.stop(id)
