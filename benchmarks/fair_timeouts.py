"""On a host oversubscribed eight times, how many right solutions time out, by each kind of time-out?

Each HumanEval solution runs alone, then under load with a fair time-out and with a wall-clock one. The
time-out is HumanEval's 3 s, or four times the solution's time alone if that is longer, as on an emulator.
"""

import queue
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from benchmarks.frame import Bench, Report, Row, Table, Target
from benchmarks.humaneval import humaneval
from benchmarks.injections import STORM
from sandboxd import ExecResult, Sandbox
from sandboxd.model.recording import Turn
from sandboxd.sweep.tasks import exec_options, verdict

_OVERSUBSCRIPTION = 8
_TIMEOUT = 3.0
_HEADROOM = 4
#: Among them a guest's best tries at earning time.
ENDLESS = {
    "a loop": "while True: pass",
    "a sleep": "import time\nwhile True: time.sleep(1e-4)",
    "a fault storm": "import mmap\nwhile True: mmap.mmap(-1, 1 << 26).write(bytes(1 << 26))",
    "a disk storm": "import os\nf = os.open('f', os.O_CREAT | os.O_WRONLY | os.O_SYNC)\n"
    "while True: os.pwrite(f, bytes(4096), 0)",
    "an exit storm": STORM.format(0),
}

#: A turn, its time-out, and whether that is by the wall clock.
Job = tuple[Turn, float, bool]


def _run_all(boxes: Sequence[Sandbox], jobs: Sequence[Job], *, keep_busy: bool) -> list[ExecResult]:
    """With `keep_busy`, a sandbox that finds no more jobs spins, so that the load holds to the end."""
    pending: queue.SimpleQueue[int] = queue.SimpleQueue()
    for number in range(len(jobs)):
        pending.put(number)
    results = {}

    def work(box: Sandbox) -> str | None:
        while True:
            try:
                number = pending.get_nowait()
            except queue.Empty:
                return box.start("while :; do :; done").id if keep_busy else None
            turn, timeout, wall_clock = jobs[number]
            options = exec_options(turn, timeout)
            options["wall_clock"] = wall_clock
            results[number] = box.exec(turn.command, **options)

    with ThreadPoolExecutor(len(boxes)) as threads:
        for box, spinning in zip(boxes, list(threads.map(work, boxes)), strict=True):
            if spinning:
                box.command(spinning).kill()
    return [results[number] for number in range(len(jobs))]


def _batch(bench: Bench, turns: Sequence[Turn]) -> Row:
    cpus = bench.usable_cpus
    with bench.client.create_group("python", cpus) as boxes:
        bench.wait_for_pool()
        alone = _run_all(boxes, [(turn, 600.0, False) for turn in turns], keep_busy=False)
    jobs: list[Job] = [(Turn(command=["python3", "-c", code]), _TIMEOUT, False) for code in ENDLESS.values()]
    for turn, result in zip(turns, alone, strict=True):
        jobs += [(turn, max(_TIMEOUT, _HEADROOM * result.duration), by_wall) for by_wall in (False, True)]
    with bench.client.create_group("python", _OVERSUBSCRIPTION * cpus) as boxes:
        # A clone's first Python is slower, and the time-outs were set on warm ones.
        _run_all(boxes, [(turns[0], 600.0, False)] * len(boxes), keep_busy=False)
        results = _run_all(boxes, jobs, keep_busy=True)
    endless, graded = results[: len(ENDLESS)], results[len(ENDLESS) :]
    return {
        "alone": [verdict(*pair) for pair in zip(turns, alone, strict=True)],
        "fair": [verdict(*pair) for pair in zip(turns, graded[::2], strict=True)],
        "wall clock": [verdict(*pair) for pair in zip(turns, graded[1::2], strict=True)],
        "seconds_alone": sum(result.duration for result in alone),
        "seconds_loaded": sum(result.duration for result in graded[::2]),
        "endless": [(result.timed_out, result.duration) for result in endless],
    }


def run(bench: Bench) -> Report:
    turns = humaneval()
    bench.wait_for_probes()
    bench.enter_context(bench.overriding({"pool.size": 0}))
    rows = bench.steps([turns], lambda batch: _batch(bench, batch))
    counts = {way: Counter(v for row in rows for v in row[way]) for way in ("alone", "fair", "wall clock")}
    verdicts = [
        [way, own["pass"], own["timeout"], own.total() - own["pass"] - own["timeout"]]
        for way, own in counts.items()
    ]
    slowdown = sum(row["seconds_loaded"] for row in rows) / sum(row["seconds_alone"] for row in rows)
    endings = [[name, f"{max(row['endless'][i][1] for row in rows):.1f}"] for i, name in enumerate(ENDLESS)]
    ended = [timed_out for row in rows for timed_out, _ in row["endless"]]
    wrong = len(turns) - counts["fair"]["pass"]
    return Report(
        [
            Table(["TIME-OUT", "PASSED", "TIMED OUT", "OTHER"], verdicts),
            Table([f"ENDLESS, WITH {_TIMEOUT:.0f} S", "ENDED AFTER S"], endings),
        ],
        [
            Target(
                "no right solution times out", f"{wrong}, at {slowdown:.1f} times their time alone", not wrong
            ),
            Target("endless programs time out", f"{sum(ended)} of {len(ended)}", all(ended)),
        ],
        rows,
    )
