"""`density = "auto"` against fixed densities, while a workload goes from mostly idle to CPU-heavy and back.

Slowdown is the commands' p99 over their median on the idle host, both by the clock: the controller's own
estimate plays no part. A fixed density has no memory, so it is measured once for each kind of phase.
"""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from statistics import median

from benchmarks import gate
from benchmarks.drifting_load import DriftingLoad, shell_loop
from benchmarks.frame import Bench, Report, Row, Table, Target
from sandboxd import AsyncClient

# With one or two CPUs to a node, a single neighbour doubles a command, so the default of 2 leaves no choice.
_TARGET = 3.0
_PHASES = ("idle", "heavy", "idle")
#: Think time before each turn, in commands' durations.
_THINK = {"idle": 10.0, "heavy": 0.25}
_TURNS = 12
_OFFERED = 32
_RATE_NEEDED, _SLOWDOWN_ALLOWED = 0.9, 1.2


@dataclass(frozen=True)
class Scale:
    """`command` is a turn's seconds. The pairs are seconds to settle, and then seconds to measure."""

    loop: Callable[[int], str]
    command: float
    densities: Sequence[int]
    fixed: dict[str, tuple[float, float]]
    auto: dict[str, tuple[float, float]]
    gate_pairs: int


_EMULATED = Scale(
    loop=shell_loop,
    command=0.2,
    densities=(2, 4, 6, 9),
    fixed={"idle": (3, 28), "heavy": (2, 12)},
    auto={"idle": (25, 30), "heavy": (18, 15)},
    gate_pairs=6,
)


def _calibrate(bench: Bench, scale: Scale) -> Row:
    loop, seconds = scale.loop, scale.command
    with bench.client.create("python") as box:
        bench.wait_for_pool()
        count = 1000
        for _ in range(6):
            count = round(count * seconds / min(box.exec(loop(count)).duration for _ in range(2)))
        durations = [box.exec(loop(count)).duration for _ in range(21)]
    return {"count": count, "seconds": median(durations), "durations": durations}


class _Trial:
    def __init__(self, bench: Bench, scale: Scale, connect: Callable[[], AsyncClient]) -> None:
        self._bench = bench
        self._scale = scale
        self._connect = connect
        self._alone: Row = {}

    def rows(self) -> list[Row]:
        (self._alone,) = self._bench.steps(["alone"], lambda _: _calibrate(self._bench, self._scale))[:1]
        return self._bench.steps(["alone", "auto", "idle", "heavy", "gate"], self._take)

    def _take(self, step: str) -> Row:
        self._bench.wait_for_pool()
        return asyncio.run(self._measure(step))

    async def _measure(self, step: str) -> Row:
        bench, scale, count, seconds = self._bench, self._scale, self._alone["count"], self._alone["seconds"]
        async with self._connect() as client:
            if step == "gate":
                return await gate.measure(bench, client, scale.loop, count, seconds, scale.gate_pairs)
            if step == "auto":
                settings = {"density": "auto", "auto_density.slowdown": _TARGET}
                cells = [(settings, phase, scale.auto[phase]) for phase in _PHASES]
            else:
                cells = [({"density": density}, step, scale.fixed[step]) for density in scale.densities]
            load, measured = (
                DriftingLoad(client, scale.loop(count), _TURNS, _THINK[cells[0][1]] * seconds),
                [],
            )
            with ExitStack() as overrides:
                overrides.enter_context(bench.overriding(cells[0][0]))
                async with load.offered(_OFFERED):
                    for settings, phase, times in cells:
                        overrides.enter_context(bench.overriding(settings))
                        load.think = _THINK[phase] * seconds
                        cell = await load.measure(*times)
                        measured.append(
                            {**cell, "density": settings["density"], "slowdown": cell["p99"] / seconds}
                        )
            bench.lost += load.lost
            return {"cells": measured}


def compare(bench: Bench, scale: Scale, connect: Callable[[], AsyncClient]) -> Report:
    rows = alone, auto, idle, heavy, gated = _Trial(bench, scale, connect).rows()
    fixed = {"idle": idle["cells"], "heavy": heavy["cells"]}
    best = {
        phase: max(
            (c for c in cells if c["slowdown"] <= _TARGET), key=lambda c: c["rollouts_per_hour"], default=None
        )
        for phase, cells in fixed.items()
    }

    def share(cell: Row, phase: str) -> float:
        return cell["rollouts_per_hour"] / best[phase]["rollouts_per_hour"] if best[phase] else float("nan")

    def holds(cell: Row, phase: str) -> bool:
        return share(cell, phase) >= _RATE_NEEDED and cell["slowdown"] <= _TARGET * _SLOWDOWN_ALLOWED

    def shown(cell: Row, phase: str) -> list[object]:
        low, high = min(cell["limits"]), max(cell["limits"])
        density = f"auto, {low} to {high}" if cell["density"] == "auto" else cell["density"]
        of_best = f"{share(cell, phase):.0%}" if best[phase] else None
        figures = f"{cell['slowdown']:.2f}", f"{cell['rollouts_per_hour']:.0f}", of_best
        queue = cell["by_run_queue"]
        return [phase, density, cell["commands"], *figures, queue and f"{queue:.2f}"]

    governed = list(zip(auto["cells"], _PHASES, strict=True))
    targets = []
    for number, (cell, phase) in enumerate(governed, 1):
        goal = f"{_RATE_NEEDED:.0%} of the best fixed density, p99 within {_SLOWDOWN_ALLOWED} x {_TARGET:g}"
        rate = f"{share(cell, phase):.0%}" if best[phase] else "no fixed density met the target"
        measured = f"{rate}, {cell['slowdown'] / _TARGET:.2f} x"
        targets.append(Target(f"phase {number}, {phase}: {goal}", measured, holds(cell, phase)))
    both = [
        a["density"] for a, b in zip(*fixed.values(), strict=True) if holds(a, "idle") and holds(b, "heavy")
    ]
    comparable = all(best.values())
    targets.append(
        Target("no fixed density does so in every phase", f"{both or 'none'} did", comparable and not both)
    )
    cells = [*((cell, phase) for phase, own in fixed.items() for cell in own), *governed]
    slowdown = f"P99 / {alone['seconds'] * 1000:.0f} MS"
    return Report(
        [
            Table(
                ["PHASE", "DENSITY", "COMMANDS", slowdown, "ROLLOUTS/H", "OF THE BEST", "P99 BY RUN QUEUE"],
                [shown(*c) for c in cells],
            ),
            Table(["BURST", "NO GATE, S", "GATE, S", "RATIO"], list(gate.table_rows(gated))),
        ],
        targets,
        rows,
    )


def run(bench: Bench) -> Report:
    bench.wait_for_probes()
    return compare(bench, _EMULATED, AsyncClient)
