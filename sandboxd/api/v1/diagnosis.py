"""Routes that say where time went."""

import math
from typing import Annotated

from msgspec import Meta, Struct

from sandboxd.api.bodies import parse_labels
from sandboxd.api.v1.routes import Routes, at_sandbox
from sandboxd.errors import InvalidRequest
from sandboxd.model.diagnosis import Activity, Diagnosis, Latencies, Operations, Selection
from sandboxd.model.fleet import FleetDiagnosis
from sandboxd.service import Host, Sandboxes

routes = Routes()


class Select(Struct):
    since: float | None = None
    until: float | None = None
    label: list[str] | None = None
    sandbox: str | None = None

    def selection(self) -> Selection:
        if not all(math.isfinite(moment or 0) for moment in (self.since, self.until)):
            raise InvalidRequest(
                "`since` and `until` must be finite", "give Unix time, or -N for N seconds ago"
            )
        labels = parse_labels(self.label or [])
        return Selection(since=self.since, until=self.until, labels=labels, sandbox=self.sandbox)


@routes.add("GET", "/v1/why", at=at_sandbox)
async def why(host: Host, query: Select, rollouts: bool = False) -> Diagnosis:
    """Explain the slowest operations, or rollouts. A negative moment is that many seconds ago."""
    return await host.why(query.selection(), rollouts)


@routes.add("GET", "/v1/fleet/why")
async def fleet_why(sandboxes: Sandboxes, query: Select, rollouts: bool = False) -> FleetDiagnosis:
    """Explain each host's slowest operations, or rollouts. A negative moment is that many seconds ago."""
    return await sandboxes.fleet_why(query.selection(), rollouts)


@routes.add("GET", "/v1/operations", at=at_sandbox)
async def operations(host: Host, query: Select) -> Operations:
    """List past creates and commands. A negative moment is that many seconds ago."""
    return await host.operations(query.selection())


@routes.add("GET", "/v1/activity")
async def activity(host: Host, seconds: Annotated[float, Meta(ge=0.01, le=3600)] = 1.0) -> Activity:
    """Watch the leased sandboxes for a while, and say how each spent the time."""
    return await host.activity(seconds)


@routes.add("GET", "/v1/latencies", at=at_sandbox)
async def latencies(host: Host, sandbox: str | None = None) -> Latencies:
    """Give the histograms of run-queue and exit latency, of each NUMA node or of one sandbox."""
    return Latencies(host.latencies(sandbox))
