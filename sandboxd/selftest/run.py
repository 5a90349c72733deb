"""Runs every check, and makes the report."""

import time
from collections.abc import Callable
from typing import Literal

from msgspec import Struct

from sandboxd.client.sync import Client
from sandboxd.config import Config
from sandboxd.errors import Conflict, HostError, SandboxdError
from sandboxd.host.install.doctor import Finding, examine
from sandboxd.selftest import bare, delay, network, sandboxes
from sandboxd.selftest.trial import Failed, Skipped, Trial

_CHECKS: dict[str, Callable[[Trial], str]] = {
    "NUMA nodes": sandboxes.cycle_on_each_node,
    "fork": sandboxes.fork,
    "network policy": network.policy,
    "fair time-out": delay.fair_timeout,
    "probes": delay.named_by_probes,
    "beside bare": bare.time_cycles,
}


class Check(Struct):
    name: str
    outcome: Literal["passed", "failed", "skipped"]
    found: str
    seconds: float


class Report(Struct, kw_only=True):
    """Made to be sent to others, so it has no token and no host name."""

    version: int = 1
    at: float
    sandboxd: str
    firecracker: str
    kernel: str
    cpu_model: str
    cpus: int
    memory: int
    virtualisation: str
    placement: str
    checks: list[Check]
    #: Seconds of each timed cycle, by what was timed.
    samples: dict[str, list[float]]
    doctor: list[Finding]


def selftest(client: Client, config: Config, progress: Callable[[Check], None]) -> Report:
    status = client.status()
    if status.backend != "firecracker":
        raise HostError(f"selftest checks microVMs, and the backend is {status.backend}", "use firecracker")
    if status.leased or status.draining:
        raise Conflict(
            "the host is draining" if status.draining else f"{status.leased} sandboxes are leased",
            "selftest takes a CPU away from sandboxes, so run it on an idle host that admits them",
        )
    trial, checks = Trial(client, config), []
    for name, check in _CHECKS.items():
        checks.append(_run(name, check, trial))
        progress(checks[-1])
    return Report(
        at=time.time(),
        sandboxd=status.version,
        firecracker=status.backend_version,
        kernel=status.host.kernel,
        cpu_model=status.host.cpu_model,
        cpus=status.host.cpus,
        memory=status.host.memory,
        virtualisation=status.host.virtualisation,
        placement=status.placement,
        checks=checks,
        samples=trial.samples,
        doctor=examine(config),
    )


def _run(name: str, check: Callable[[Trial], str], trial: Trial) -> Check:
    began = time.monotonic()
    try:
        return Check(name, "passed", check(trial), time.monotonic() - began)
    except Skipped as reason:
        return Check(name, "skipped", str(reason), time.monotonic() - began)
    except (Failed, SandboxdError, OSError) as error:
        return Check(name, "failed", str(error), time.monotonic() - began)
