"""A sandbox's whole life in one request."""

from sandboxd.api.routes import route
from sandboxd.engine import Engine
from sandboxd.engine.command import crashed_result
from sandboxd.engine.deadline import Deadline
from sandboxd.errors import SandboxCrashed
from sandboxd.model.command import ExecResult, RunRequest
from sandboxd.model.sandbox import CreateRequest


@route("POST", "/v1/run")
async def run(engine: Engine, body: RunRequest) -> ExecResult:
    """Run one command in a clean sandbox without network, and destroy that. Hanging up destroys it too."""
    config = engine.config
    deadline = Deadline.of(body.timeout or config.commands.timeout, config.commands.max_host_delay)
    # Nobody renews this lease. It runs out only if the daemon dies and the caller never comes back.
    request = CreateRequest(
        template=body.template,
        image=body.image,
        labels=body.labels,
        ttl=deadline.backstop + config.leases.ttl,
        idempotency_key=body.id,
    )
    (lease,) = await engine.branching.create(request, 1)
    try:
        return await lease.commands.run(body)
    except SandboxCrashed:
        return crashed_result()
    finally:
        engine.leases.destroy(lease.id)
