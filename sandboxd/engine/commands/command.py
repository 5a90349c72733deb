"""One command, from its start to its result. It runs on whether or not anyone waits for it."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TYPE_CHECKING

from msgspec.structs import replace

from sandboxd.engine.commands.deadline import Deadline, Verdict
from sandboxd.engine.records import Began, Fed, Stopped
from sandboxd.errors import HostOverloaded, SandboxCrashed, SandboxdError, SandboxLost
from sandboxd.guestlink import Exit, Launch, Outcome
from sandboxd.host import journal
from sandboxd.model.command import ExecResult, Output
from sandboxd.model.units import KIB, format_duration

if TYPE_CHECKING:
    from sandboxd.engine.leases.lease import Lease

# Larger output is fetched from the agent again if it is asked for again.
_OUTPUT_KEPT_HERE = 16 * KIB
_KILLED = 128 + 9
# How long a client has to resend the stdin that an earlier daemon did not finish sending.
_RESEND_SECONDS = 30.0


def crashed_result() -> ExecResult:
    return ExecResult(exit_code=_KILLED, crashed=True, timing_partial=True)


class Command:
    def __init__(
        self,
        lease: "Lease",
        began: Began,
        deadline: Deadline | None,
        outcome: Callable[[], Awaitable[Outcome]],
        *,
        taken_earlier: float | None = None,
        verdict: Verdict | None = None,
        gated: float = 0.0,
    ) -> None:
        """`taken_earlier` is for a command of an earlier daemon: at most what the host took from it then.

        `gated` is its wait at the gate, before `began`: part of its duration, but not of its time-out.
        """
        self.began = began
        self.verdict = verdict
        self.output_size = 0
        self._lease = lease
        self._link = lease.clone.machine.link
        self._deadline = deadline
        self._taken_earlier = taken_earlier
        self._meter = lease.clone.watch.begin(
            began.program, began.at - gated if taken_earlier is None else time.monotonic()
        )
        self._gated = gated
        self._timer: asyncio.TimerHandle | None = None
        self._result: ExecResult | None = None
        self._has_output = True
        self._callers = 0
        #: Its stdin has not all arrived.
        self.hungry = began.long_stdin
        self._starved = began.long_stdin and taken_earlier is not None
        self._resent = False
        self._late: float | None = None
        self.task = lease.work.start(self._run(outcome))

    @property
    def id(self) -> str:
        return self.began.id

    async def result(self) -> ExecResult:
        self._callers += 1
        try:
            result = await self._ended()
            if not self._has_output:
                outcome = await self._lease.ask(self._link.wait(self.id))
                result = replace(result, stdout=outcome.stdout, stderr=outcome.stderr)
            return result
        finally:
            self._callers -= 1
            self._shed_output()

    async def output(self, stdout_offset: int, stderr_offset: int) -> Output:
        piece = Output(stdout_offset=stdout_offset, stderr_offset=stderr_offset)
        with suppress(SandboxCrashed):
            chunk = await self._lease.ask(self._link.read(self.id, stdout_offset, stderr_offset))
            piece = Output(
                stdout=chunk.stdout,
                stderr=chunk.stderr,
                stdout_offset=chunk.stdout_offset,
                stderr_offset=chunk.stderr_offset,
                skipped=chunk.skipped,
            )
            if chunk.exit is None:
                return piece
        piece.result = replace(await self._ended(), stdout=b"", stderr=b"")
        return piece

    def feed_again(self, launch: Launch) -> None:
        if self._starved and not self._resent:
            self._resent = True
            self._link.feed(self.id, launch)
            self._lease.work.start(self._note_fed())

    async def _note_fed(self) -> None:
        await self._link.fed(self.id)
        self.hungry = False
        with suppress(OSError):
            self._lease.note(Fed(self.id))

    async def _await_resend(self) -> None:
        if not (await asyncio.wait([self.task], timeout=_RESEND_SECONDS))[0] and not self._resent:
            await self._stop(Verdict.OVERLOADED)

    async def _ended(self) -> ExecResult:
        await asyncio.shield(self.task)
        assert self._result
        return self._result

    async def _run(self, outcome: Callable[[], Awaitable[Outcome]]) -> None:
        if self.hungry:  # either runs only once the start below has been sent
            self._lease.work.start(self._await_resend() if self._starved else self._note_fed())
        if self._deadline:
            # Only after the start has been sent, so that a kill cannot overtake it.
            self._timer = asyncio.get_running_loop().call_later(self._first_check(), self._check)
        contention, gauge = self._lease.contention, None
        if contention.on and self._taken_earlier is None:
            gauge = contention.begin(
                self._lease.grant.node, self._lease.clone.watch, self._meter, self._gated
            )
        try:
            try:
                ended = await self._lease.ask(outcome())
            except SandboxCrashed:
                result = crashed_result()
                result.duration = time.monotonic() - self.began.at
            else:
                self._meter.answered()
                result = self._conclude(ended)
        finally:
            self._meter.abandon()
            if gauge:
                contention.end(gauge)
            if self._timer:
                self._timer.cancel()
        self._result = result
        if self._lease.take:
            self._lease.take.ended(self.id, result)
        self._shed_output()
        self._log(result)

    def _conclude(self, outcome: Outcome) -> ExecResult:
        ended, verdict = outcome.exit, self._final_verdict(outcome.exit)
        if verdict and self._starved:  # it may have spent the restart waiting for its input
            verdict = Verdict.OVERLOADED
        result = ExecResult(
            exit_code=ended.exit_code if verdict is None else _KILLED,
            stdout=outcome.stdout,
            stderr=outcome.stderr,
            signal=ended.signal,
            timed_out=verdict is Verdict.TIMED_OUT,
            oom_killed=ended.oom_killed,
            truncated=outcome.truncated,
        )
        self.output_size = len(outcome.stdout) + len(outcome.stderr)
        self._meter.finish(result, ended.seconds)
        if self._taken_earlier is not None:  # the time before this daemon's start was not measured
            whole = min(time.monotonic() - self.began.at, max(ended.seconds, result.duration))
            result.timing["unattributed"] = result.timing.get("unattributed", 0.0) + whole - result.duration
            result.duration, result.timing_partial = whole, True
        if not result.ok:
            self._lease.check_disk()
        if verdict is Verdict.OVERLOADED:
            self._lease.counters["commands_overloaded"] += 1
            raise HostOverloaded(
                "the host took so much time from the command that it has no fair result",
                "run it again; `sandboxctl why` says what took it, and commands.max_host_delay is the cap",
            )
        return result

    def _final_verdict(self, ended: Exit) -> Verdict | None:
        if ended.killed and self.verdict:
            return self.verdict
        # One that ended by itself while the kill was on its way keeps its result. But with no daemon
        # to watch it, it may have run on for long.
        if self._deadline and self._taken_earlier is not None:
            verdict = self._deadline.judge(ended.seconds, self._taken())
            if verdict is Verdict.TIMED_OUT or (verdict is Verdict.OVERLOADED and ended.killed):
                return verdict
        # The agent's backstop comes before us only if the daemon itself was starved.
        elif self._deadline and ended.killed and ended.seconds >= self._deadline.backstop:
            return Verdict.OVERLOADED
        return None

    def _taken(self) -> float:
        if self.began.wall_clock:
            return 0.0
        return self._meter.host_seconds() - self._gated + (self._taken_earlier or 0.0) + (self._late or 0.0)

    def _first_check(self) -> float:
        assert self._deadline
        return max(0.0, self.began.at + self._deadline.timeout - time.monotonic())

    def _check(self) -> None:
        assert self._deadline
        if self._lease.fate:
            return
        verdict = self.verdict or self._deadline.judge(time.monotonic() - self.began.at, self._taken())
        if not isinstance(verdict, Verdict):
            self._timer = asyncio.get_running_loop().call_later(verdict, self._check)
        elif self._late is None and (self._taken_earlier is not None or not self.began.wall_clock):
            self._lease.work.start(self._confirm())
        else:
            self._lease.work.start(self._stop(verdict))

    async def _confirm(self) -> None:
        """It may have reached the agent late, or have ended and left children that must live."""
        with suppress(SandboxdError):  # then the wait for the command fails as well
            running_for = (await self._lease.ask(self._link.describe(self.id))).running_for
            if not running_for:
                await self._await_end()
            elif not self.task.done():
                # A guest that lies here gains no more than the cap on the host's time.
                self._late = max(0.0, time.monotonic() - self.began.at - running_for)
                self._check()

    async def _stop(self, verdict: Verdict) -> None:
        if self.task.done():
            return
        self.verdict = verdict
        with suppress(OSError):
            self._lease.note(Stopped(self.id, verdict is Verdict.OVERLOADED))
        with suppress(SandboxdError):
            await self._lease.ask(self._link.kill(self.id))
            await self._await_end()

    async def _await_end(self) -> None:
        patience = self._link.patience
        if not (await asyncio.wait([self.task], timeout=patience))[0]:
            self._lease.end(SandboxLost(f"a command still ran {format_duration(patience)} after its end"))

    def _shed_output(self) -> None:
        if self._result and not self._callers and self.output_size > _OUTPUT_KEPT_HERE:
            self._result, self._has_output = replace(self._result, stdout=b"", stderr=b""), False

    def _log(self, result: ExecResult) -> None:
        flags = [name for name in ("timed_out", "oom_killed", "crashed") if getattr(result, name)]
        for name in ("commands", *(f"commands_{flag}" for flag in flags)):
            self._lease.counters[name] += 1
        # Its arguments may hold secrets.
        journal.log(
            "info",
            "command",
            f"{self.began.program} exited with {result.exit_code} after {format_duration(result.duration)}"
            + "".join(f", {flag}" for flag in flags),
            sandbox_id=self._lease.id,
            command_id=self.id,
            exit_code=result.exit_code,
            duration=f"{result.duration:.6f}",
        )
