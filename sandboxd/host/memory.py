"""The memory that is really left for sandboxes, and the cgroup files that take memory from them."""

import math
import re
from collections.abc import Mapping, Set
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from sandboxd.errors import HostError
from sandboxd.host.cgroups import Cgroup
from sandboxd.host.pressure import stall_seconds
from sandboxd.host.threads import private_memory, read_proc
from sandboxd.model.units import GIB, KIB, MIB

# Shares are taken of no more than this, or a large host would hold back hundreds of GiB.
_LARGEST = 128 * GIB
# Below what is in use, a write to `memory.high` reclaims for as long as guests read their pages back.
_LEAST_GROWTH = 16 * MIB
_NODES = Path("/sys/devices/system/node")


@dataclass(frozen=True)
class Room:
    """A NUMA node's part of each limit on it, as (size, free). Page cache that can be dropped is free."""

    limits: tuple[tuple[int, int], ...]

    def above(self, share: float) -> int:
        """The bytes left until only this share of some limit is free. Negative past that point."""
        return min(int(free - share * min(size, _LARGEST)) for size, free in self.limits)


class HostMemory:
    """`root` is the holder's cgroup."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._brakes: dict[int, int] = {}

    def rooms(self, mems: Mapping[int, Set[int]]) -> dict[int, Room]:
        """`mems` has the memory nodes that each NUMA node's sandboxes may use."""
        shared = [
            (limit // len(mems), (limit - _in_use(cgroup)) // len(mems))
            for cgroup in (self._root, *self._root.parents)
            if (limit := _limit(cgroup))
        ]
        rooms = {}
        for node, own in mems.items():
            sharers = sum(other == own for other in mems.values())
            size, free = (sum(column) // sharers for column in zip(*map(self._node, own), strict=True))
            rooms[node] = Room(((size, free), *shared))
        return rooms

    def brake(self, node: int, growth: int) -> None:
        """Have the kernel slow a node's sandboxes once they have grown by this much. Blocks."""
        cgroup = self._root / f"node{node}"
        with suppress(FileNotFoundError):  # the node has had no sandbox yet
            high, last = _in_use(cgroup) + max(growth, _LEAST_GROWTH), self._brakes.get(node, math.inf)
            if abs(high - last) > max(MIB, growth // 16) and (growth > _LEAST_GROWTH or high < last):
                (cgroup / "memory.high").write_text(str(high))
                self._brakes[node] = high

    def check_swap(self) -> None:
        """Raises where `push_out` could not work."""
        limit = self._root / "memory.swap.max"
        if not (limit.exists() and (self._root / "memory.reclaim").exists()):
            raise HostError("this kernel cannot swap a cgroup out", "use Linux 5.19 or later, with swap")
        if limit.read_text().strip() == "0":
            raise HostError("the holder may not use swap", "unset its MemorySwapMax")
        if not int(read_proc("/proc/sys/vm/swappiness")):
            raise HostError("vm.swappiness is 0", "set it to 1 or more")

    def slot_sizes(self, nodes: Set[int]) -> list[int]:
        """Of every process of the daemon's, without the page cache. Blocks."""
        sizes = []
        for slot in (slot for node in nodes for slot in self._root.glob(f"node{node}/slot*")):
            with suppress(OSError):
                sizes.append(_in_use(slot))
        return sizes

    def resident(self, pid: int) -> int:
        return private_memory(pid)

    def swapped(self, cgroup: Cgroup | None = None) -> int:
        """Of one slot, or of all."""
        with suppress(OSError):
            return int(read_proc(f"{cgroup.path if cgroup else self._root}/memory.swap.current"))
        return 0

    def stalled(self, cgroup: Cgroup) -> float:
        """The seconds so far in which the kernel held the slot up for lack of memory."""
        return stall_seconds(f"{cgroup.path}/memory.pressure")

    def push_out(self, cgroup: Cgroup, size: int) -> int:
        """Drop a slot's page cache, and swap out its memory, up to `size`. Returns what that freed."""
        before = int(read_proc(f"{cgroup.path}/memory.current"))
        cgroup.write("memory.swap.max", "max")
        try:
            with suppress(BlockingIOError):  # the kernel found less than that
                (cgroup.path / "memory.reclaim").write_text(str(size))
        finally:
            cgroup.forbid_swap()
        return before - int(read_proc(f"{cgroup.path}/memory.current"))

    def _node(self, memory_node: int) -> tuple[int, int]:
        text = (_NODES / f"node{memory_node}/meminfo").read_text()
        sizes = {name: int(size) * KIB for name, size in re.findall(r"(\S+): +(\d+) kB", text)}
        free = ("MemFree", "Active(file)", "Inactive(file)", "SReclaimable")
        return sizes["MemTotal"], sum(sizes[name] for name in free)


def _limit(cgroup: Path) -> int | None:
    limits = []
    for name in ("memory.max", "memory.high"):
        with suppress(FileNotFoundError, ValueError):  # above the tree, or "max"
            limits.append(int(read_proc(f"{cgroup}/{name}")))
    return min(limits, default=None)


def _in_use(cgroup: Path) -> int:
    words = read_proc(f"{cgroup}/memory.stat").split()
    kinds = dict(zip(words[::2], words[1::2], strict=True))
    droppable = sum(int(kinds[kind]) for kind in (b"active_file", b"inactive_file", b"slab_reclaimable"))
    return int(read_proc(f"{cgroup}/memory.current")) - droppable
