"""A sandbox that is leased for one command."""

import asyncio

from sandboxd.config import Config
from sandboxd.engine.commands.deadline import Deadline
from sandboxd.engine.launches import argv_of
from sandboxd.engine.sandbox import LocalSandbox
from sandboxd.errors import LimitExceeded
from sandboxd.guestlink.wire import MAX_REQUEST
from sandboxd.model.command import ExecResult, RunRequest
from sandboxd.model.sandbox import CreateRequest
from sandboxd.model.units import format_size
from sandboxd.service import Sandbox, Sink


def sandbox_for(run: RunRequest, config: Config) -> CreateRequest:
    # Characters, so it is a lower bound. The exact check needs the sandbox's own environment.
    if sum(map(len, (*argv_of(run.command), *run.env, *run.env.values()))) > MAX_REQUEST:
        raise LimitExceeded(
            f"the arguments and environment take more than {format_size(MAX_REQUEST)}",
            "pass data through stdin",
        )
    deadline = Deadline.of(run.timeout or config.commands.timeout, config.commands.max_host_delay)
    # Nobody renews this lease. It runs out only if the daemon dies and the caller never comes back.
    return CreateRequest(
        template=run.template,
        image=run.image,
        labels=run.labels,
        ttl=deadline.backstop + config.leases.ttl,
        idempotency_key=run.id,
        vcpus=run.vcpus,
        memory=run.memory,
        disk=run.disk,
    )


class _Attempts:
    """The requests that share a sandbox. A resend may join before the first is seen to have hung up."""

    def __init__(self, _: Sandbox) -> None:
        self.count = 0


async def run_once(box: LocalSandbox, run: RunRequest, sink: Sink | None = None) -> ExecResult:
    def leave() -> None:
        attempts.count -= 1
        if not attempts.count:
            box.destroy()

    attempts = box.state(_Attempts)
    attempts.count += 1
    try:
        result = await box.run(run, sink)
    except BaseException:
        leave()
        raise
    asyncio.get_running_loop().call_soon(leave)  # after the reply has gone out
    return result
