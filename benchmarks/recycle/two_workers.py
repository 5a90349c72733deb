"""Two workers against one, on the in-memory backend, under wrk.

The guests are Python objects in the launchers' processes, so they take their part of the same CPUs.
"""

import re
import subprocess
from statistics import median

import psutil

from benchmarks.frame import Bench, Report, Row, Table, Target
from benchmarks.recycle.fake_host import cpu_seconds_of
from benchmarks.recycle.ways import spread
from sandboxd.host.programs import find_program
from tests.support.local import SANDBOXES_TOKEN
from tests.support.memory.daemon import MemoryDaemon
from tests.support.waiting import wait_for_full_pool

NATIVE = True

_GOAL = 1.5
_SCRIPT = f"""
wrk.method, wrk.body = "POST", '{{"command": "echo ok"}}'
wrk.headers["Authorization"] = "Bearer {SANDBOXES_TOKEN}"
"""


def _cpu_seconds(daemon: MemoryDaemon) -> list[float]:
    """Of the daemon's processes, and of the launchers with their guests."""
    roots = map(psutil.Process, daemon.pids())
    return [sum(map(cpu_seconds_of, (root, *root.children(recursive=True)))) for root in roots]


def _measure(daemon: MemoryDaemon, callers: int, seconds: int) -> Row:
    with daemon.client() as client:
        wait_for_full_pool(client)
    (script := daemon.folder / "run.lua").write_text(_SCRIPT)
    options = ["--threads=1", f"--connections={callers}", f"--duration={seconds}s", "--timeout=60s"]
    argv = [find_program("wrk", "install wrk"), *options, f"--script={script}", f"{daemon.tcp_url}/v1/run"]
    before = _cpu_seconds(daemon)
    said = subprocess.run(argv, capture_output=True, text=True, check=True).stdout
    assert "Non-2xx" not in said and "Socket errors" not in said, said
    cycles = int(re.search(r"(\d+) requests in", said)[1])
    ours, guests = (
        (after - first) / cycles for first, after in zip(before, _cpu_seconds(daemon), strict=True)
    )
    return {"rate": float(re.search(r"Requests/sec: *([\d.]+)", said)[1]), "daemon": ours, "guests": guests}


def run(bench: Bench) -> Report:
    callers, seconds = bench.option("callers", 64), bench.option("seconds", 5)
    daemons = {count: bench.enter_context(MemoryDaemon(f"workers = {count}")) for count in (1, 2)}
    rows = bench.steps([1, 2] * bench.option("rounds", 5), lambda it: _measure(daemons[it], callers, seconds))
    lines = [
        [
            count,
            spread([row["rate"] for row in own], 0),
            *(f"{1e3 * median(row[part] for row in own):.2f}" for part in ("daemon", "guests")),
            f"{median(row['rate'] * (row['daemon'] + row['guests']) for row in own):.2f}",
        ]
        for count, own in ((1, rows[::2]), (2, rows[1::2]))
    ]
    ratios = [two["rate"] / one["rate"] for one, two in zip(rows[::2], rows[1::2], strict=True)]
    target = Target(
        f"two workers have {_GOAL} times the rate of one", spread(ratios), median(ratios) >= _GOAL
    )
    columns = ["WORKERS", "CYCLES A SECOND", "DAEMON, MS", "LAUNCHERS AND GUESTS, MS", "CPUS IN USE"]
    return Report([Table(columns, lines)], [target], rows)
