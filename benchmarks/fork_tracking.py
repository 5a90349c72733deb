"""What does dirty page tracking cost a sandbox that never forks?

Blocks of cycles run with it on and off, in pairs whose order alternates. There is no pool, so each cycle pays
for a restore under the setting. After each block, one sandbox fills a heap, which is tracking's worst case.
"""

import math
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import fmean, stdev

from benchmarks.frame import Bench, Report, Row, Table, Target
from benchmarks.recycle.ways import spread
from sandboxd import HostError

_FILL = "dd if=/dev/zero of=/dev/null bs=64M count=1"


def _block(bench: Bench, tracked: bool, cycles: int) -> Row:
    def run(command: str) -> float:
        if not (result := bench.client.run(command)).ok:
            raise HostError(f"`{command}` failed: {result}")
        return result.duration

    with bench.overriding({"host.track_dirty_pages": tracked}):
        began = time.monotonic()
        with ThreadPoolExecutor(bench.usable_cpus) as threads:
            list(threads.map(run, ["echo hi"] * cycles))
        return {"rate": cycles / (time.monotonic() - began), "fill": run(_FILL)}


def run(bench: Bench) -> Report:
    pairs = max(2, bench.option("pairs", 12))
    cycles = bench.option("cycles", bench.usable_cpus * (5 if bench.emulated else 200))

    def take(pair: int) -> Row:
        return {name: _block(bench, name == "on", cycles) for name in ("on", "off")[:: 1 if pair % 2 else -1]}

    with bench.overriding({"pool.size": 0}):
        _block(bench, True, bench.usable_cpus)
        rows = bench.steps(range(pairs), take)
    table, ratios = [], {}
    for key, name in (("rate", "cycles a second"), ("fill", "touching 64 MiB, s")):
        on, off = ([row[setting][key] for row in rows] for setting in ("on", "off"))
        logs = [math.log(a / b) for a, b in zip(on, off, strict=True)]
        margin = 2 * stdev(logs) / math.sqrt(pairs)
        ratios[key] = [math.exp(fmean(logs) + side * margin) for side in (0, -1, 1)]
        table.append([name, spread(on), spread(off), "{:.2f} ({:.2f} to {:.2f})".format(*ratios[key])])
    return Report(
        [Table(["", "TRACKED", "NOT", "RATIO, WITH TWO STANDARD ERRORS"], table)],
        [Target("cycles are not measurably slower", table[0][3], ratios["rate"][2] >= 1)],
        rows,
    )
