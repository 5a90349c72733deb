"""As `auto_density`, at native speed: a bubblewrap daemon on this machine, which should be idle."""

import os

from benchmarks.auto_density import Scale, compare
from benchmarks.drifting_load import cpu_burn
from benchmarks.frame import Bench, Report
from sandboxd import AsyncClient
from tests.support.local import LocalDaemon

NATIVE = True

_SCALE = Scale(
    loop=cpu_burn,
    command=0.06,
    densities=(2, 3, 4, 6, 8, 10, 12),
    fixed={"idle": (1, 19), "heavy": (1, 6)},
    auto={"idle": (25, 30), "heavy": (20, 15)},
    gate_pairs=16,
)


def daemon_on_two_cpus(bench: Bench) -> LocalDaemon:
    # The densities are for two CPUs, and the daemon keeps to those that it is started on.
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(allowed)[:2])
    bench.callback(os.sched_setaffinity, 0, allowed)
    return bench.enter_context(LocalDaemon())


def run(bench: Bench) -> Report:
    daemon = daemon_on_two_cpus(bench)
    bench.client = bench.enter_context(daemon.client())
    return compare(bench, _SCALE, lambda: AsyncClient(daemon.url))
