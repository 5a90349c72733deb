"""What schedstat and cgroups say of a sandbox. They serve where the probes are off."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from sandboxd.host.threads import read_proc, threads_below

# A fork bomb must not hold up the event loop.
_MOST_THREADS = 2048
_TICKS = os.sysconf("SC_CLK_TCK")


@dataclass(slots=True)
class Stats:
    """Running totals in seconds. None is unknown.

    `ran` and `waited` are the vCPUs' time on CPUs and in run queues, throttling included. `cpu_stall` is
    time in which no thread of the sandbox could get a CPU.
    """

    ran: float | None = None
    waited: float | None = None
    throttled: float | None = None
    cpu_stall: float | None = None

    def since(self, before: "Stats") -> "Stats":
        return Stats(
            _less(self.ran, before.ran),
            _less(self.waited, before.waited),
            _less(self.throttled, before.throttled),
            _less(self.cpu_stall, before.cpu_stall),
        )


def _less(after: float | None, before: float | None) -> float | None:
    return None if after is None or before is None else max(0.0, after - before)


def _open(path: str | Path) -> int | None:
    try:
        return os.open(path, os.O_RDONLY)
    except OSError:
        return None


def _words(descriptor: int | None) -> list[bytes]:
    try:
        return [] if descriptor is None else os.pread(descriptor, 1024, 0).split()
    except OSError:
        return []


class CgroupFiles:
    """A slot's statistics, kept open from one sandbox to the next: an open costs more than a read."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._stat = _open(path / "cpu.stat")
        self._pressure = _open(path / "cpu.pressure")
        self._quota = _open(path / "cpu.max")
        self._had_quota = True
        self._throttled: float | None = None

    def throttled(self) -> float | None:
        """Reading cpu.stat takes a host-wide lock, and without a quota the figure stands still."""
        has_quota = _words(self._quota)[:1] != [b"max"]
        if has_quota or self._had_quota:
            words, key = _words(self._stat), b"throttled_usec"
            self._throttled = int(words[words.index(key) + 1]) / 1e6 if key in words else None
        self._had_quota = has_quota
        return self._throttled

    def cpu_stall(self) -> float | None:
        words = _words(self._pressure)
        return int(words[-1].removeprefix(b"total=")) / 1e6 if b"full" in words else None

    def frozen(self) -> bool:
        with suppress(OSError):
            return b"frozen 1" in read_proc(f"{self._path}/cgroup.events")
        return False

    def close(self) -> None:
        for descriptor in (self._stat, self._pressure, self._quota):
            if descriptor is not None:
                os.close(descriptor)
        self._stat = self._pressure = self._quota = None


class KernelStats:
    """One sandbox's totals."""

    def __init__(self, cgroup: CgroupFiles | None, pid: int, vcpu_threads: Sequence[int]) -> None:
        self._cgroup = cgroup
        self._threads = [_open(f"/proc/{pid}/task/{thread}/schedstat") for thread in vcpu_threads]

    def throttled(self) -> float | None:
        return self._cgroup.throttled() if self._cgroup else None

    def frozen(self) -> bool:
        return bool(self._cgroup and self._cgroup.frozen())

    def read(self) -> Stats:
        stats = Stats(throttled=self.throttled())
        threads = [_words(descriptor) for descriptor in self._threads]
        if threads and all(threads):
            stats.ran = sum(int(words[0]) for words in threads) / 1e9
            stats.waited = sum(int(words[1]) for words in threads) / 1e9
        elif self._cgroup:
            stats.cpu_stall = self._cgroup.cpu_stall()
        return stats

    def close(self) -> None:
        for descriptor in self._threads:
            if descriptor is not None:
                os.close(descriptor)
        self._threads = []


@dataclass(frozen=True, slots=True)
class Tree:
    """A process and all below it, at one moment. Times are running totals in seconds."""

    #: Of ended processes too.
    ran: float = 0.0
    #: By thread id, for the living: the time on CPUs, and in run queues.
    threads: Mapping[int, tuple[float, float]] = field(default_factory=dict)
    #: Of the whole host, over all its CPUs.
    host_busy: float = 0.0


def read_process_tree(pid: int) -> Tree:
    """For sandboxes that have neither vCPUs nor pressure figures."""
    threads, ticks = {}, 0
    for process, thread in islice(threads_below(pid), _MOST_THREADS):
        with suppress(OSError, IndexError, ValueError):
            if thread == process:
                ticks += sum(map(int, _stat_fields(f"/proc/{process}/stat")[13:15]))
            figures = read_proc(f"/proc/{process}/task/{thread}/schedstat").split()
            threads[thread] = int(figures[0]) / 1e9, int(figures[1]) / 1e9
    return Tree(sum(ran for ran, _ in threads.values()) + ticks / _TICKS, threads, _host_busy())


def _stat_fields(path: str) -> list[bytes]:
    return read_proc(path).rpartition(b")")[2].split()


def _host_busy() -> float:
    with open("/proc/stat", "rb", buffering=0) as file:
        user, nice, system, _, _, irq, softirq, steal = map(int, file.read(256).split()[1:9])
    return (user + nice + system + irq + softirq + steal) / _TICKS


def thread_states(pid: int, depth: int) -> set[bytes]:
    """The letters of /proc for the threads of `pid`, and of its descendants down to `depth`."""
    states = set()
    with suppress(OSError, IndexError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            states.add(_stat_fields(f"/proc/{pid}/task/{thread}/stat")[0])
            for child in read_proc(f"/proc/{pid}/task/{thread}/children").split() if depth else ():
                states |= thread_states(int(child), depth - 1)
    return states
