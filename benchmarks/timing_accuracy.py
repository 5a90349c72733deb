"""Does a delay of known size show under its own cause, and does `timing` agree with the kernel?"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from statistics import median
from typing import NamedTuple

from benchmarks import injections
from benchmarks.frame import Bench, Report, Row, Table, Target
from sandboxd import ExecResult, Sandbox

_REPEATS = 2
_DELAY = 2.0
_QUOTA = 0.4
_DISK_RATE = 1 << 20
_SEIZE_CPU = """
import os, time
os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(1))
for _ in range({turns}):
    end = time.monotonic() + 0.1
    while time.monotonic() < end: pass
    time.sleep(0.05)
"""


class Measured(NamedTuple):
    """Seconds: what was known by other means, and what `timing` showed."""

    known: float
    shown: float
    result: ExecResult


@contextmanager
def _sandbox(bench: Bench) -> Iterator[Sandbox]:
    with bench.client.create("python") as box:
        bench.wait_for_pool()
        yield box


def _spin(box: Sandbox, meanwhile: Callable[[], object]) -> ExecResult:
    command = box.start("while :; do :; done")
    meanwhile()
    command.kill()
    return command.wait()


def sleep(bench: Bench) -> Measured:
    with _sandbox(bench) as box:
        result = box.exec(["sleep", str(_DELAY)])
    return Measured(_DELAY, result.timing["guest_idle"], result)


def compute(bench: Bench) -> Measured:
    """Known: the CPU time that the host's kernel gave the vCPU."""
    with _sandbox(bench) as box:
        before = _schedstat(bench, box)[0]
        result = _spin(box, lambda: time.sleep(_DELAY))
        return Measured(_schedstat(bench, box)[0] - before, result.timing["guest"], result)


def seized_cpu(bench: Bench) -> Measured:
    """A real-time process takes the sandbox's CPU. What its start costs is measured alone, and taken off."""

    def seize(box: Sandbox, seconds: float) -> ExecResult:
        pin = f"taskset -c $(cat {box.info.cgroup}/cpuset.cpus.effective)"
        program = _SEIZE_CPU.format(turns=round(seconds / 0.1))
        return _spin(box, lambda: bench.shell.run(f"{pin} python3 -IS -c '{program}'"))

    with _sandbox(bench) as box:
        without, result = seize(box, 0), seize(box, _DELAY)
    return Measured(_DELAY, result.timing["run_queue"] - without.timing["run_queue"], result)


def quota(bench: Bench) -> Measured:
    with bench.overriding({"limits.cpu_quota": _QUOTA}), _sandbox(bench) as box:
        result = _spin(box, lambda: time.sleep(_DELAY / (1 - _QUOTA)))
    return Measured(result.duration * (1 - _QUOTA), result.timing["throttled"], result)


def slow_disk(bench: Bench) -> Measured:
    """Known: the bytes that the sandbox read from the host's disk, over the rate allowed."""
    read = 'dd if="$(command -v python3)" of=/dev/null bs=1M count=2 iflag=direct'
    with _sandbox(bench) as box:
        box.exec(read)
        injections.uncache_root_disk(bench, box)
        with injections.throttled_disk(bench, _DISK_RATE):
            before = _bytes_read(bench, box)
            result = box.exec(read)
            return Measured(
                (_bytes_read(bench, box) - before) / _DISK_RATE, result.timing["device_io"], result
            )


def slow_faults(bench: Bench, rate: int = 2 * _DISK_RATE) -> Measured:
    """As for the disk, with the snapshot evicted. Read-ahead goes on while the guest computes, so bytes over
    rate is the delay only where it far exceeds the command's own time."""
    with injections.evictable_snapshot(bench), _sandbox(bench) as box:
        injections.evict_snapshot(bench, box)
        with injections.throttled_disk(bench, rate):
            before = _bytes_read(bench, box)
            result = box.exec(["python3", "-c", "pass"])
            known = (_bytes_read(bench, box) - before) / rate
    return Measured(known, result.timing["page_fault"], result)


def against_schedstat(bench: Bench) -> Measured:
    """Under a quota and a hog at once."""

    def hog() -> None:
        time.sleep(_DELAY / 2)
        with injections.host_hog(bench):
            time.sleep(_DELAY)

    with bench.overriding({"limits.cpu_quota": _QUOTA}), _sandbox(bench) as box:
        before = _schedstat(bench, box)[1]
        result = _spin(box, hog)
        waited = _schedstat(bench, box)[1] - before
    return Measured(waited, result.timing["run_queue"] + result.timing["throttled"], result)


def _schedstat(bench: Bench, box: Sandbox) -> tuple[float, float]:
    """The vCPU's seconds on a CPU, and waiting for one."""
    ran, waited, _ = bench.shell.run(f"""
        for task in /proc/{box.info.pid}/task/*; do
            read name <$task/comm; read figures <$task/schedstat
            if [ "$name" = "fc_vcpu 0" ]; then echo $figures; fi
        done""").split()
    return int(ran) / 1e9, int(waited) / 1e9


def _bytes_read(bench: Bench, box: Sandbox) -> int:
    words = bench.shell.run(f"cat {box.info.cgroup}/io.stat").split()
    return sum(int(word.removeprefix("rbytes=")) for word in words if word.startswith("rbytes="))


#: Each with the error allowed.
_CHECKS: dict[str, tuple[Callable[[Bench], Measured], float]] = {
    "guest_idle: a sleep": (sleep, 0.2),
    "guest: a busy loop": (compute, 0.2),
    "run_queue: a real-time process": (seized_cpu, 0.2),
    "throttled: a quota": (quota, 0.2),
    "device_io: a throttled disk": (slow_disk, 0.2),
    "run_queue + throttled: schedstat": (against_schedstat, 0.1),
    "page_fault: eviction to a throttled disk": (slow_faults, 0.2),
}


def run(bench: Bench) -> Report:
    def take(name: str) -> Row:
        known, shown, result = _CHECKS[name][0](bench)
        return {"check": name, "known": known, "shown": shown, "duration": result.duration, **result.timing}

    bench.wait_for_probes()
    bench.enter_context(bench.overriding({"pool.size": 1}))
    rows = bench.steps([*_CHECKS] * _REPEATS, take)
    table, targets = [], []
    for name, (_, allowed) in _CHECKS.items():
        own = [row for row in rows if row["check"] == name]
        worst = max((row["shown"] / row["known"] - 1 for row in own), key=abs)
        table.append([name, *(f"{median(row[key] for row in own):.2f}" for key in ("known", "shown"))])
        targets.append(
            Target(f"{name}, within {allowed:.0%}", f"{worst:+.1%} at worst", abs(worst) <= allowed)
        )
    rest = max(row["unattributed"] / row["duration"] for row in rows if row["duration"] > 0.2)
    targets.append(Target("unattributed under 5%", f"{rest:.2%} at worst", rest < 0.05))
    return Report([Table(["CHECK", "KNOWN S", "SHOWN S"], table)], targets, rows)
