"""Operations in the Trace Event format, which Perfetto and chrome://tracing open."""

from collections import defaultdict
from collections.abc import Sequence
from datetime import UTC, datetime

from sandboxd.model.diagnosis import Operation

Event = dict[str, object]


def timeline(operations: Sequence[Operation]) -> dict[str, object]:
    """A group for each node and a track for each sandbox, with more where its commands overlap.

    Under an operation lie the totals of its parts, longest first: their order is not one of time.
    """
    origin = min(operation.start for operation in operations)
    events: list[Event] = []
    tracks: dict[tuple[int, str], list[int]] = defaultdict(list)
    free_from: dict[int, int] = {}
    groups: dict[int, str] = {}
    for operation in sorted(operations, key=lambda operation: operation.start):
        start, duration = round((operation.start - origin) * 1e6), round(operation.duration * 1e6)
        group = 1 if operation.node is None else operation.node + 2
        groups[group] = "no node" if operation.node is None else f"node {operation.node}"
        own = tracks[group, operation.sandbox]
        track = next((track for track in own if free_from[track] <= start), None)
        if track is None:
            # Perfetto takes a thread whose id is a process's for that process's main thread.
            track = 10_000 + len(free_from)
            own.append(track)
            events.append(_name("thread_name", group, track, operation.sandbox or "failed creates"))
        free_from[track] = start + duration
        events += _slices(operation, {"ph": "X", "pid": group, "tid": track}, start, duration)
    events += [_name("process_name", group, 0, name) for group, name in groups.items()]
    began = datetime.fromtimestamp(origin, UTC).isoformat()
    return {"traceEvents": events, "displayTimeUnit": "ms", "otherData": {"version": 1, "began": began}}


def _name(kind: str, group: int, track: int, name: str) -> Event:
    return {"ph": "M", "name": kind, "pid": group, "tid": track, "args": {"name": name}}


def _slices(operation: Operation, place: Event, start: int, duration: int) -> list[Event]:
    facts = ("template", "labels", "stages", "process", "exit_reason", "outcome", "partial", "overlapped")
    details = {name: getattr(operation, name) for name in facts if getattr(operation, name)}
    name = operation.program or operation.kind
    slices = [{**place, "cat": operation.kind, "name": name, "ts": start, "dur": duration, "args": details}]
    end = start + duration
    for part, seconds in sorted(operation.parts.items(), key=lambda item: -item[1]):
        if (length := min(round(seconds * 1e6), end - start)) > 0:
            slices.append({**place, "cat": "total", "name": part, "ts": start, "dur": length})
            start += length
    return slices
