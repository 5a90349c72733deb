"""Time and memory of `labsweep analyze` on ten million samples, on this machine. It needs no sandbox."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.frame import Bench, Report, Table, Target
from sandboxd.model.units import GIB, KIB, format_size

NATIVE = True

_SAMPLES = 10_000_000
_DENSITIES = (10, 20, 25, 40, 50, 80, 100, 125, 200, 250)
_CLIFF = 100


def _write(path: Path) -> None:
    random = np.random.default_rng(0)
    with path.open("w") as file:
        file.write("config,density,round,duration_us\n")
        for config in "AB":
            for density in _DENSITIES:
                times = random.lognormal(9 + (density >= _CLIFF), 0.3, _SAMPLES // 2 // len(_DENSITIES))
                file.writelines(
                    f"{config},{density},{1 + i // density},{us:.1f}\n" for i, us in enumerate(times.tolist())
                )


def run(bench: Bench) -> Report:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "samples.csv")
        _write(path)
        began = time.monotonic()
        command = [Path(sys.executable).with_name("labsweep"), "analyze", path, "--json"]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
            assert process.stdout
            configs = json.load(process.stdout)["configs"].values()
            usage = os.wait4(process.pid, 0)[2]
    wall, cpu, peak = time.monotonic() - began, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * KIB
    counted = sum(cell["samples"] for config in configs for cell in config["cells"])
    right = counted == _SAMPLES and all(config["cliff_density"] == _CLIFF for config in configs)
    return Report(
        [
            Table(
                ["SAMPLES", "WALL", "CPU", "PEAK"],
                [[counted, f"{wall:.1f} s", f"{cpu:.1f} s", format_size(peak)]],
            )
        ],
        [Target("the right cliff, in under 2 GiB", format_size(peak), right and peak < 2 * GIB)],
    )
