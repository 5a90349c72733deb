"""Pick operations out of the history, within bounds on memory and on the event loop's time."""

import math
import time
import zlib
from collections.abc import Sequence

from sandboxd.errors import InvalidRequest
from sandboxd.model.diagnosis import Operation, Operations, Selection
from sandboxd.trace.history import History

MOST_SELECTED = 20_000
_MOST_OTHERS = 5_000
_OTHERS_SECONDS = 3600.0


def _moment(value: float | None, default: float, now: float) -> float:
    return default if value is None else now + value if value < 0 else value


async def select(history: History, selection: Selection, most: int = MOST_SELECTED) -> Operations:
    """Past `most` operations, half of the sandboxes are dropped at a time, so that rollouts stay whole."""
    now = time.time()
    since, until = _moment(selection.since, 0.0, now), _moment(selection.until, math.inf, now)
    if since > until:
        raise InvalidRequest("`since` is later than `until`", "give an earlier --since")
    labels, sandbox = selection.labels.items(), selection.sandbox
    words = [*selection.labels, *selection.labels.values(), sandbox or ""]
    found: list[Operation] = []
    sampled = 1
    async for operations in history.read(await history.frames(since, until), words):
        found += [
            operation
            for operation in operations
            if operation.start <= until
            and operation.start + operation.duration >= since
            and labels <= operation.labels.items()
            and sandbox in (None, operation.sandbox)
            and (sampled == 1 or _sample_hash(operation) % sampled == 0)
        ]
        while len(found) > most:
            half = [operation for operation in found if _sample_hash(operation) % (2 * sampled) == 0]
            if len({operation.sandbox for operation in half}) > 1 and sampled < 1 << 16:
                found, sampled = half, 2 * sampled
            else:  # with a few long-lived sandboxes, keep their latest operations
                del found[:-most]
    return Operations(operations=sorted(found, key=lambda operation: operation.start), sampled=sampled)


def _sample_hash(operation: Operation) -> int:
    return zlib.crc32((operation.sandbox or repr(operation.start)).encode())


async def others(history: History, selected: Sequence[Operation]) -> list[Operation]:
    """What else ran meanwhile and in the hour before: all of it, or stretches spread evenly over it."""
    if not selected:
        return []
    since, until = selected[0].start - _OTHERS_SECONDS, selected[-1].start
    frames = await history.frames(since, until)
    step = math.ceil(sum(frame.count for frame in frames) / _MOST_OTHERS) or 1
    # Neighbouring frames go together, since a rollout spans several.
    frames = [frame for i, frame in enumerate(frames) if i // 4 % step == 0]
    taken = {(operation.sandbox, operation.start) for operation in selected}
    return [
        operation
        async for operations in history.read(frames)
        for operation in operations
        if since <= operation.start <= until and (operation.sandbox, operation.start) not in taken
    ]
