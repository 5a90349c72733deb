"""From a create to its first result on a quiet host, and a clone's first Python against its second."""

import time
from statistics import median

from benchmarks.frame import Bench, Report, Row, Table, Target
from benchmarks.recycle.ways import BARE, ECHO, JAILED, OURS, SHARED, Ways, p99, spread, wait_until_quiet

_ROUNDS = 4
_OURS_EACH, _SCRIPT_EACH, _PYTHON_EACH = 25, 6, 3
_SCRIPTS = (BARE, JAILED, SHARED)
_COLUMNS = {"result": "TO FIRST RESULT MS", "spawn": "SPAWN MS", "load": "LOAD MS"}
_PYTHON = ["python3", "-c", "print(6 * 7)"]


def _ours(bench: Bench, ways: Ways) -> Row:
    bench.wait_for_probes()
    seconds, python = [], []
    for _ in range(_OURS_EACH):
        wait_until_quiet(bench)
        began = time.monotonic()
        ways.ours(ECHO)
        seconds.append(time.monotonic() - began)
    for _ in range(_PYTHON_EACH):
        wait_until_quiet(bench)
        with bench.client.create("python") as box:
            wait_until_quiet(bench)
            python.append([box.exec(_PYTHON).duration for _ in range(2)])
    return {OURS: [{"result": each} for each in seconds], "python": python}


def run(bench: Bench) -> Report:
    ways = Ways(bench)

    def take(ours: bool) -> Row:
        if ours:
            return _ours(bench, ways)
        with ways.daemon_at_rest():
            # The first of each warms the caches.
            return {way: ways.script(way, [ECHO] * (1 + _SCRIPT_EACH), 1)[1:] for way in _SCRIPTS}

    rows = bench.steps([True, False] * _ROUNDS, take)

    def milliseconds(way: str, key: str) -> list[float]:
        return sorted(1e3 * sample[key] for row in rows for sample in row.get(way, ()) if key in sample)

    lines = [
        [way, *(spread(own, 0) if (own := milliseconds(way, key)) else None for key in _COLUMNS)]
        for way in (OURS, *_SCRIPTS)
    ]
    ours = milliseconds(OURS, "result")
    gain, tail = median(milliseconds(BARE, "result")) / median(ours), p99(ours) / median(ours)
    first = [first / second for row in rows for first, second in row.get("python", ())]
    targets = [
        Target("p50 5 times faster than bare", f"{gain:.1f} times", gain >= 5),
        Target("p99 within 3 times p50", f"{tail:.1f} times, of {len(ours)}", tail <= 3),
        Target("first Python within 1.5 times the second", spread(first), median(first) <= 1.5),
    ]
    return Report([Table(["WAY", *_COLUMNS.values()], lines)], targets, rows)
