"""How often labsweep finds a known cliff, on seeded synthetic curves. It needs no sandbox."""

from statistics import fmean

from benchmarks.frame import Bench, Report, Table, Target
from sandboxd.sweep.analysis.cliff import find_cliff
from tests.support.curves import GRID, SHAPES, TAILS, curve, search, within_a_step

NATIVE = True

# Not the seeds of the tests.
_SEEDS = range(5000, 5050)


def run(bench: Bench) -> Report:
    rows, false, found, searched, cells = [], [], [], [], []
    for tail in TAILS:
        flat = [find_cliff(curve(seed, tail)[0], 1.5).density is not None for seed in _SEEDS]
        false += flat
        row = [tail, f"{fmean(flat):.0%}"]
        for shape in SHAPES:
            for seed in _SEEDS:
                levels, cliff = curve(seed, tail, shape)
                density, count = search(levels)
                found.append(within_a_step(find_cliff(levels, 1.5).density, cliff))
                searched.append(within_a_step(density, cliff) and count <= len(GRID) // 2)
                cells.append(count)
            row.append(f"{fmean(found[-len(_SEEDS) :]):.0%} ({fmean(searched[-len(_SEEDS) :]):.0%})")
        rows.append(row)
    return Report(
        [Table(["TAIL", "FLAT, WITH A CLIFF", *(f"{shape.upper()} (--auto)" for shape in SHAPES)], rows)],
        [
            Target("95% found within a step", f"{fmean(found):.1%} of {len(found)}", fmean(found) >= 0.95),
            Target("at most 5% of flat curves", f"{fmean(false):.1%} of {len(false)}", fmean(false) <= 0.05),
            Target(
                "--auto within a step from at most 6 of 12 cells, for 95%",
                f"{fmean(searched):.1%}, from {fmean(cells):.1f} cells on average",
                fmean(searched) >= 0.95,
            ),
        ],
    )
