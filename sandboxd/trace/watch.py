"""The accounting of one sandbox, and of each command in it."""

import asyncio
import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from sandboxd.model.command import ExecResult
from sandboxd.model.diagnosis import Operation
from sandboxd.model.sandbox import SandboxInfo
from sandboxd.trace import accounting
from sandboxd.trace.counters import Counters, Tracked
from sandboxd.trace.kernel_stats import CgroupFiles, KernelStats, Tree, read_process_tree, thread_states
from sandboxd.trace.processes import HostProcess, identify

# A culprit is looked up only for a part that has this share of its command.
_WORTH_NAMING = 0.02
# An exit reason is named when handling exits takes this share of the time in the guest.
_MANY_EXITS = 0.2
_LONGEST_PROGRAM = 64
# A reading of a process tree serves for this many times what it cost, so that a large one is read seldom.
_TREE_REUSE = 10
_LOOKS, _LOOK_EVERY = 10, 0.05


class Watch:
    """One sandbox. Until `leased`, its CPU time counts as the pool's."""

    def __init__(
        self,
        pid: int,
        vcpu_threads: Sequence[int],
        cgroup: CgroupFiles | None,
        counters: Counters | None,
        record: Callable[[Operation], None],
        closed: Callable[["Watch"], None],
    ) -> None:
        self._closed = closed
        self._vcpu_threads = vcpu_threads
        self._record = record
        self.pid = pid
        self.info: SandboxInfo | None = None
        self.tracked: Tracked | None = None
        self.stats = KernelStats(cgroup, pid, vcpu_threads)
        self.meters: set[Meter] = set()
        self.used = False
        #: Once it has been parked: reads how many of its bytes are in swap.
        self.swapped: Callable[[], int] | None = None
        #: The seconds so far in which the kernel held it up while the host was short of memory.
        self.shortage = 0.0
        #: How long its next command has waited for memory.
        self.waited_for_memory = 0.0
        self._tree, self._tree_until = Tree(), 0.0
        self.follow(counters)

    def on_disk(self) -> int:
        return self.swapped() if self.swapped else 0

    def follow(self, counters: Counters | None) -> None:
        """Take rows in the probes' maps, or give them up where `counters` is None."""
        if self.tracked:
            self.tracked.release()
        self.tracked = counters.track(self.pid, self._vcpu_threads, time.monotonic_ns()) if counters else None
        if self.tracked and self.info:
            self.tracked.lease()

    def leased(self, info: SandboxInfo, *, recovered: bool = False) -> None:
        self.info = info
        self.used = recovered
        if self.tracked:
            self.tracked.lease()

    def created(self, waits: dict[str, float]) -> None:
        """Record the create that has just leased the sandbox. `waits` are the parts of its caller's wait."""
        info = self.info
        assert info
        parts = {"pool/hit" if part == "pool" and info.pool_hit else part: s for part, s in waits.items()}
        program = "fork" if "pool/fork" in parts else "restore" if "pool/saved" in parts else ""
        self.record(sum(parts.values()), kind="create", program=program, parts=parts, stages=info.stages)

    def record(self, duration: float, **fields: Any) -> None:
        """Add an operation that has just ended to the history, if the sandbox is leased."""
        if info := self.info:
            self._record(
                Operation(
                    sandbox=info.id,
                    template=info.template,
                    node=info.node,
                    labels=info.labels,
                    start=time.time() - duration,
                    duration=duration,
                    **fields,
                )
            )

    def begin(self, program: str, received: float, gated: float = 0.0) -> "Meter":
        """Call just before the command is sent. `received` is when its request came, by time.monotonic."""
        return Meter(self, program, received, gated)

    def tree(self) -> Tree:
        if time.monotonic() >= self._tree_until:
            began = time.thread_time()
            self._tree = read_process_tree(self.pid)
            self._tree_until = time.monotonic() + _TREE_REUSE * (time.thread_time() - began)
        return self._tree

    async def runs_freely(self) -> bool:
        """Whether the host lets it run: the VMM, or else the agent, is not stopped, blocked or starved."""
        before, looks = read_process_tree(self.pid), []
        for _ in range(_LOOKS):
            looks.append(thread_states(self.pid, 0 if self._vcpu_threads else 1))
            await asyncio.sleep(_LOOK_EVERY)
        if not all(looks) or self.stats.frozen() or any(states & {b"T", b"D", b"Z"} for states in looks):
            return False
        ran = read_process_tree(self.pid).ran - before.ran
        return ran > _LOOK_EVERY or not all(b"R" in states for states in looks)

    def close(self) -> None:
        for meter in self.meters:
            meter.answered()
        self.follow(None)
        self.stats.close()
        self._closed(self)


class Span:
    """A sandbox's time from now on. If the probes stop meanwhile, the kernel's statistics serve."""

    def __init__(self, watch: Watch) -> None:
        self._watch = watch
        self._tracked = watch.tracked
        self.stats = watch.stats.read()
        self._start = time.monotonic_ns()
        self._reading = self._tracked.read(self._start) if self._tracked else []
        self.start = self._start / 1e9
        self._swapped, self._shortage = watch.on_disk(), watch.shortage

    @property
    def tracked(self) -> Tracked | None:
        """The sandbox's rows in the probes' maps, if the probes have counted since the span began."""
        return self._tracked if self._tracked is self._watch.tracked else None

    def read(self) -> tuple[float, dict[str, float]]:
        """The seconds so far, and their parts."""
        now, watch = time.monotonic_ns(), self._watch
        window = (now - self._start) / 1e9
        read_back = max(0, self._swapped - watch.on_disk())
        if tracked := self.tracked:
            reading = [a - b if a > b else 0 for a, b in zip(tracked.read(now), self._reading, strict=True)]
            before, after = self.stats.throttled, watch.stats.throttled()
            throttled = None if before is None or after is None else max(0.0, after - before)
            parts = accounting.probe_parts(reading, window, throttled)
            if read_back:
                accounting.name_wake(parts, read_back)
        else:
            parts = accounting.fallback_parts(spent := watch.stats.read().since(self.stats), window)
            if read_back:
                accounting.estimate_wake(parts, spent, window, read_back)
        if watch.shortage:
            accounting.name_shortage(parts, window, watch.shortage - self._shortage)
        return window, parts


class Meter:
    """One command. `answered` then `finish` end it with a result, and `abandon` without one."""

    def __init__(self, watch: Watch, program: str, received: float, gated: float) -> None:
        self._watch = watch
        self._program = program
        self._received, self._gated = received, gated
        self._waited_for_memory, watch.waited_for_memory = watch.waited_for_memory, 0.0
        self._first, watch.used = not watch.used, True
        self._overlapped = bool(watch.meters)
        for other in watch.meters:
            other._overlapped = True
        watch.meters.add(self)
        self._latency = watch.tracked.copy_latency() if watch.tracked else []
        if watch.tracked and not self._overlapped:
            watch.tracked.forget_suspects()
        self._span = Span(watch)
        stats = self._span.stats
        measured = watch.tracked or stats.waited is not None or stats.cpu_stall is not None
        self._tree = None if measured else watch.tree()
        self._estimated = self._at_least = 0.0
        self._window: float | None = None
        self._parts: dict[str, float] = {}
        self._partial = True
        self._process, self._exit_reason = HostProcess(), ""

    def host_seconds(self) -> float:
        """How long the host has held the command up so far. A fair time-out does not count it."""
        unsent = max(0.0, self._span.start - self._received)
        window, parts = self._span.read() if self._window is None else (self._window, self._parts)
        if self._tree is None:
            return unsent + accounting.taken_by_host(parts)
        info, now = self._watch.info, self._watch.tree()
        estimate = accounting.estimate_waiting(
            self._tree, now, window, info.vcpus if info else 1, self._cpus()
        )
        self._estimated = max(self._estimated, estimate)  # the processes that showed it may have ended
        return unsent + self._estimated + accounting.taken_by_host(parts)

    def wake_seconds(self) -> float:
        """The part of `host_seconds` that not even a wall-clock time-out counts."""
        if not self._watch.swapped:
            return 0.0
        return accounting.taken_by_wake(self._span.read()[1] if self._window is None else self._parts)

    def most_host_seconds(self) -> float:
        """As `host_seconds`, but an estimate gives way to its upper bound."""
        if self._tree is None:
            return self.host_seconds()
        return self.host_seconds() + accounting.used_by_others(self._tree, self._watch.tree(), self._cpus())

    def cpu_seconds(self) -> float:
        """Of the whole sandbox since the command began. Zero where that is unknown."""
        if self._tree is not None:
            return self._watch.tree().ran - self._tree.ran
        return self._watch.stats.read().since(self._span.stats).ran or 0.0

    def _cpus(self) -> int:
        with suppress(OSError):
            return len(os.sched_getaffinity(self._watch.pid))
        return 1

    def answered(self) -> None:
        """The guest's answer is in. Only the first call counts."""
        if self._window is not None:
            return
        self._window, self._parts = window, parts = self._span.read()
        if tracked := self._span.tracked:
            self._partial = "throttled" not in parts
            if parts.get("run_queue/process", 0.0) > _WORTH_NAMING * window:
                self._process = identify(*tracked.suspect())
            if parts["kvm_exit"] > max(_WORTH_NAMING * window, _MANY_EXITS * parts["guest"]):
                self._exit_reason = tracked.costliest_exit(self._latency)

    def began_earlier(self, seconds: float) -> None:
        """It ran for `seconds` in all, partly before this process began to measure it."""
        self.answered()
        self._at_least, self._partial = seconds, True

    def finish(self, result: ExecResult, guest_seconds: float) -> None:
        outcome = "timed_out" if result.timed_out else "crashed" if result.crashed else ""
        # A guest that has crashed reports no time.
        result.duration = self._end(outcome, float("inf") if result.crashed else guest_seconds)
        result.timing = accounting.by_cause(self._parts)
        result.timing_partial = self._partial
        result.overlapped = self._overlapped

    def abandon(self) -> None:
        if self in self._watch.meters:
            self._end("failed", float("inf"))

    def _end(self, outcome: str, guest_seconds: float) -> float:
        self.answered()
        self._watch.meters.discard(self)
        duration = time.monotonic() - self._received
        accounting.add_dispatch(self._parts, duration, self._window or 0.0, guest_seconds)
        if self._gated:
            self._parts["dispatch/gate"] = min(self._gated, self._parts["dispatch"])
            self._parts["dispatch"] -= self._parts["dispatch/gate"]
        if self._at_least > duration:
            self._parts["unattributed"] += self._at_least - duration
            duration = self._at_least
        if self._waited_for_memory:
            self._parts["memory_pressure/turn"] = self._waited_for_memory
            duration += self._waited_for_memory
        if info := self._watch.info:
            self._watch.record(
                duration,
                kind="command",
                program=self._program[:_LONGEST_PROGRAM],
                first_after=("hit" if info.pool_hit else "miss") if self._first else "",
                parts={part: seconds for part, seconds in self._parts.items() if seconds},
                process=self._process.name,
                process_pid=self._process.pid,
                process_owner=self._process.owner,
                exit_reason=self._exit_reason,
                outcome=outcome,
                partial=self._partial,
                overlapped=self._overlapped,
            )
        return duration
