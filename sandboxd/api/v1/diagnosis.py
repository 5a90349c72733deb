"""Routes that say where time went."""

import math
from typing import Annotated

from msgspec import Meta

from sandboxd.api.bodies import parse_labels
from sandboxd.api.v1.routes import Routes, at_sandbox
from sandboxd.errors import InvalidRequest
from sandboxd.model.diagnosis import Activity, Diagnosis, Latencies, Operations, Selection
from sandboxd.model.fleet import FleetDiagnosis
from sandboxd.service import Host, Sandboxes

routes = Routes()


def _selection(
    since: float | None, until: float | None, label: list[str] | None, sandbox: str | None
) -> Selection:
    if not all(math.isfinite(moment or 0) for moment in (since, until)):
        raise InvalidRequest("`since` and `until` must be finite", "give Unix time, or -N for N seconds ago")
    return Selection(since=since, until=until, labels=parse_labels(label or []), sandbox=sandbox)


@routes.add("GET", "/v1/why", at=at_sandbox)
async def why(
    host: Host,
    since: float | None = None,
    until: float | None = None,
    label: list[str] | None = None,
    sandbox: str | None = None,
    rollouts: bool = False,
) -> Diagnosis:
    """Explain the slowest operations, or rollouts. A negative moment is that many seconds ago."""
    return await host.why(_selection(since, until, label, sandbox), rollouts=rollouts)


@routes.add("GET", "/v1/fleet/why")
async def fleet_why(
    sandboxes: Sandboxes,
    since: float | None = None,
    until: float | None = None,
    label: list[str] | None = None,
    sandbox: str | None = None,
    rollouts: bool = False,
) -> FleetDiagnosis:
    """Explain each host's slowest operations, or rollouts. A negative moment is that many seconds ago."""
    return await sandboxes.fleet_why(_selection(since, until, label, sandbox), rollouts=rollouts)


@routes.add("GET", "/v1/operations", at=at_sandbox)
async def operations(
    host: Host,
    since: float | None = None,
    until: float | None = None,
    label: list[str] | None = None,
    sandbox: str | None = None,
) -> Operations:
    """List past creates and commands. A negative moment is that many seconds ago."""
    return await host.operations(_selection(since, until, label, sandbox))


@routes.add("GET", "/v1/activity")
async def activity(host: Host, seconds: Annotated[float, Meta(ge=0.01, le=3600)] = 1.0) -> Activity:
    """Watch the leased sandboxes for a while, and say how each spent the time."""
    return await host.activity(seconds)


@routes.add("GET", "/v1/latencies", at=at_sandbox)
async def latencies(host: Host, sandbox: str | None = None) -> Latencies:
    """Give the histograms of run-queue and exit latency, of each NUMA node or of one sandbox."""
    return Latencies(host.latencies(sandbox))
