"""Slots: a uid, a cgroup, and a network namespace with its tap. Slow to make, so they are reused."""

import asyncio
import itertools
import os
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from sandboxd.errors import HostError
from sandboxd.host.cgroups import Cgroup, Limits
from sandboxd.host.files import names_in, own_folder
from sandboxd.host.launcher.client import Ending, Launcher
from sandboxd.host.tap import make_tap
from sandboxd.model.topology import Topology


@dataclass(eq=False)
class Slot:
    """`cgroup` is None without a delegated tree, and `namespace` where the backend has no taps."""

    index: int
    node: int
    uid: int
    cgroup: Cgroup | None
    namespace: str | None
    #: The limits of the sandbox that is in the slot.
    limits: Limits | None = None
    #: Whether the namespace holds a bare tap, and nothing of an earlier sandbox.
    fresh_tap: bool = False
    #: Held while the slot's network is being changed.
    wiring: asyncio.Lock = field(default_factory=asyncio.Lock)
    #: Ends what the proxy does for the slot's sandbox. Call it under `wiring`, before the slot is released.
    leave_proxy: Callable[[], Awaitable[None]] | None = None


class Claims:
    """Which of a daemon's processes has each slot: a link for each, to the number of that process.

    A slot's namespace lives in its process's launcher, so a claim lasts for as long as that does.
    """

    def __init__(self, folder: Path, process: int) -> None:
        self._folder, self._process = own_folder(folder), str(process)

    def take(self, index: int) -> bool:
        """Whether the slot is this process's, as it becomes if it is nobody's."""
        try:
            os.symlink(self._process, self._folder / str(index))
        except FileExistsError:
            return self._has(index)
        return True

    def held(self) -> set[int]:
        return set(filter(self._has, map(int, names_in(self._folder))))

    def give_up(self, index: int) -> None:
        (self._folder / str(index)).unlink()

    def _has(self, index: int) -> bool:
        with suppress(FileNotFoundError):
            return os.readlink(self._folder / str(index)) == self._process
        return False


class Slots:
    def __init__(
        self,
        launcher: Launcher,
        topology: Topology,
        first_uid: int,
        *,
        taps: bool,
        claims: Claims | None = None,
    ) -> None:
        """A daemon of one process needs no `claims`."""
        self._is_ours: Callable[[int], bool] = claims.take if claims else lambda _: True
        self._unmade = itertools.count()
        self._launcher = launcher
        self.nodes = {node.id: node for node in topology.usable()}
        self._first_uid = first_uid
        self._taps = taps
        self._root = Cgroup(launcher.cgroup) if launcher.cgroup else None
        if self._root:  # only a sandbox that is being parked may go to swap
            self._root.child("launcher").forbid_swap()
        self._node_cgroups: dict[int, Cgroup] = {}
        self._all: dict[int, Slot] = {}
        self._free: dict[int, dict[int, Slot]] = defaultdict(dict)
        self._counts: Counter[int] = Counter()
        # Slots outlive the daemon, in the holder's cgroup tree.
        for path in sorted(launcher.cgroup.glob("node*/slot*")) if launcher.cgroup else ():
            if self._is_ours(index := int(path.name[4:])):
                self.release(self._add(index, int(path.parent.name[4:])))

    def count(self, node: int) -> int:
        return self._counts[node]

    async def acquire(self, node: int, limits: Limits) -> Slot:
        if self._free[node]:
            _, slot = self._free[node].popitem()
        else:
            slot = self._add(next(i for i in self._unmade if i not in self._all and self._is_ours(i)), node)
        try:
            if slot.namespace and not slot.fresh_tap:
                namespace = await self._launcher.namespace(slot.namespace)
                await asyncio.to_thread(make_tap, namespace, slot.uid)
                slot.fresh_tap = True
            if slot.cgroup:
                slot.cgroup.apply(limits)
        except BaseException:
            self.release(slot)
            raise
        slot.limits = limits
        return slot

    def reclaim(self, index: int, node: int) -> Slot:
        """The slot of a sandbox that an earlier daemon started."""
        if slot := self._all.get(index):
            del self._free[slot.node][index]
            return slot
        self._is_ours(index)
        return self._add(index, node)

    def release(self, slot: Slot) -> None:
        """Call only once the sandbox's process is reaped and its files are gone."""
        self._free[slot.node][slot.index] = slot

    async def run_on_node(self, node: int, argv: Sequence[str]) -> Ending:
        """Run a host program whose page cache lands on that NUMA node, charged to a long-lived cgroup."""
        cgroup = self._helper_cgroup(node, "cache")
        path = cgroup.path if cgroup else None
        return await self._launcher.run(argv, cgroup=path, cpus=self.nodes[node].cpus)

    def move_to_node(self, node: int, pid: int) -> None:
        """Move a restorer to its NUMA node. A restorer that cannot be moved works where it is."""
        with suppress(OSError, HostError):
            os.sched_setaffinity(pid, self.nodes[node].cpus)
        with suppress(OSError, HostError):
            if cgroup := self._helper_cgroup(node, "restorer"):
                # All of the NUMA node's creates wait for the restorer, so it outweighs any one sandbox.
                cgroup.write("cpu.weight", "1000")
                cgroup.write("cgroup.procs", str(pid))

    def _helper_cgroup(self, node: int, name: str) -> Cgroup | None:
        if cgroup := self._child_cgroup(node, name):
            cgroup.forbid_swap()
            # Before Linux 6.2, joining a cpuset resets the affinity.
            cgroup.confine(self.nodes[node].cpus, {self.nodes[node].memory_node})
        return cgroup

    def _child_cgroup(self, node: int, name: str) -> Cgroup | None:
        if self._root is None:
            return None
        if node not in self._node_cgroups:
            self._node_cgroups[node] = self._root.child(f"node{node}")
        return self._node_cgroups[node].child(name)

    def _add(self, index: int, node: int) -> Slot:
        name = f"slot{index}"
        cgroup = self._child_cgroup(node, name)
        self._all[index] = Slot(index, node, self._first_uid + index, cgroup, name if self._taps else None)
        self._counts[node] += 1
        return self._all[index]
