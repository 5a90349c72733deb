"""The probes' maps, read and written as plain memory. The layouts are those of bpf/layout.h."""

import mmap
import re
import struct
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from operator import add

from sandboxd.model.diagnosis import Histogram
from sandboxd.trace.accounting import FAULT_DISK, HALTED, PARTS, VMM_CPU
from sandboxd.trace.exit_reasons import FAULTS, exit_name

BUCKETS = 22
_COLUMN = 2 + BUCKETS
_LATENCY = struct.Struct(f"{26 * _COLUMN}Q")
#: Each map's value size, which the probe process confirms.
SIZES = {"ids": 4096, "vcpus": 320, "vmms": 64, "vcpu_latency": _LATENCY.size, "cpu_latency": _LATENCY.size}

# head, since, part, faults_until, vmm_seen[3], limited_seen, spent and held, tail
_VCPU = struct.Struct("25Q")
_SUSPECT = struct.Struct(f"{_VCPU.size}xQQ16s")
_NEW_VCPU = struct.Struct(f"8xQQ{_SUSPECT.size - 24}xII{SIZES['vcpus'] - _SUSPECT.size - 8}x")
# clocks[3], limited, limited_until
_CLOCKS = struct.Struct("5q")
_VMM = struct.Struct(f"{_CLOCKS.size}xI20x")
_IS_VMM = 0x8000
_ASLEEP = 3
_SANDBOX, _REFILL = 1, 2
_NO_LATENCY = bytes(_LATENCY.size)
_NOT_ZERO = re.compile(rb"[^\0]")
MAX_ROWS = _IS_VMM


class Counters:
    def __init__(self, maps: Mapping[str, mmap.mmap], rows: int, part: tuple[int, int] = (0, 1)) -> None:
        """With a `part` of (2, 5), this process has the third of every five rows."""
        self.ids = memoryview(maps["ids"]).cast("H")
        self.vcpus = maps["vcpus"]
        self.vmms = maps["vmms"]
        self.vcpu_latency = maps["vcpu_latency"]
        self._cpu_latency = maps["cpu_latency"]
        # Row 0 means untracked. A freed row goes last, so that no probe still writes to it when it is reused.
        self.free = deque(range(1 + part[0], rows, part[1]))
        # A worker that has died has left its threads in the map.
        for found in _NOT_ZERO.finditer(maps["ids"]) if part[0] else ():
            if (row := self.ids[found.start() // 2] & ~_IS_VMM) and (row - 1) % part[1] == part[0]:
                self.ids[found.start() // 2] = 0

    @classmethod
    def from_descriptors(
        cls, descriptors: Mapping[str, int], rows: int, cpus: int, part: tuple[int, int]
    ) -> "Counters":
        entries = {"ids": 2048, "cpu_latency": cpus}
        maps = {
            name: mmap.mmap(descriptors[name], size * entries.get(name, rows)) for name, size in SIZES.items()
        }
        return cls(maps, rows, part)

    def track(self, pid: int, vcpu_threads: Sequence[int], now: int) -> "Tracked | None":
        """Take a row for each of a sandbox's vCPUs. None if the maps have no room."""
        if not 0 < len(vcpu_threads) <= len(self.free):
            return None
        return Tracked(self, pid, vcpu_threads, now)

    def cpu_histograms(self, cpus: Iterable[int]) -> tuple[Histogram, dict[str, Histogram]]:
        return _histograms(_LATENCY.unpack_from(self._cpu_latency, cpu * _LATENCY.size) for cpu in cpus)


class Tracked:
    """One sandbox's rows. Times are nanoseconds of the monotonic clock."""

    def __init__(self, counters: Counters, pid: int, vcpu_threads: Sequence[int], now: int) -> None:
        self._counters = counters
        self._rows = [counters.free.popleft() for _ in vcpu_threads]
        vmm = self._rows[0]
        self._vmm = vmm * _VMM.size
        self._vcpus = [row * SIZES["vcpus"] for row in self._rows]
        self._latency = [slice(row * _LATENCY.size, (row + 1) * _LATENCY.size) for row in self._rows]
        self._ids = {pid: _IS_VMM | vmm, **dict(zip(vcpu_threads, self._rows, strict=True))}
        _VMM.pack_into(counters.vmms, self._vmm, _REFILL)
        # Each vCPU starts as asleep. If it is not, its next event corrects that within a tick.
        for offset in self._vcpus:
            _NEW_VCPU.pack_into(counters.vcpus, offset, now, HALTED, vmm, _ASLEEP)
        for thread, row in self._ids.items():
            counters.ids[thread] = row

    def lease(self) -> None:
        self._counters.vmms[self._vmm + _CLOCKS.size] = _SANDBOX
        for where in self._latency:
            self._counters.vcpu_latency[where] = _NO_LATENCY

    def release(self) -> None:
        for thread, row in self._ids.items():
            if self._counters.ids[thread] == row:  # else the thread id belongs to a newer sandbox already
                self._counters.ids[thread] = 0
        self._counters.free.extend(self._rows)

    def read(self, now: int) -> list[int]:
        """The totals of all vCPUs up to `now`: time by part, then waits by culprit."""
        totals = self._read_vcpu(self._vcpus[0], now)
        for offset in self._vcpus[1:]:
            totals = list(map(add, totals, self._read_vcpu(offset, now)))
        return totals

    def _read_vcpu(self, offset: int, now: int) -> list[int]:
        for _ in range(16):
            row = _VCPU.unpack_from(self._counters.vcpus, offset)
            if row[0] == row[-1]:
                break
        since, part, faults_until = row[1:4]
        totals = list(row[8:-1])
        left = max(0, now - since)
        if part == HALTED:  # as split_halt in bpf/states.c will
            share = min(max(0, faults_until - since), left)
            totals[FAULT_DISK] += share
            left -= share
            *clocks, limited, limited_until = _CLOCKS.unpack_from(self._counters.vmms, self._vmm)
            so_far = [clock + now if clock & 1 else clock for clock in clocks]
            so_far.append(limited - max(0, limited_until - now))
            for cause, total, seen in zip(range(VMM_CPU, HALTED), so_far, row[4:8], strict=True):
                share = min(max(0, total - seen), left)
                totals[cause] += share
                left -= share
        totals[min(part, PARTS - 1)] += left
        return totals

    def forget_suspects(self) -> None:
        for offset in self._vcpus:
            self._counters.vcpus[offset + _VCPU.size : offset + _VCPU.size + 8] = bytes(8)

    def suspect(self) -> tuple[int, str]:
        """The pid and thread name of the host process that has held up the vCPUs most."""
        _, pid, name = max(_SUSPECT.unpack_from(self._counters.vcpus, offset) for offset in self._vcpus)
        return pid, name.partition(b"\0")[0].decode(errors="replace")

    def copy_latency(self) -> list[bytes]:
        return [self._counters.vcpu_latency[where] for where in self._latency]

    def histograms(self) -> tuple[Histogram, dict[str, Histogram]]:
        return _histograms(map(_LATENCY.unpack, self.copy_latency()))

    def costliest_exit(self, before: Sequence[bytes]) -> str:
        """The reason that has taken most time since `copy_latency` returned `before`, faults aside."""
        spent: dict[str, int] = {}
        for sign, copies in ((1, self.copy_latency()), (-1, before)):
            for copy in copies:
                words = memoryview(copy).cast("Q")
                for reason, total in zip(words[::_COLUMN], words[1::_COLUMN], strict=True):
                    if reason and (name := exit_name(reason)) not in FAULTS:
                        spent[name] = spent.get(name, 0) + sign * total
        return max(spent, key=spent.__getitem__, default="")


def _histograms(rows: Iterable[Sequence[int]]) -> tuple[Histogram, dict[str, Histogram]]:
    """The sums over rows: the run queue's, and the exits' by reason."""
    queue = Histogram(counts=[0] * BUCKETS, seconds=0.0)
    exits: dict[str, Histogram] = {}
    for row in rows:
        for start in range(0, len(row), _COLUMN):
            reason, total = row[start : start + 2]
            if not (total or any(row[start + 2 : start + _COLUMN])):
                continue
            target = queue
            if start:
                name = exit_name(reason) if reason else "other"
                target = exits.setdefault(name, Histogram(counts=[0] * BUCKETS, seconds=0.0))
            target.counts = list(map(add, target.counts, row[start + 2 : start + _COLUMN]))
            target.seconds += total / 1e9
    return queue, exits
