"""Takes the engine's reports about its sandboxes, and answers `why`, `top` and `trace`."""

import asyncio
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from sandboxd.background import Listeners
from sandboxd.config import Config
from sandboxd.errors import Conflict, SandboxdError, SandboxNotFound
from sandboxd.host.slots import Slot
from sandboxd.model.diagnosis import (
    Activity,
    Diagnosis,
    Latency,
    Operation,
    Operations,
    SandboxActivity,
    Selection,
)
from sandboxd.model.roster import MAIN, Roster
from sandboxd.model.status import ProbeStatus
from sandboxd.model.topology import Topology
from sandboxd.trace import queries
from sandboxd.trace.accounting import by_cause
from sandboxd.trace.backlog import Backlog
from sandboxd.trace.culprits import culprit_of
from sandboxd.trace.diagnosis import diagnose
from sandboxd.trace.history import History
from sandboxd.trace.kernel_stats import CgroupFiles
from sandboxd.trace.probes import Probes, loader_command
from sandboxd.trace.processes import identify
from sandboxd.trace.slow_log import SlowLog
from sandboxd.trace.totals import Totals
from sandboxd.trace.watch import Meter, Span, Watch

__all__ = ["Meter", "Observer", "Watch"]

# Sandboxes that `activity` reads before it lets requests through.
_BATCH = 50


class Observer:
    def __init__(
        self,
        config: Config,
        topology: Topology,
        roster: Roster,
        pass_on: Callable[[Operation], None] | None = None,
    ) -> None:
        """A worker's keeps no history and starts no probes: it can `pass_on` what it records."""
        self.record = pass_on or self._keep
        self._runs_probes = pass_on is None
        self._config = config
        self._topology = topology
        self._has_vcpus = config.backend == "firecracker"
        self._cgroups: dict[Path, CgroupFiles] = {}
        self._watches: set[Watch] = set()
        self._slow = SlowLog(config.trace.slow)
        self._querying = asyncio.Lock()
        self.probes_changed: Listeners[[]] = Listeners()
        processes = (MAIN, *roster.workers)
        self.probes = Probes(
            loader_command(), self._probes_changed, part=(processes.index(roster.me), len(processes))
        )
        self.history = History(config.store / "history", config.trace.history_size)
        self.totals = Totals()
        self.backlog = Backlog(self.record)

    async def start(self) -> None:
        """Start the probes, and return at once. Once compiled, they track every sandbox."""
        self.reconfigure(self._config)

    async def close(self) -> None:
        await self.history.flush()
        await self.probes.close()
        for files in self._cgroups.values():
            files.close()

    def reconfigure(self, config: Config) -> None:
        self._config = config
        self.history.size = config.trace.history_size
        self._slow.threshold = config.trace.slow
        self.probes.want(config.trace.probes and self._has_vcpus and self._runs_probes)

    def status(self) -> ProbeStatus:
        if not self._has_vcpus:
            return ProbeStatus(state="off", reason=f"they follow vCPUs, and {self._config.backend} has none")
        return self.probes.status()

    def watch(self, slot: Slot, pid: int, vcpu_threads: Sequence[int]) -> Watch:
        files = None
        if slot.cgroup and not (files := self._cgroups.get(path := slot.cgroup.path)):
            files = self._cgroups[path] = CgroupFiles(path)
            self.probes.set_slots(path.parent.parent)
        watch = Watch(pid, vcpu_threads, files, self.probes.counters, self.record, self._watches.discard)
        self._watches.add(watch)
        return watch

    def create_failed(
        self, template: str, labels: Mapping[str, str], waits: dict[str, float], error: SandboxdError
    ) -> None:
        stages, seconds = by_cause(waits), sum(waits.values())
        # A request that was refused outright waited for nothing.
        if error.retryable or stages.keys() & {"pull", "convert", "build"}:
            self.record(
                Operation(
                    kind="create",
                    sandbox="",
                    template=template,
                    labels=dict(labels),
                    start=time.time() - seconds,
                    duration=seconds,
                    parts=waits,
                    stages=stages,
                    outcome="failed",
                )
            )

    async def why(self, selection: Selection, rollouts: bool = False) -> Diagnosis:
        async with self._querying:
            found = await queries.select(self.history, selection)
            others = await queries.others(self.history, found.operations)
            diagnosis = await asyncio.to_thread(diagnose, found.operations, others, rollouts=rollouts)
        if found.sampled > 1:
            diagnosis.notes.append(f"This is a sample: one sandbox in {found.sampled}.")
        return diagnosis

    async def operations(self, selection: Selection) -> Operations:
        async with self._querying:
            return await queries.select(self.history, selection)

    async def activity(self, seconds: float) -> Activity:
        """Watch every leased sandbox for `seconds`."""
        spans = []
        for watch in [watch for watch in self._watches if watch.info]:
            if watch.tracked and not watch.meters:
                watch.tracked.forget_suspects()
            spans.append((watch, Span(watch)))
            if len(spans) % _BATCH == 0:
                await asyncio.sleep(0)
        await asyncio.sleep(seconds)
        sandboxes = []
        for number, (watch, span) in enumerate(spans, 1):
            if watch in self._watches and (info := watch.info):
                window, parts = span.read()
                sandboxes.append(
                    SandboxActivity(
                        id=info.id,
                        template=info.template,
                        node=info.node,
                        labels=info.labels,
                        commands=len(watch.meters),
                        shares={cause: spent / window for cause, spent in by_cause(parts).items()},
                        culprit=_queue_culprit(span, parts, window),
                    )
                )
            if number % _BATCH == 0:
                await asyncio.sleep(0)
        return Activity(seconds=seconds, sandboxes=sandboxes)

    def latencies(self, sandbox_id: str | None = None) -> list[Latency]:
        """The histograms of each NUMA node, or of one sandbox since its lease."""
        if not (counters := self.probes.counters):
            status = self.status()
            raise Conflict(f"histograms need the probes, whose state is {status.state}", status.reason)
        if sandbox_id is None:
            sums = [(node.id, counters.cpu_histograms(node.cpus)) for node in self._topology.usable()]
            return [Latency(node=node, run_queue=queue, exits=exits) for node, (queue, exits) in sums]
        for watch in self._watches:
            if watch.info and watch.info.id == sandbox_id:
                if not watch.tracked:
                    raise Conflict(f"the probes have no room for {sandbox_id}", "lower `density`")
                queue, exits = watch.tracked.histograms()
                return [Latency(node=watch.info.node, sandbox=sandbox_id, run_queue=queue, exits=exits)]
        raise SandboxNotFound(f"no leased sandbox is called {sandbox_id!r}", "see `sandboxctl ls`")

    def _keep(self, operation: Operation) -> None:
        self.history.add(operation)
        self.totals.add(operation)
        self._slow.add(operation)

    def _probes_changed(self) -> None:
        for watch in self._watches:
            watch.follow(self.probes.counters)
        self.probes_changed.notify()


def _queue_culprit(span: Span, parts: Mapping[str, float], window: float) -> str | None:
    held = {part: seconds for part, seconds in parts.items() if part.startswith("run_queue/")}
    if not span.tracked or sum(held.values()) < 0.01 * window:
        return None
    part = max(held, key=held.__getitem__)
    process = identify(*span.tracked.suspect()) if part == "run_queue/process" else None
    return culprit_of(part, process).name
