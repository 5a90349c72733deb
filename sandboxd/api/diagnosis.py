"""Routes that say where time went."""

import math
from typing import Annotated

from msgspec import Meta

from sandboxd.api.routes import parse_labels, route
from sandboxd.engine import Engine
from sandboxd.errors import InvalidRequest
from sandboxd.model.diagnosis import Activity, Diagnosis, Latencies, Operations, Selection


def _selection(
    since: float | None, until: float | None, label: list[str] | None, sandbox: str | None
) -> Selection:
    if not all(math.isfinite(moment or 0) for moment in (since, until)):
        raise InvalidRequest("`since` and `until` must be finite", "give Unix time, or -N for N seconds ago")
    return Selection(since=since, until=until, labels=parse_labels(label or []), sandbox=sandbox)


@route("GET", "/v1/why")
async def why(
    engine: Engine,
    since: float | None = None,
    until: float | None = None,
    label: list[str] | None = None,
    sandbox: str | None = None,
    rollouts: bool = False,
) -> Diagnosis:
    """Explain the slowest operations, or rollouts. A negative moment is that many seconds ago."""
    return await engine.observer.why(_selection(since, until, label, sandbox), rollouts=rollouts)


@route("GET", "/v1/operations")
async def operations(
    engine: Engine,
    since: float | None = None,
    until: float | None = None,
    label: list[str] | None = None,
    sandbox: str | None = None,
) -> Operations:
    """List past creates and commands. A negative moment is that many seconds ago."""
    return await engine.observer.operations(_selection(since, until, label, sandbox))


@route("GET", "/v1/activity")
async def activity(engine: Engine, seconds: Annotated[float, Meta(ge=0.01, le=3600)] = 1.0) -> Activity:
    """Watch the leased sandboxes for a while, and say how each spent the time."""
    return await engine.observer.activity(seconds)


@route("GET", "/v1/latencies")
async def latencies(engine: Engine, sandbox: str | None = None) -> Latencies:
    """Give the histograms of run-queue and exit latency, of each node or of one sandbox."""
    return Latencies(engine.observer.latencies(sandbox))
