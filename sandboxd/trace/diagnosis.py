"""Why the slowest operations were slow, as pure functions. docs/tail-latency.md has the method."""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, median_low
from typing import Literal

from sandboxd.model.diagnosis import Cause, Diagnosis, Example, Operation
from sandboxd.model.units import format_duration
from sandboxd.trace.accounting import by_cause, cause_of
from sandboxd.trace.culprits import culprit_of, host_parts
from sandboxd.trace.processes import HostProcess

_SLOWEST_SHARE = 0.05
# An excess counts from this share of a typical duration, and from a millisecond.
_NOTABLE = 0.25
_LEAST_EXCESS = 0.001
# Fewer operations than this say nothing of what is typical.
_FEWEST_TO_COMPARE = 3
_EXAMPLES = 5
# Seconds from which a cause is listed among one sandbox's waits.
_LISTED = 0.05
# The most that a switch out of the guest and back is taken to cost, as a multiple of the exit's handling.
_SWITCH_COST = 3

Parts = dict[str, float]
Unit = Literal["operation", "rollout"]


@dataclass(slots=True)
class _Item:
    """An operation or a rollout. Items of one `kind` are expected to take about as long."""

    kind: Hashable
    duration: float
    parts: Parts
    operations: Sequence[Operation]


@dataclass(frozen=True)
class _Typical:
    parts: Parts
    duration: float
    from_others: bool
    #: Whether even typical items lost much to the host. That time is left out of `parts`.
    host_delayed: bool


def diagnose(
    selected: Sequence[Operation], others: Sequence[Operation] = (), *, rollouts: bool = False
) -> Diagnosis:
    """`others` ran before or beside the selected ones, and can show what is typical."""
    unit: Unit = "rollout" if rollouts else "operation"
    if not selected:
        return Diagnosis(verdict="none", summary="The history has no operation that matches.", unit=unit)
    if rollouts:
        inside = {operation.sandbox for operation in selected}
        items = _rollouts(selected)
        references = _rollouts(operation for operation in others if operation.sandbox not in inside)
    else:
        items, references = _operations(selected), _operations(others)
    kinds, outside = _by_kind(items), _by_kind(references)
    # The others may be another workload under the same name, so the selection is asked first.
    few = {kind: outside[kind] for kind, own in kinds.items() if len(own) < _FEWEST_TO_COMPARE}
    for peers in (few, outside):
        typical = {kind: _typical(own, peers.get(kind, [])) for kind, own in kinds.items()}
        by_excess = sorted(items, key=lambda item: typical[item.kind].duration - item.duration)
        diagnosis = _compare(unit, by_excess, typical)
        if diagnosis.verdict != "none":
            return diagnosis
    # With no excess to rank by, the slowest are simply the longest.
    plain = _compare(unit, sorted(items, key=lambda item: -item.duration), typical)
    plain.verdict, plain.summary = diagnosis.verdict, diagnosis.summary
    return plain


def _compare(unit: Unit, items: Sequence[_Item], typical: Mapping[Hashable, _Typical]) -> Diagnosis:
    """The first of `items` are taken as the slowest."""
    selected = [operation for item in items for operation in item.operations]
    count = max(math.ceil(len(items) * _SLOWEST_SHARE), min(3, len(items) // 4))
    slowest = items[:count]
    peers = [typical[item.kind] for item in slowest]
    slow, usual = _mean(item.parts for item in slowest), _mean(peer.parts for peer in peers)
    notes = _notes(selected, peers)
    if switching := _switching(slowest, slow, usual):
        slow["guest"] -= switching
        slow["kvm_exit"] += switching
        notes.append(
            f"An estimated {format_duration(switching)} of guest time is counted as exits' switching."
        )
    durations = sorted(item.duration for item in items)
    diagnosis = Diagnosis(
        verdict="none",
        summary="",
        unit=unit,
        count=len(items),
        since=min(operation.start for operation in selected),
        until=max(operation.start + operation.duration for operation in selected),
        p50=median_low(durations),
        p99=durations[math.ceil(len(durations) * 0.99) - 1],
        slow_count=count,
        slow=fmean(item.duration for item in slowest),
        slow_are_longest=min(item.duration for item in slowest) >= durations[-count],
        typical=fmean(peer.duration for peer in peers),
        baseline="others" if 2 * sum(peer.from_others for peer in peers) > count else "selection",
        causes=_rank(slowest, slow, usual),
        slowest=[_example(item, typical[item.kind]) for item in slowest[:_EXAMPLES]],
        notes=notes,
    )
    # A create that takes 5 ms instead of 1 is no tail among commands of a second.
    work = [typical[item.kind].duration for item in items if item.operations[-1].kind == "command"]
    scale = max(diagnosis.typical or 0.0, median_low(work) if work else 0.0)
    _set_verdict(diagnosis, max(_NOTABLE * scale, _LEAST_EXCESS))
    return diagnosis


def _operations(operations: Iterable[Operation]) -> list[_Item]:
    return [
        _Item((op.kind, op.template, op.program, op.first_after, op.partial), op.duration, op.parts, (op,))
        for op in operations
    ]


def _rollouts(operations: Iterable[Operation]) -> list[_Item]:
    """A rollout is a sandbox's create and commands. The time between them is not counted."""
    sandboxes: dict[Hashable, list[Operation]] = defaultdict(list)
    for operation in operations:
        sandboxes[operation.sandbox or operation.start].append(operation)
    items = []
    for own in sandboxes.values():
        parts = _sum(operation.parts for operation in own)
        program = next((operation.program for operation in own if operation.kind == "command"), None)
        kind = (own[0].template, own[0].kind, program, any(operation.partial for operation in own))
        items.append(_Item(kind, sum(operation.duration for operation in own), parts, own))
    return items


def _by_kind(items: Iterable[_Item]) -> dict[Hashable, list[_Item]]:
    kinds: dict[Hashable, list[_Item]] = defaultdict(list)
    for item in items:
        kinds[item.kind].append(item)
    return kinds


def _sum(all_parts: Iterable[Mapping[str, float]]) -> Parts:
    total: Parts = {}
    for parts in all_parts:
        for part, seconds in parts.items():
            total[part] = total.get(part, 0.0) + seconds
    return total


def _mean(all_parts: Iterable[Mapping[str, float]]) -> Parts:
    listed = list(all_parts)
    return {part: seconds / len(listed) for part, seconds in _sum(listed).items()}


def _second_quarter(items: Sequence[_Item]) -> Parts:
    """The mean of the items just below the median, which is typical even where half of all were slow."""
    ordered = sorted(items, key=lambda item: item.duration)
    return _mean(item.parts for item in ordered[len(ordered) // 4 : (len(ordered) + 1) // 2])


def _typical(own: Sequence[_Item], others: Sequence[_Item]) -> _Typical:
    parts, from_others = _second_quarter(own), False
    if len(others) >= _FEWEST_TO_COMPARE:
        theirs = _second_quarter(others)
        if sum(theirs.values()) < (1 - _NOTABLE) * sum(parts.values()):
            parts, from_others = theirs, True
    # Dispatch is the price of any command, and most of a very short one.
    waits = host_parts(parts).keys() - {"dispatch"}
    lost = sum(parts[part] for part in waits)
    host_delayed = lost > max(_NOTABLE * sum(parts.values()), 10 * _LEAST_EXCESS)
    if host_delayed:
        parts = {part: seconds for part, seconds in parts.items() if part not in waits}
    return _Typical(parts, sum(parts.values()), from_others, host_delayed)


def _switching(slowest: Sequence[_Item], slow: Parts, typical: Parts) -> float:
    """The CPU's switch out of the guest and back lies inside `guest`, and with many exits is most of it."""
    exit_seconds = sum(
        op.parts.get("kvm_exit", 0.0) for item in slowest for op in item.operations if op.exit_reason
    )
    handling = exit_seconds / len(slowest) - typical.get("kvm_exit", 0.0)
    return max(0.0, min(slow.get("guest", 0.0) - typical.get("guest", 0.0), _SWITCH_COST * handling))


def _rank(slowest: Sequence[_Item], slow: Parts, typical: Parts) -> list[Cause]:
    processes: dict[HostProcess, float] = defaultdict(float)
    exits: dict[str, float] = defaultdict(float)
    for operation in (operation for item in slowest for operation in item.operations):
        if operation.process:
            processes[HostProcess.of(operation)] += operation.parts.get("run_queue/process", 0.0)
        if operation.exit_reason:
            exits[operation.exit_reason] += operation.parts.get("kvm_exit", 0.0)
    typical_causes, slow_causes = by_cause(typical), by_cause(slow)
    excesses = {cause: seconds - typical_causes.get(cause, 0.0) for cause, seconds in slow_causes.items()}
    excesses = {cause: excess for cause, excess in excesses.items() if excess > 1e-6}
    causes = []
    for cause in sorted(excesses, key=excesses.__getitem__, reverse=True):
        part = _largest({p: s - typical.get(p, 0.0) for p, s in slow.items() if cause_of(p) == cause})
        culprit = culprit_of(part, _worst_process(processes), _largest(exits))
        causes.append(
            Cause(
                cause=cause,
                side=culprit.side,
                slow=slow_causes[cause],
                typical=typical_causes.get(cause, 0.0),
                excess=excesses[cause],
                share=excesses[cause] / sum(excesses.values()),
                culprit=culprit.name,
                advice=culprit.advice,
            )
        )
    return causes


def _worst_process(held: Mapping[HostProcess, float]) -> HostProcess | None:
    """Processes of one name count together, as a build's compilers do. One with a pid stands for them."""
    name = _largest(_sum({process.name: seconds} for process, seconds in held.items()))
    named = (process for process in held if process.name == name)
    return max(named, key=lambda process: (bool(process.pid), held[process]), default=None)


def _largest(amounts: Mapping[str, float]) -> str:
    return max(amounts, key=amounts.__getitem__, default="")


def _example(item: _Item, typical: _Typical) -> Example:
    first, usual = item.operations[0], by_cause(typical.parts)
    what = first.program or first.kind if len(item.operations) == 1 else f"{len(item.operations)} operations"
    cause = _largest({c: seconds - usual.get(c, 0.0) for c, seconds in by_cause(item.parts).items()})
    if cause == "guest" and _switching([item], item.parts, typical.parts):
        cause = "kvm_exit"
    return Example(sandbox=first.sandbox, what=what, start=first.start, duration=item.duration, cause=cause)


def _set_verdict(diagnosis: Diagnosis, notable: float) -> None:
    causes = diagnosis.causes
    if not causes or causes[0].excess < notable:
        diagnosis.summary = f"Nothing stands out: no cause adds more than {format_duration(notable)}."
        return
    first = causes[0]
    diagnosis.verdict = first.side
    finding = f"{first.share:.0%} of the excess is {first.cause} ({first.culprit})."
    host = sum(cause.excess for cause in causes if cause.side == "host")
    also = f" The host added {format_duration(host)} as well." if host >= notable else ""
    if first.side == "host":
        diagnosis.summary = f"The host is the cause: {finding}"
    elif first.side == "workload":
        opening = "Mostly" if also else "The host is innocent, and"
        diagnosis.summary = f"{opening} the workload itself is slow: {finding}{also}"
    else:
        diagnosis.summary = f"The cause is unknown: {finding}{also}"


def _notes(selected: Sequence[Operation], peers: Sequence[_Typical]) -> list[str]:
    outcomes = Counter(operation.outcome for operation in selected)
    counted = (
        (sum(operation.partial for operation in selected), "have only partial timing"),
        (sum(operation.overlapped for operation in selected), "overlapped with others in one sandbox"),
        (outcomes["timed_out"], "timed out"),
        (outcomes["failed"], "ended without a result"),
    )
    notes = [f"{number} of {len(selected)} operations {what}." for number, what in counted if number]
    if len(selected) > 1 and len({operation.sandbox for operation in selected}) == 1:
        waits = Counter(by_cause(host_parts(_sum(operation.parts for operation in selected))))
        listed = [f"{cause} {format_duration(it)}" for cause, it in waits.most_common() if it >= _LISTED]
        if listed:
            notes.append(f"The host's part in all {len(selected)} operations: {', '.join(listed)}.")
    if any(peer.host_delayed for peer in peers):
        notes.append("Even typical ones waited long for the host, so all such waiting counts as excess.")
    return notes
