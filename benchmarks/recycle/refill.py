"""What a refill does to commands that keep every CPU busy."""

import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from statistics import median

from benchmarks.frame import Bench, Report, Row, Table, Target
from benchmarks.recycle.ways import p99, spread, wait_until_quiet
from sandboxd import Sandbox

_ROUNDS = 3
_SECONDS = 12.0
_LOOP = "i=0; while [ $i -lt {} ]; do i=$((i + 1)); done"
_COMMAND_SECONDS = 0.15
# More than a round can restore.
_POOL = 1024


def _durations(boxes: Sequence[Sandbox], command: str) -> list[float]:
    end = time.monotonic() + _SECONDS

    def repeat(box: Sandbox) -> list[float]:
        seconds = []
        while (began := time.monotonic()) < end:
            assert box.exec(command).ok
            seconds.append(time.monotonic() - began)
        return seconds

    with ThreadPoolExecutor(len(boxes)) as threads:
        return [each for own in threads.map(repeat, boxes) for each in own]


def run(bench: Bench) -> Report:
    bench.wait_for_probes()
    bench.enter_context(bench.overriding({"pool.size": 0}))
    boxes = bench.enter_context(bench.client.create_group("python", bench.usable_cpus))
    trial = [box.exec(_LOOP.format(5000)).duration for _ in range(2) for box in boxes]
    command = _LOOP.format(round(5000 * _COMMAND_SECONDS / min(trial)))

    def take(refilling: bool) -> Row:
        wait_until_quiet(bench)
        restores = bench.client.status().counters["restores"]
        with bench.overriding({"pool.size": _POOL if refilling else 0}):
            seconds = _durations(boxes, command)
            restores = bench.client.status().counters["restores"] - restores
        return {"refilling": refilling, "seconds": seconds, "rate": restores / _SECONDS}

    rows = bench.steps([False, True] * _ROUNDS, take)
    lines, tails = [], []
    for name, own in (("no refill", rows[::2]), ("refilling", rows[1::2])):
        times = sorted(1e3 * each for row in own for each in row["seconds"])
        tails.append(p99(times))
        lines.append(
            [name, len(times), round(median(times)), round(tails[-1]), spread([r["rate"] for r in own])]
        )
    ratio = tails[1] / tails[0]
    return Report(
        [Table(["POOL", "COMMANDS", "P50 MS", "P99 MS", "RESTORES A SECOND"], lines)],
        [Target("p99 within 1.25 times that without refill", f"{ratio:.2f} times", ratio <= 1.25)],
        rows,
    )
