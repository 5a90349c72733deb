"""The requests that ask where time went."""

from typing import TypedDict

from sandboxd.client.calls import Call, Labels, target
from sandboxd.model.diagnosis import Activity, Diagnosis, Latencies, Operations
from sandboxd.model.fleet import FleetDiagnosis


class Select(TypedDict, total=False):
    #: Unix time, or if negative, that many seconds ago. Without them, the whole history is searched.
    since: float | None
    until: float | None
    labels: Labels | None
    sandbox: str | None


def _target(path: str, select: Select, **query: object) -> str:
    return target(path, select.get("labels"), **{**select, "labels": None}, **query)


def why(rollouts: bool, select: Select) -> Call[Diagnosis]:
    return Call("GET", _target("/v1/why", select, rollouts="true" if rollouts else None), Diagnosis)


def fleet_why(rollouts: bool, select: Select) -> Call[FleetDiagnosis]:
    return Call(
        "GET", _target("/v1/fleet/why", select, rollouts="true" if rollouts else None), FleetDiagnosis
    )


def operations(select: Select) -> Call[Operations]:
    return Call("GET", _target("/v1/operations", select), Operations)


def activity(seconds: float) -> Call[Activity]:
    return Call("GET", target("/v1/activity", seconds=seconds), Activity)


def latencies(sandbox_id: str | None) -> Call[Latencies]:
    return Call("GET", target("/v1/latencies", sandbox=sandbox_id), Latencies)
