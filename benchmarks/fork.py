"""Eight children of a sandbox that has done ten seconds of CPU-bound set-up: by fork, and by replay.

Each way is timed from its first request until every child has given its first result, with a full pool.
"""

import statistics
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks.frame import Bench, Report, Row, Table, Target
from sandboxd import HostError, Sandbox
from sandboxd.model.units import MIB

_CHILDREN = 8
_SET_UP_SECONDS = 10
_REPEATS = 3
_SET_UP = "import sys; open('state', 'w').write(str(sum(i * i for i in range(int(sys.argv[1])))))"


def _set_up(box: Sandbox, rounds: int) -> float:
    return box.exec(["python3", "-c", _SET_UP, str(rounds)]).duration


def _first_result(box: Sandbox, rounds: int) -> None:
    if box.exec(["cat", "state"]).stdout != b"%d" % ((rounds - 1) * rounds * (2 * rounds - 1) // 6):
        raise HostError(f"{box.id} lacks the set-up's state")


def _calibrate(box: Sandbox) -> int:
    rounds = 100_000
    _set_up(box, 1)
    start_up = _set_up(box, 1)
    while (seconds := _set_up(box, rounds) - start_up) < _SET_UP_SECONDS / 5:
        rounds *= 2
    return int(rounds * (_SET_UP_SECONDS - start_up) / seconds)


def _repeat(bench: Bench) -> Row:
    def replay(box: Sandbox) -> None:
        _set_up(box, rounds)
        _first_result(box, rounds)

    with ThreadPoolExecutor(_CHILDREN) as threads:
        with bench.client.create("python") as parent:
            bench.wait_for_pool()
            rounds = _calibrate(parent)
            row: Row = {"set-up": _set_up(parent, rounds)}
            began = time.monotonic()
            with parent.fork(_CHILDREN) as children:
                list(threads.map(lambda child: _first_result(child, rounds), children))
                row["fork"] = time.monotonic() - began
                uses = [bench.client.memory(child.id) for child in children]
            _first_result(parent, rounds)
        row["pause"] = children[0].info.stages["capture"]
        row["pss"] = statistics.mean(use.pss for use in uses) / MIB
        row["private"] = statistics.mean(use.private for use in uses) / MIB
        bench.wait_for_pool()
        began = time.monotonic()
        with bench.client.create_group("python", _CHILDREN) as fresh:
            list(threads.map(replay, fresh))
            row["replay"] = time.monotonic() - began
    row["ratio"] = row["replay"] / row["fork"]
    return row


def run(bench: Bench) -> Report:
    rows = bench.steps(range(_REPEATS), lambda _: _repeat(bench))
    names = {
        "set-up": "the set-up alone, s",
        "replay": "replay in eight, s",
        "fork": "fork eight, s",
        "pause": "the parent's pause, s",
        "pss": "a child's PSS, MiB",
        "private": "a child's private memory, MiB",
        "ratio": "replay / fork",
    }
    table = [
        [name, *(f"{pick([row[key] for row in rows]):.1f}" for pick in (statistics.median, min, max))]
        for key, name in names.items()
    ]
    ratio = statistics.median(row["ratio"] for row in rows)
    return Report(
        [Table(["", "MEDIAN", "LEAST", "MOST"], table)],
        [Target("fork is at least 3 times faster than replay", f"{ratio:.1f} times", ratio >= 3)],
        rows,
    )
