"""What the engine tells of its sandboxes, and what it gets back: each command's time, by cause."""

import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from sandboxd.config import Config
from sandboxd.errors import SandboxdError
from sandboxd.host import journal
from sandboxd.host.slots import Slot
from sandboxd.model.command import ExecResult
from sandboxd.model.sandbox import SandboxInfo
from sandboxd.model.status import ProbeStatus
from sandboxd.model.topology import Topology
from sandboxd.trace.kernel_stats import CgroupFiles, KernelStats, Stats, read_process_tree


class Observer:
    def __init__(self, config: Config, topology: Topology) -> None:
        self._config = config
        self._cgroups: dict[Path, CgroupFiles] = {}

    async def start(self) -> None:
        """Returns at once."""

    async def close(self) -> None:
        for files in self._cgroups.values():
            files.close()

    def reconfigure(self, config: Config) -> None:
        self._config = config

    def status(self) -> ProbeStatus:
        return ProbeStatus(state="off", reason="timing comes from schedstat and cgroups")

    def watch(self, sandbox_id: str, template: str, slot: Slot) -> "Watch":
        if slot.cgroup and slot.cgroup.path not in self._cgroups:
            self._cgroups[slot.cgroup.path] = CgroupFiles(slot.cgroup.path)
        return Watch(self._cgroups[slot.cgroup.path] if slot.cgroup else None)

    def create_failed(
        self, template: str, labels: Mapping[str, str], seconds: float, error: SandboxdError
    ) -> None:
        journal.log("debug", "create_failed", f"a create failed after {seconds:.1f} s", template=template)


class Watch:
    def __init__(self, cgroup: CgroupFiles | None) -> None:
        self._cgroup = cgroup
        self.pid = 0
        self.vcpus = 1
        self.stats = KernelStats(cgroup, 0, ())
        self.meters: set[Meter] = set()

    def attach(self, pid: int, vcpu_threads: Sequence[int]) -> None:
        self.pid = pid
        self.stats = KernelStats(self._cgroup, pid, vcpu_threads)

    def pooled(self) -> None:
        """The clone is ready."""

    def leased(self, info: SandboxInfo, *, recovered: bool = False) -> None:
        self.vcpus = info.vcpus

    def begin(self, program: str, received: float) -> "Meter":
        return Meter(self, received)

    def close(self) -> None:
        self.stats.close()


class Meter:
    def __init__(self, watch: Watch, received: float) -> None:
        self._watch = watch
        self._received = received
        self._overlapped = bool(watch.meters)
        for other in watch.meters:
            other._overlapped = True
        watch.meters.add(self)
        self._before = watch.stats.read()
        self._sent = time.monotonic()
        self._answered: float | None = None
        self._spent = Stats()

    def host_seconds(self) -> float:
        spent = self._watch.stats.read().since(self._before)
        if spent.waited is None and spent.cpu_stall is None:
            spent = read_process_tree(self._watch.pid)
        unserved = time.monotonic() - self._sent - (spent.cpu or 0.0) / self._watch.vcpus
        return max(0.0, min(spent.waited or 0.0, unserved), spent.cpu_stall or 0.0)

    def answered(self) -> None:
        self._answered = time.monotonic()
        self._spent = self._watch.stats.read().since(self._before)

    def finish(self, result: ExecResult, guest_seconds: float) -> None:
        now = time.monotonic()
        window = (self._answered or now) - self._sent
        result.duration = now - self._received
        result.timing = {"dispatch": result.duration - window}
        if self._spent.waited is not None:
            result.timing["run_queue"] = min(window, self._spent.waited)
        result.timing["unattributed"] = max(0.0, result.duration - sum(result.timing.values()))
        result.timing_partial = True
        result.overlapped = self._overlapped
        self.abandon()

    def abandon(self) -> None:
        self._watch.meters.discard(self)
