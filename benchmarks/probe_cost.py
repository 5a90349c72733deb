"""What do the probes cost in rollouts per hour?

Blocks of the same HumanEval rollouts run with the probes on and off, in pairs whose order alternates. One
more block runs under the kernel's BPF statistics, which slow the probes and so are kept out of the pairs.
"""

import math
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from statistics import fmean, stdev

from benchmarks.frame import Bench, Report, Row, Table, Target
from benchmarks.humaneval import humaneval
from benchmarks.recycle.script import busy_in
from sandboxd.model.recording import Turn
from sandboxd.sweep.tasks import exec_options, verdict

_PAIRS = 8
# Student's t for 95%, at _PAIRS - 1 degrees of freedom.
_T = 2.365
_ROLLOUTS_PER_CPU = 3
_LIMIT = 0.02


def _block(bench: Bench, turns: Sequence[Turn], workers: int) -> float:
    """Seconds from a full pool to a full pool, so that each rollout pays for its restore."""

    def rollout(turn: Turn) -> None:
        with bench.client.create("python") as box:
            result = box.exec(turn.command, **exec_options(turn))
        assert verdict(turn, result) == "pass", result

    bench.wait_for_pool()
    began = time.monotonic()
    with ThreadPoolExecutor(workers) as threads:
        list(threads.map(rollout, turns))
    bench.wait_for_pool()
    return time.monotonic() - began


def _kernel_figures(bench: Bench) -> tuple[float, int, float]:
    """The probes' seconds and runs, and the host's busy seconds."""
    lines = bench.shell.run("cat /proc/$(pgrep -f '[b]pf/loader.py')/fdinfo/* /proc/stat").splitlines()
    fields = [line.split() for line in lines if line.strip()]
    return (
        sum(int(f[1]) for f in fields if f[0] == "run_time_ns:") / 1e9,
        sum(int(f[1]) for f in fields if f[0] == "run_cnt:"),
        busy_in(next(line for line in lines if line.startswith("cpu "))),
    )


def run(bench: Bench) -> Report:
    tasks, cpus = humaneval(), bench.client.status().host.cpus

    def take(pair: int) -> Row:
        size = _ROLLOUTS_PER_CPU * cpus * (2 if pair == _PAIRS else 1)
        turns = [tasks[(pair + _PAIRS * i) % len(tasks)] for i in range(size)]
        if pair == _PAIRS:
            return _statistics(bench, turns, cpus)
        row: Row = {"rollouts": size}
        for probes in (True, False) if pair % 2 else (False, True):
            with bench.overriding({"trace.probes": probes}):
                _wait_for_attachment(bench, probes)
                row["on" if probes else "off"] = _block(bench, turns, cpus)
        return row

    bench.wait_for_probes()
    bench.enter_context(bench.overriding({"pool.size": 1}))
    kernel, *pairs = rows = bench.steps([_PAIRS, *range(_PAIRS)], take)
    ratios = [math.log(pair["off"] / pair["on"]) for pair in pairs]
    margin = _T * stdev(ratios) / math.sqrt(len(ratios))
    cost, low, high = (1 - math.exp(fmean(ratios) + shift) for shift in (0, margin, -margin))
    share = kernel["probe_seconds"] / kernel["busy_seconds"]
    rollouts = sum(pair["rollouts"] for pair in pairs)
    figures: list[list[object]] = [
        *(
            [f"rollouts per hour, probes {way}", round(3600 * rollouts / sum(p[way] for p in pairs))]
            for way in ("on", "off")
        ),
        ["probe runs per rollout", kernel["probe_runs"] // kernel["rollouts"]],
        ["nanoseconds per probe run", round(1e9 * kernel["probe_seconds"] / kernel["probe_runs"])],
        ["probes' share of busy CPU time", f"{share:.2%}"],
        ["clock source", kernel["clock"]],
    ]
    # Where the interval holds the limit, the kernel's figure decides.
    met = high <= _LIMIT or (low <= _LIMIT and share <= _LIMIT)
    measured = f"{cost:.1%} (95%: {low:.1%} to {high:.1%}); {share:.2%} of CPU time"
    return Report([Table(["FIGURE", "VALUE"], figures)], [Target("at most 2%", measured, met)], rows)


def _wait_for_attachment(bench: Bench, attached: bool) -> None:
    """The daemon says `off` at once, but the kernel takes a moment to let go of each tracepoint."""
    if attached:
        bench.wait_for_probes()
        return
    bench.shell.run("""
        loader=$(pgrep -f '[b]pf/loader.py')
        while ls -l /proc/$loader/fd | grep -q perf_event; do sleep 0.1; done""")


def _statistics(bench: Bench, turns: Sequence[Turn], workers: int) -> Row:
    bench.wait_for_probes()
    bench.shell.run("sysctl -q kernel.bpf_stats_enabled=1")
    try:
        before = _kernel_figures(bench)
        _block(bench, turns, workers)
        seconds, runs, busy = (b - a for a, b in zip(before, _kernel_figures(bench), strict=True))
    finally:
        bench.shell.run("sysctl -q kernel.bpf_stats_enabled=0")
    return {
        "rollouts": len(turns),
        "probe_seconds": seconds,
        "probe_runs": runs,
        "busy_seconds": busy,
        "clock": bench.shell.run("cat /sys/devices/system/clocksource/clocksource0/current_clocksource"),
    }
