"""The whole host's CPU and memory pressure, from /proc."""

import math
import os
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import psutil

from sandboxd.host.threads import read_proc


def stall_seconds(file: str) -> float:
    """The time so far in which some task waited, by a PSI file of the host's or a cgroup's. 0 without PSI."""
    try:
        return int(read_proc(file).split()[4].removeprefix(b"total=")) / 1e6
    except OSError:
        return 0.0


def longest_run_queue() -> int:
    """The tasks on the fullest CPU at this instant, were they spread evenly. The caller is left out."""
    runnable = int(Path("/proc/loadavg").read_bytes().split()[3].partition(b"/")[0])
    return math.ceil((runnable - 1) / (os.cpu_count() or 1))


@dataclass(frozen=True)
class Usage:
    at: float
    #: Each CPU's idle ticks and all of its ticks.
    ticks: Mapping[int, tuple[int, int]]
    memory_stall: float
    memory_spare: float

    @classmethod
    def read(cls) -> "Usage":
        ticks = {}
        # psutil's list does not say which CPU is which once one is offline.
        for line in Path("/proc/stat").read_bytes().splitlines()[1:]:
            if not line.startswith(b"cpu"):
                break
            name, *columns = line.split()
            spent = list(map(int, columns[:8]))
            ticks[int(name[3:])] = spent[3] + spent[4], sum(spent)
        memory = psutil.virtual_memory()
        return cls(
            time.monotonic(), ticks, stall_seconds("/proc/pressure/memory"), memory.available / memory.total
        )

    def busy_since(self, before: "Usage", cpus: Iterable[int]) -> float:
        known = [cpu for cpu in cpus if cpu in self.ticks and cpu in before.ticks]
        idle, whole = (sum(self.ticks[cpu][i] - before.ticks[cpu][i] for cpu in known) for i in (0, 1))
        return min(1.0, max(0.0, 1 - idle / whole)) if whole > 0 else 0.0
