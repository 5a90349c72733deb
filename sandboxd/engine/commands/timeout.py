"""One command's time-out: what has been taken from it so far, and what follows from that."""

import asyncio
import time
from contextlib import suppress

from sandboxd.background import Background
from sandboxd.engine.commands.deadline import Deadline, Verdict, excused
from sandboxd.engine.commands.holds import HoldEstimate
from sandboxd.engine.records import Began
from sandboxd.errors import SandboxdError
from sandboxd.guestlink import Exit, GuestLink
from sandboxd.model.command import CommandProgress
from sandboxd.trace.observer import Meter

# A command that stands waiting just short of its time-out is asked about no more often than this.
_SHORTEST_ROUND = 0.05
# A kill takes a moment. A command that ends by itself within this of its time-out keeps its result.
_KILL_ON_ITS_WAY = 0.25


class Timeout:
    def __init__(
        self,
        link: GuestLink,
        work: Background,
        began: Began,
        meter: Meter,
        deadline: Deadline,
        vcpus: int,
        *,
        gated: float = 0.0,
        taken_earlier: float | None = None,
    ) -> None:
        """`taken_earlier` is for a command of an earlier daemon: at most what the host took from it then.

        `gated` is its wait at the gate, before `began`: part of its duration, but not of its time-out.
        """
        self.estimate = HoldEstimate(link, began)
        #: Whether the agent knows more than the clock does.
        self.asks_agent = taken_earlier is not None or not began.wall_clock
        self._link, self._work, self._began, self._meter = link, work, began, meter
        self._deadline, self._vcpus = deadline, vcpus
        self._gated, self._taken_earlier = gated, taken_earlier
        #: How long after `began` the agent started it.
        self._late: float | None = None
        self._excused = 0.0
        self._estimating: asyncio.Task[None] | None = None

    def estimate_holds(self, since: float) -> None:
        """Call once the start has been sent, if the command may come to wait for the daemon."""

        async def follow() -> None:
            with suppress(SandboxdError):  # then the wait for the command fails as well
                await self.estimate.follow(since)

        if not self._began.wall_clock and (self._estimating is None or self._estimating.done()):
            self._estimating = self._work.start(follow())

    def close(self) -> None:
        if self._estimating:
            self._estimating.cancel()

    def seconds_left(self) -> float:
        """If the host has taken nothing."""
        return max(0.0, self._began.at + self._deadline.timeout - time.monotonic())

    def judge(self) -> Verdict | float:
        """A verdict, or the seconds until there can be one. `judge_by` may overturn a verdict."""
        elapsed = time.monotonic() - self._began.at
        return self._deadline.judge(elapsed - self._excused, self._taken(self._meter.host_seconds()))

    async def describe(self) -> CommandProgress:
        """The agent's account, with an estimate of the holds where it has none."""
        progress, estimate = await self._link.describe(self._began.id), self.estimate
        if self._began.wall_clock:
            progress.held = 0.0
        elif progress.held is None and self._estimating:
            await estimate.look(progress)
            progress.held, progress.longest_hold = estimate.total, estimate.longest
            progress.cpu = self._meter.cpu_seconds()
        return progress

    def judge_by(self, progress: CommandProgress, *, awaited: bool, was_read: bool) -> Verdict | float:
        """For a command that still runs. `awaited` says that a caller is waiting for its result."""
        began, deadline = self._began, self._deadline
        if self._late is None:  # a guest that lies here gains no more than the cap on the host's time
            self._late = max(0.0, time.monotonic() - began.at - progress.running_for)
        taken = self._taken(self._meter.host_seconds())
        if not progress.held:
            return self.judge()
        # The answer may have lain unread through a stall of the daemon, so its own clock counts.
        elapsed = progress.running_for + self._late
        was_read = was_read or bool(progress.stdout_offset or progress.stderr_offset)
        # A caller who only waits will never make room for more output.
        hopeless = began.buffer and awaited and not (was_read or began.long_stdin)
        waited = 0.0 if hopeless else excused(progress, elapsed - taken, self._vcpus)
        self._excused = min(waited, max(0.0, deadline.cap - taken))
        verdict = deadline.judge(elapsed - self._excused, taken)
        if not isinstance(verdict, Verdict):
            return max(verdict, _SHORTEST_ROUND)
        # Any code can pass the cap by many short waits. One long wait is the host's, if a reader has left.
        stalled = progress.longest_hold > deadline.cap / 2 and (
            not began.buffer or (was_read and not awaited)
        )
        return Verdict.OVERLOADED if stalled and elapsed - taken - waited < deadline.timeout else verdict

    def is_overdue(self, ended: Exit) -> bool:
        return ended.seconds > self._deadline.timeout

    def judge_end(self, ended: Exit, progress: CommandProgress) -> Verdict | None:
        """For one that ended overdue with no verdict, as it can while the daemon is stalled or away."""
        self._late = 0.0  # `ended.seconds` counts from the agent's own start
        deadline, taken = self._deadline, self._taken(self._meter.most_host_seconds())
        seconds = ended.seconds - excused(progress, ended.seconds - taken, self._vcpus)
        backstopped = ended.killed and ended.seconds >= deadline.backstop
        if self._taken_earlier is None:
            if backstopped:  # the daemon was starved, and has not seen what else the host took
                return Verdict.OVERLOADED
            seconds -= _KILL_ON_ITS_WAY
        if deadline.judge(seconds, taken) is Verdict.TIMED_OUT:
            return Verdict.TIMED_OUT
        return Verdict.OVERLOADED if backstopped else None

    def _taken(self, measured: float) -> float:
        if self._began.wall_clock:
            return self._meter.wake_seconds()
        return measured - self._gated + (self._taken_earlier or 0.0) + (self._late or 0.0)
