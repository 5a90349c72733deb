"""The host threads and processes behind one sandbox."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress

import psutil

from sandboxd.host.placement import Seat
from sandboxd.model.sandbox import MemoryUse


def _tree(pid: int) -> list[psutil.Process]:
    """psutil's own `children` reads every process of the host."""
    tree, pending = [], [pid]
    while pending:
        with suppress(psutil.NoSuchProcess, OSError):
            tree.append(process := psutil.Process(pending.pop()))
            for thread in os.listdir(f"/proc/{process.pid}/task"):
                with open(f"/proc/{process.pid}/task/{thread}/children") as children:
                    pending += map(int, children.read().split())
    return tree


def pin(pid: int, vcpu_threads: Sequence[int], seats: Sequence[Seat]) -> None:
    """Give each vCPU thread its seat. Without vCPU threads, the whole process tree is the guest."""
    # A sandbox that has just died is noticed elsewhere.
    with suppress(ProcessLookupError, FileNotFoundError):
        if not vcpu_threads:
            for process in _tree(pid):
                os.sched_setaffinity(process.pid, frozenset().union(*(seat.vcpu for seat in seats)))
            return
        vmm = frozenset().union(*(seat.vmm for seat in seats))
        seat_of = dict(zip(vcpu_threads, seats, strict=False))
        for thread in map(int, os.listdir(f"/proc/{pid}/task")):
            os.sched_setaffinity(thread, seat_of[thread].vcpu if thread in seat_of else vmm)


def memory_use(pid: int) -> MemoryUse:
    """Walks page tables, so call it on a worker thread."""
    use = MemoryUse(pss=0, private=0)
    for process in _tree(pid):
        with suppress(OSError), open(f"/proc/{process.pid}/smaps_rollup") as rollup:
            sizes = {name: int(kib) * 1024 for name, kib in re.findall(r"(\w+): +(\d+) kB", rollup.read())}
            use.pss += sizes.get("Pss", 0)
            # Not USS, which takes the snapshot's pages for private while no other clone maps them.
            use.private += sizes.get("Pss_Anon", 0)
    return use


def seconds_waited(pid: int) -> float:
    """How long the living threads of `pid` and all below it have stood in run queues."""
    nanoseconds = 0
    for process in _tree(pid):
        with suppress(psutil.Error, OSError):
            for thread in process.threads():
                with open(f"/proc/{process.pid}/task/{thread.id}/schedstat") as figures:
                    nanoseconds += int(figures.read().split()[1])
    return nanoseconds / 1e9


def private_memory(pid: int) -> int:
    """What a VMM holds besides the snapshot's shared pages. Cheap, unlike `memory_use`."""
    with suppress(psutil.Error):
        figures = psutil.Process(pid).memory_info()
        return int(figures.rss - figures.shared)
    return 0
