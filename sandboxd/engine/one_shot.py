"""A sandbox that is leased for one command."""

import asyncio

from sandboxd.config import Config
from sandboxd.engine.commands.command import crashed_result
from sandboxd.engine.commands.deadline import Deadline
from sandboxd.engine.leases.lease import Lease
from sandboxd.engine.leases.table import Leases
from sandboxd.errors import SandboxCrashed
from sandboxd.model.command import ExecResult, RunRequest
from sandboxd.model.sandbox import CreateRequest


def sandbox_for(run: RunRequest, config: Config) -> CreateRequest:
    deadline = Deadline.of(run.timeout or config.commands.timeout, config.commands.max_host_delay)
    # Nobody renews this lease. It runs out only if the daemon dies and the caller never comes back.
    return CreateRequest(
        template=run.template,
        image=run.image,
        labels=run.labels,
        ttl=deadline.backstop + config.leases.ttl,
        idempotency_key=run.id,
    )


async def run_once(leases: Leases, lease: Lease, run: RunRequest) -> ExecResult:
    try:
        result = await lease.commands.run(run)
    except SandboxCrashed:
        result = crashed_result()
    except BaseException:
        leases.destroy(lease.id)
        raise
    # After the reply has gone out.
    asyncio.get_running_loop().call_soon(leases.destroy, lease.id)
    return result
