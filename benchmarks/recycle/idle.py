"""The memory and the CPU that a hundred pooled sandboxes take."""

import math
import time

from benchmarks.frame import Bench, Report, Table, Target
from benchmarks.recycle.ways import busy_seconds, wait_until_quiet

_ALIVE = 100
_WATCHED = 10.0
_PSS = "for pid in $(pgrep -x firecracker); do echo /proc/$pid/smaps_rollup; done | xargs grep -h ^Pss:"


def _state(bench: Bench) -> tuple[float, float]:
    """The host's available MiB, and the CPUs that it keeps busy."""
    wait_until_quiet(bench)
    time.sleep(_WATCHED)
    before = busy_seconds(bench)
    time.sleep(_WATCHED)
    cpus = (busy_seconds(bench) - before) / _WATCHED
    return int(bench.shell.run("grep ^MemAvailable: /proc/meminfo").split()[1]) / 1024, cpus


def run(bench: Bench) -> Report:
    bench.wait_for_probes()
    with bench.overriding({"pool.size": 0}):
        available, cpus = _state(bench)
    with bench.overriding({"pool.size": math.ceil(_ALIVE / len(bench.client.topology().usable()))}):
        left, busy = _state(bench)
        sizes = [int(line.split()[1]) / 1024 for line in bench.shell.run(_PSS).splitlines()]
    alive, pss = len(sizes), sum(sizes) / len(sizes)
    figures = [
        ["sandboxes", alive],
        ["PSS each, MiB", f"{pss:.1f}"],
        ["fall in available memory each, MiB", f"{(available - left) / alive:.1f}"],
        ["CPUs kept busy, with none and with all", f"{cpus:.3f}, {busy:.3f}"],
    ]
    return Report(
        [Table(["FIGURE", "VALUE"], figures)], [Target("at most 16 MiB PSS", f"{pss:.1f}", pss <= 16)]
    )
