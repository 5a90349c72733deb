"""`density = "auto"`, as shipped, against the best fixed density in a queueing model of 192 CPUs."""

from statistics import fmean

from benchmarks.frame import Bench, Report, Row, Table, Target
from sandboxd.config.schema import AutoDensity
from tests.support.simulated_host import SimulatedHost, Work

NATIVE = True

_WORKLOADS = {
    "mostly idle": Work(cpu=3, think=20),
    "CPU-heavy": Work(cpu=4, think=1),
    "heavy tails": Work(cpu=3, think=15, tail=1.5),
    "long leases": Work(cpu=3, think=15, turns=30),
    "merely slow": Work(cpu=3, think=2, sleep=20),
    "barriers in groups of 16": Work(cpu=3, think=15, group=16, barrier=True),
    "bursts": Work(cpu=3, think=20, bunched=0.3, period=30),
    "one barrier for all": Work(cpu=3, think=8, bunched=1, period=30),
}
_TARGET = AutoDensity().slowdown
_SETTLED, _END = 500, 900
_SEEDS = (1, 2, 3)
_BISECTIONS = 6


def _best_fixed(work: Work, around: float) -> tuple[int, float]:
    """The density and its rate. The search ends within 2% of where the target is missed."""
    low, high, met = around / 1.5, around * 2, []
    for _ in range(_BISECTIONS):
        density = round((low * high) ** 0.5)
        host = SimulatedHost(work, density=density).run(500)
        if host.p99(100) <= _TARGET:
            low = density
            met.append((density, host.rate(100)))
        else:
            high = density
    return max(met, key=lambda found: found[1])


def _take(name: str) -> Row:
    hosts = [SimulatedHost(_WORKLOADS[name], seed=seed).run(_END) for seed in _SEEDS]
    limits = [[limit for at, limit in host.limits if at >= _SETTLED] for host in hosts]
    density, rate = _best_fixed(_WORKLOADS[name], fmean(limits[0]))
    return {
        "workload": name,
        "best": density,
        "share": min(host.rate(_SETTLED) for host in hosts) / rate,
        "p99": max(host.p99(_SETTLED) for host in hosts),
        "swing": max(max(own) / min(own) - 1 for own in limits),
    }


def run(bench: Bench) -> Report:
    rows = bench.steps(list(_WORKLOADS), _take)
    shown = [
        [r["workload"], r["best"], f"{r['share']:.0%}", f"{r['p99']:.2f}", f"{r['swing']:.0%}"] for r in rows
    ]
    share, p99, swing = (
        min(r["share"] for r in rows),
        max(r["p99"] for r in rows),
        max(r["swing"] for r in rows),
    )
    return Report(
        [
            Table(
                ["WORST OF THREE SEEDS", "BEST FIXED", "OF ITS RATE", "P99 SLOWDOWN", "LIMIT'S SWING"], shown
            )
        ],
        [
            Target("90% of the best fixed density's rate", f"{share:.0%}", share >= 0.9),
            Target(f"p99 within 1.2 x {_TARGET:g}", f"{p99 / _TARGET:.2f} x", p99 <= 1.2 * _TARGET),
            Target("the settled limit stays within 25%", f"{swing:.0%}", swing <= 0.25),
        ],
        rows,
    )
