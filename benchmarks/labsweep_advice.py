"""The recommended density against its rivals, as steps on seeded simulated hosts. It needs no sandbox."""

import tempfile
from pathlib import Path
from statistics import fmean, median

from benchmarks.frame import Bench, Report, Row, Table, Target
from tests.support.simulated_hosts import trial

NATIVE = True

# Not the seeds of the tests, nor any that the search was tuned on.
_SEEDS = range(2000, 2024)


def _take(seed: int) -> Row:
    with tempfile.TemporaryDirectory() as folder:
        return trial(seed, Path(folder))


def run(bench: Bench) -> Report:
    trials = bench.steps(_SEEDS, _take)
    rows = []
    for objective, key in (("cost", "excess"), ("tail", "tail_excess")):
        excess = [row[key] for row in trials]
        within = sum(each <= 0.05 for each in excess)
        rows.append([objective, f"{within} of {len(trials)}", f"{fmean(excess):.1%}", f"{max(excess):.1%}"])
    errors, worst = [abs(row["error"]) for row in trials], max(row["excess"] for row in trials)
    model = [f"{fmean(row['cells'] for row in trials):.1f}", f"{median(errors):.1%}", f"{max(errors):.1%}"]
    return Report(
        [
            Table(["OBJECTIVE", "WITHIN 5% OF THE BEST", "MEAN EXCESS", "WORST"], rows),
            Table(["CELLS MEASURED", "MEDIAN ERROR OF THE PREDICTED COST", "WORST"], [model]),
        ],
        [Target("every recommendation costs within 5% of the best", f"{worst:.1%}", worst <= 0.05)],
        trials,
    )
