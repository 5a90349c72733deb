"""From a create to its first result on a quiet host, and a clone's first Python against its second."""

import time
from statistics import median

from benchmarks.frame import Bench, Report, Row, Table, Target
from benchmarks.recycle.ways import BARE, ECHO, JAILED, OURS, SHARED, Ways, p99, spread, wait_until_quiet
from sandboxd.model.recording import Turn

_SCRIPTS = (BARE, JAILED, SHARED)
#: Each with its goal against bare. `prefault` runs the shell, `warmup` has run `cat`, and nothing /bin/echo.
_COMMANDS = {ECHO.command: 10, "cat /etc/passwd": 5, "/bin/echo ok": 5}
_COLUMNS = {"result": "TO FIRST RESULT MS", "spawn": "SPAWN MS", "load": "LOAD MS"}
_PYTHON = ["python3", "-c", "print(6 * 7)"]


def _ours(bench: Bench, ways: Ways, turns: list[Turn]) -> Row:
    bench.wait_for_probes()
    samples, python = [], []
    for turn in turns:
        wait_until_quiet(bench)
        began = time.monotonic()
        ways.ours(turn)
        samples.append({"command": turn.command, "result": time.monotonic() - began})
    for _ in range(max(1, len(turns) // 10)):
        wait_until_quiet(bench)
        with bench.client.create("python") as box:
            wait_until_quiet(bench)
            python.append([box.exec(_PYTHON).duration for _ in range(2)])
    return {OURS: samples, "python": python}


def _script(ways: Ways, way: str, turns: list[Turn]) -> list[Row]:
    rows = ways.script(way, [ECHO, *turns], 1)[1:]  # the first warms the caches
    return [{**row, "command": turn.command} for turn, row in zip(turns, rows, strict=True)]


def run(bench: Bench) -> Report:
    ways, each = Ways(bench), bench.option("samples", 10)
    turns = [Turn(command=command) for command in _COMMANDS]

    def take(ours: bool) -> Row:
        if ours:
            return _ours(bench, ways, turns * each)
        with ways.daemon_at_rest():
            return {way: _script(ways, way, (turns if way == BARE else [ECHO]) * each) for way in _SCRIPTS}

    rows = bench.steps([True, False] * bench.option("rounds", 4), take)

    def milliseconds(way: str, command: str, key: str = "result") -> list[float]:
        samples = (sample for row in rows for sample in row.get(way, ()))
        return [1e3 * sample[key] for sample in samples if sample["command"] == command and key in sample]

    lines = [
        [
            way,
            command,
            *(spread(it, 0) if (it := milliseconds(way, command, key)) else None for key in _COLUMNS),
        ]
        for way in (OURS, *_SCRIPTS)
        for command in _COMMANDS
        if milliseconds(way, command)
    ]
    targets = []
    for command, goal in _COMMANDS.items():
        gain = median(milliseconds(BARE, command)) / median(milliseconds(OURS, command))
        targets.append(Target(f"{command}: {goal} times sooner than bare", f"{gain:.1f} times", gain >= goal))
    ours = milliseconds(OURS, ECHO.command)
    tail = p99(ours) / median(ours)
    first = [first / second for row in rows for first, second in row.get("python", ())]
    targets += [
        Target("p99 within 3 times p50", f"{tail:.1f} times, of {len(ours)}", tail <= 3),
        Target("first Python within 1.5 times the second", spread(first), median(first) <= 1.5),
    ]
    return Report([Table(["WAY", "COMMAND", *_COLUMNS.values()], lines)], targets, rows)
