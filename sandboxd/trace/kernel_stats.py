"""What schedstat and cgroups say of a sandbox. They serve where the probes are off."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from sandboxd.host.threads import read_proc, threads_below

# A fork bomb must not hold up the event loop.
_MOST_THREADS = 2048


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
        self._stat = _open(path / "cpu.stat")
        self._pressure = _open(path / "cpu.pressure")

    def throttled(self) -> float | None:
        words = _words(self._stat)
        return int(words[words.index(b"throttled_usec") + 1]) / 1e6 if b"throttled_usec" in words else None

    def cpu_stall(self) -> float | None:
        words = _words(self._pressure)
        return int(words[-1].removeprefix(b"total=")) / 1e6 if b"full" in words else None

    def close(self) -> None:
        for descriptor in (self._stat, self._pressure):
            if descriptor is not None:
                os.close(descriptor)
        self._stat = self._pressure = None


class KernelStats:
    """One sandbox's totals."""

    def __init__(self, cgroup: CgroupFiles | None, pid: int, vcpu_threads: Sequence[int]) -> None:
        self._cgroup = cgroup
        self._threads = [_open(f"/proc/{pid}/task/{thread}/schedstat") for thread in vcpu_threads]

    def throttled(self) -> float | None:
        return self._cgroup.throttled() if self._cgroup else None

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


def read_process_tree(pid: int) -> Stats:
    """The totals of `pid` and all below it, for sandboxes that have neither vCPUs nor pressure figures.

    A process that has ended leaves its CPU time to its parent, but not its waiting. So an ended process is
    taken to have waited as long for each second of CPU as the living ones have.
    """
    ran = waited = ticks = 0
    for process, thread in islice(threads_below(pid), _MOST_THREADS):
        with suppress(OSError, IndexError, ValueError):
            if thread == process:
                ticks += sum(map(int, read_proc(f"/proc/{process}/stat").rpartition(b")")[2].split()[13:15]))
            figures = read_proc(f"/proc/{process}/task/{thread}/schedstat").split()
            ran += int(figures[0])
            waited += int(figures[1])
    if not ran:
        return Stats()
    cpu = ran / 1e9 + ticks / os.sysconf("SC_CLK_TCK")
    return Stats(ran=cpu, waited=cpu * waited / ran)
