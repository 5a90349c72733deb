"""A sandbox's whole life in one request."""

from sandboxd.api.routes import route
from sandboxd.engine import Engine
from sandboxd.engine.one_shot import run_once, sandbox_for
from sandboxd.model.command import ExecResult, RunRequest


@route("POST", "/v1/run")
async def run(engine: Engine, body: RunRequest) -> ExecResult:
    """Run one command in a clean sandbox without network, and destroy that. Hanging up destroys it too."""
    (lease,) = await engine.branching.create(sandbox_for(body, engine.config), 1)
    return await run_once(engine.leases, lease, body)
