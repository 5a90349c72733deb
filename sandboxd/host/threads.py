"""The host threads and processes behind one sandbox."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress

import psutil

from sandboxd.host.placement import Seat
from sandboxd.model.sandbox import MemoryUse

_OWN_MAPPINGS = 2048


def read_proc(path: str) -> bytes:
    """A file of /proc, at a fraction of the cost of `open`."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return b"".join(iter(lambda: os.read(descriptor, 4096), b""))
    finally:
        os.close(descriptor)


def threads_below(pid: int) -> Iterator[tuple[int, int]]:
    """Each process id and thread id in the tree of `pid`. psutil's `children` reads the whole host's."""
    pending = [pid]
    while pending:
        process = pending.pop()
        with suppress(OSError):
            for thread in map(int, os.listdir(f"/proc/{process}/task")):
                yield process, thread
                pending += map(int, read_proc(f"/proc/{process}/task/{thread}/children").split())


def _processes_below(pid: int) -> list[int]:
    return [process for process, thread in threads_below(pid) if thread == process]


def pin(pid: int, vcpu_threads: Sequence[int], seats: Sequence[Seat]) -> None:
    """Give each vCPU thread its seat. Without vCPU threads, the whole process tree is the guest."""
    # A sandbox that has just died is noticed elsewhere.
    with suppress(ProcessLookupError, FileNotFoundError):
        if not vcpu_threads:
            for process in _processes_below(pid):
                os.sched_setaffinity(process, frozenset().union(*(seat.vcpu for seat in seats)))
            return
        vmm = frozenset().union(*(seat.vmm for seat in seats))
        seat_of = dict(zip(vcpu_threads, seats, strict=False))
        for thread in map(int, os.listdir(f"/proc/{pid}/task")):
            os.sched_setaffinity(thread, seat_of[thread].vcpu if thread in seat_of else vmm)


def memory_use(pid: int) -> MemoryUse:
    """The kernel walks page tables for this, so call it on a worker thread."""
    use = MemoryUse(pss=0, private=0)
    for process in _processes_below(pid):
        with suppress(OSError), open(f"/proc/{process}/smaps_rollup") as rollup:
            sizes = {name: int(kib) * 1024 for name, kib in re.findall(r"(\w+): +(\d+) kB", rollup.read())}
            use.pss += sizes.get("Pss", 0)
            # Not USS, which takes the snapshot's pages for private while no other clone maps them.
            use.private += sizes.get("Pss_Anon", 0)
            use.parked += sizes.get("Swap", 0)
    return use


def seconds_waited(pid: int) -> float:
    """How long the living threads of `pid` and all below it have waited in run queues."""
    nanoseconds = 0
    for process, thread in threads_below(pid):
        with suppress(OSError):
            nanoseconds += int(read_proc(f"/proc/{process}/task/{thread}/schedstat").split()[1])
    return nanoseconds / 1e9


def private_memory(pid: int) -> int:
    """What a VMM holds besides the snapshot's shared pages. Cheap, unlike `memory_use`."""
    with suppress(psutil.Error):
        figures = psutil.Process(pid).memory_info()
        return int(figures.rss - figures.shared)
    return 0


def spare_mappings(pid: int) -> int:
    """How many more a VMM may have, and still keep some for its own allocations. Blocks."""
    limit = int(read_proc("/proc/sys/vm/max_map_count"))
    with suppress(OSError), open(f"/proc/{pid}/maps", "rb") as mappings:
        limit -= sum(1 for _ in mappings)
    return max(0, limit - _OWN_MAPPINGS)
