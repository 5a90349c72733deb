"""Step times predicted from a closed-loop sweep, against barrier steps that are then run."""

import csv
import json
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from statistics import fmean
from typing import Any

from benchmarks.frame import Bench, Report, Row, Table, Target

_BELOW, _ABOVE = 2, 8
# Sweeps and real steps take turns, so that a drift of the machine falls on both.
_PAIRS = 6
_DENSITIES = (_BELOW, 4, _ABOVE)
# Without a pool each rollout pays for its own restore, so a short cell is in its steady state at once.
_OPTIONS = ("--samples=16", "--rounds=2", "--repeats=1", "--pool=0")


def _labsweep(*arguments: object, env: Mapping[str, str] | None = None) -> Any:
    command = [str(Path(sys.executable).with_name("labsweep")), *map(str, arguments), "--json"]
    (config,) = json.loads(subprocess.check_output(command, env=env))["configs"].values()
    return config


def _take(mode: str, workload: str, env: Mapping[str, str] | None) -> Row:
    """A step is one host's worth of rollouts."""
    densities = _DENSITIES if mode == "closed" else (_BELOW, _ABOVE)
    with tempfile.TemporaryDirectory() as folder:
        listed = ",".join(map(str, densities))
        options = ("--mode", mode, "--densities", listed, *_OPTIONS, workload)
        sweep = _labsweep("run", *options, "--out", folder, env=env)
        steps: dict[str, dict[str, float]] = defaultdict(dict)
        for row in csv.DictReader(Path(folder, "samples.csv").read_text().splitlines()):
            if row["round"] != "0":
                longest = steps[row["density"]].get(row["round"], 0)
                steps[row["density"]][row["round"]] = max(longest, int(row["duration_us"]) / 1e6)
        seconds = {}
        for density in (_BELOW, _ABOVE):
            cells = _labsweep("analyze", folder, "--batch-size=1", "--group-size", density)["cells"]
            predicted = cells[densities.index(density)]["step_seconds"]
            seconds[str(density)] = predicted if mode == "closed" else fmean(steps[str(density)].values())
    return {"mode": mode, "cliff": sweep["cliff_density"], "seconds": seconds, "cells": sweep["cells"]}


def compare(bench: Bench, workload: str, env: Mapping[str, str] | None = None) -> Report:
    taken = bench.steps(["closed", "barrier"] * _PAIRS, lambda mode: _take(mode, workload, env))
    bench.lost += sum(cell["retries"] for row in taken for cell in row["cells"])
    rows, targets = [], []
    for density in map(str, (_BELOW, _ABOVE)):
        predicted, real = (fmean(row["seconds"][density] for row in taken[first::2]) for first in (0, 1))
        error = predicted / real - 1
        rows.append([density, f"{predicted:.2f} s", f"{real:.2f} s"])
        targets.append(Target(f"within 15% at density {density}", f"{error:+.1%}", abs(error) <= 0.15))
    cliffs = [row["cliff"] for row in taken[::2]]
    between = sum(cliff in (4, _ABOVE) for cliff in cliffs) > _PAIRS / 2
    targets.append(Target("most sweeps put the cliff between them", str(cliffs), between))
    return Report([Table(["DENSITY", "PREDICTED", "REAL"], rows)], targets, taken)


def run(bench: Bench) -> Report:
    return compare(bench, "--iterations=20000")
