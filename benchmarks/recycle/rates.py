"""Cycles a second and HumanEval rollouts an hour, long after the pool has drained."""

from contextlib import nullcontext
from statistics import median

from benchmarks.frame import Bench, Report, Row, Table, Target
from benchmarks.humaneval import humaneval
from benchmarks.recycle.ways import BARE, ECHO, JAILED, OURS, SHARED, Ways, spread

_WORKERS_PER_CPU = 2
#: A round's measured cycles for each CPU, where a cycle takes most of a second.
_CYCLES_PER_CPU = {"echo": 10, "HumanEval": 6}
# Elsewhere a round would be over in a blink.
_MORE_ON_HARDWARE = 20
_SHARE_OF_BARE = 0.85


def run(bench: Bench) -> Report:
    ways, tasks = Ways(bench), humaneval()
    scale = bench.usable_cpus * (1 if bench.emulated else _MORE_ON_HARDWARE)
    names = {"echo": [BARE, JAILED, SHARED], "HumanEval": [BARE, JAILED, *ways.containers]}
    # `--set workloads 1` leaves HumanEval out.
    rounds, works = bench.option("rounds", 3), list(names)[: bench.option("workloads", len(names))]

    def take(step: tuple[int, bool]) -> Row:
        number, ours = step
        row: Row = {}
        with nullcontext() if ours else ways.daemon_at_rest():
            for work in works:
                size = _CYCLES_PER_CPU[work]
                source = tasks if work == "HumanEval" else [ECHO]
                turns = [source[(number + rounds * i) % len(source)] for i in range(size * scale)]
                for way in [OURS] if ours else names[work][:: -1 if number % 2 else 1]:
                    if ours:
                        bench.wait_for_probes()
                    row[f"{work}/{way}"] = ways.sustained(way, turns, _WORKERS_PER_CPU * bench.usable_cpus)
        return row

    rows = bench.steps([(n, bool((n + half) % 2)) for n in range(rounds) for half in (0, 1)], take)

    def figures(work: str, way: str, key: str) -> list[float]:
        return [row[f"{work}/{way}"][key] for row in rows if f"{work}/{way}" in row]

    tables, targets = [], []
    for work, unit, factor, digits in (("echo", "A SECOND", 1, 2), ("HumanEval", "AN HOUR", 3600, 0))[
        : len(works)
    ]:
        rates = {way: figures(work, way, "rate") for way in (OURS, *names[work])}
        lines = [
            [way, spread([factor * rate for rate in own], digits), spread(figures(work, way, "cpu"), 3)]
            for way, own in rates.items()
        ]
        tables.append(Table([work.upper(), f"CYCLES {unit}", "CPU S EACH"], lines))
        jailed, bare = ([a / b for a, b in zip(rates[OURS], rates[w], strict=True)] for w in (JAILED, BARE))
        measured = f"{spread(jailed)} times; {spread(bare)} of bare"
        targets.append(Target(f"{work}: at least the jailed script's rate", measured, median(jailed) >= 1))
        if work == "echo":
            goal = f"echo: {_SHARE_OF_BARE} of the bare script's rate"
            targets.append(Target(goal, spread(bare), median(bare) >= _SHARE_OF_BARE))
    return Report(tables, targets, rows)
