"""One command, from its start to its result. It runs on whether or not anyone waits for it."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from enum import Enum, auto
from typing import Protocol, TypeVar

from msgspec.structs import replace

from sandboxd.background import Background
from sandboxd.engine.commands.deadline import Deadline, Verdict
from sandboxd.engine.records import Began, Change, Fed, Stopped
from sandboxd.errors import HostOverloaded, SandboxCrashed, SandboxdError, SandboxLost
from sandboxd.guestlink import Exit, GuestLink, Launch, Outcome
from sandboxd.model.command import ExecResult, Output
from sandboxd.model.units import KIB, format_duration
from sandboxd.trace.observer import Meter

T = TypeVar("T")

# Larger output is fetched from the agent again if it is asked for again.
_OUTPUT_KEPT_HERE = 16 * KIB
_KILLED = 128 + 9
# How long a client has to resend the stdin that an earlier daemon did not finish sending.
_RESEND_SECONDS = 30.0


def crashed_result() -> ExecResult:
    return ExecResult(exit_code=_KILLED, crashed=True, timing_partial=True)


class State(Enum):
    #: Recorded by an earlier daemon, which may have died before the command reached the agent.
    UNCONFIRMED = auto()
    RUNNING = auto()
    #: It has a verdict, and is being killed.
    STOPPING = auto()
    #: It has a result or an error, which no caller has had yet.
    ENDED = auto()
    DELIVERED = auto()


class Stdin(Enum):
    SENT = auto()
    SENDING = auto()
    #: An earlier daemon died while it sent this, and only the caller has the rest.
    LOST = auto()


class Owner(Protocol):
    """What commands need of their lease."""

    exit_reason: SandboxdError | None

    async def ask(self, call: Awaitable[T]) -> T: ...
    async def thawed(self) -> None: ...
    def note(self, change: Change) -> None: ...
    def end(self, reason: SandboxdError) -> None: ...
    def check_disk(self) -> None: ...


class Command:
    def __init__(
        self,
        lease: Owner,
        link: GuestLink,
        work: Background,
        began: Began,
        meter: Meter,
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
        inherited = taken_earlier is not None
        self.began = began
        self.state = State.UNCONFIRMED if inherited else State.RUNNING
        self.stdin = (Stdin.LOST if inherited else Stdin.SENDING) if began.long_stdin else Stdin.SENT
        self.verdict = verdict
        self.overloaded = False
        self.output_size = 0
        self._lease = lease
        self._link = link
        self._work = work
        self._meter = meter
        self._deadline = deadline
        self._taken_earlier = taken_earlier
        self._gated = gated
        self._timer: asyncio.TimerHandle | None = None
        #: None once it has been dropped to save memory.
        self._output: tuple[bytes, bytes] | None = b"", b""
        self._callers = 0
        self._late: float | None = None
        #: Gives the result, without its output.
        self.task = work.start(self._run(outcome))

    @property
    def id(self) -> str:
        return self.began.id

    @property
    def ended(self) -> bool:
        return self.state in (State.ENDED, State.DELIVERED)

    async def result(self) -> ExecResult:
        self._callers += 1
        try:
            result, output = await asyncio.shield(self.task), self._output
            if output is None:
                outcome = await self._lease.ask(self._link.wait(self.id))
                output = outcome.stdout, outcome.stderr
            return replace(result, stdout=output[0], stderr=output[1])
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
        piece.result = await asyncio.shield(self.task)
        return piece

    def confirm(self, launch: Launch) -> None:
        """The agent has the command, and its caller has sent it again."""
        if self.state is State.UNCONFIRMED:
            self.state = State.RUNNING
        if self.stdin is Stdin.LOST:
            self.stdin = Stdin.SENDING
            self._link.feed(self.id, launch)
            self._work.start(self._note_fed())

    async def _note_fed(self) -> None:
        await self._link.fed(self.id)
        self.stdin = Stdin.SENT
        with suppress(OSError):
            self._lease.note(Fed(self.id))

    async def _await_resend(self) -> None:
        await asyncio.wait([self.task], timeout=_RESEND_SECONDS)
        if self.stdin is Stdin.LOST:
            await self._stop(Verdict.OVERLOADED)

    async def _run(self, outcome: Callable[[], Awaitable[Outcome]]) -> ExecResult:
        if self.stdin is not Stdin.SENT:  # either task runs only once the start below has been sent
            self._work.start(self._await_resend() if self.stdin is Stdin.LOST else self._note_fed())
        if self._deadline:
            # Only after the start has been sent, so that a kill cannot overtake it.
            left = self.began.at + self._deadline.timeout - time.monotonic()
            self._timer = asyncio.get_running_loop().call_later(max(0.0, left), self._check)
        try:
            ended = await self._lease.ask(outcome())
            self._meter.answered()
            return self._conclude(ended)
        except SandboxCrashed:
            return replace(crashed_result(), duration=time.monotonic() - self.began.at)
        finally:
            self.state = State.ENDED
            self._meter.abandon()
            if self._timer:
                self._timer.cancel()
            self._shed_output()

    def _conclude(self, outcome: Outcome) -> ExecResult:
        ended, verdict = outcome.exit, self._final_verdict(outcome.exit)
        # It may have spent the restart waiting for its input.
        if verdict and self.began.long_stdin and self._taken_earlier is not None:
            verdict = Verdict.OVERLOADED
        result = ExecResult(
            exit_code=ended.exit_code if verdict is None else _KILLED,
            signal=ended.signal,
            timed_out=verdict is Verdict.TIMED_OUT,
            oom_killed=ended.oom_killed,
            truncated=outcome.truncated,
        )
        self._output = outcome.stdout, outcome.stderr
        self.output_size = len(outcome.stdout) + len(outcome.stderr)
        self._meter.finish(result, ended.seconds)
        if self._taken_earlier is not None:  # the time before this daemon's start was not measured
            whole = min(time.monotonic() - self.began.at, max(ended.seconds, result.duration))
            result.timing["unattributed"] = result.timing.get("unattributed", 0.0) + whole - result.duration
            result.duration, result.timing_partial = whole, True
        if not result.ok:
            self._lease.check_disk()
        if verdict is Verdict.OVERLOADED:
            self.overloaded = True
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

    def _check(self) -> None:
        assert self._deadline
        if self._lease.exit_reason:
            return
        verdict = self.verdict or self._deadline.judge(time.monotonic() - self.began.at, self._taken())
        if not isinstance(verdict, Verdict):
            self._timer = asyncio.get_running_loop().call_later(verdict, self._check)
        elif self._late is None and (self._taken_earlier is not None or not self.began.wall_clock):
            self._work.start(self._check_with_agent())
        else:
            self._work.start(self._stop(verdict))

    async def _check_with_agent(self) -> None:
        """It may have reached the agent late, or have ended and left children that must live."""
        with suppress(SandboxdError):  # then the wait for the command fails as well
            running_for = (await self._lease.ask(self._link.describe(self.id))).running_for
            if not running_for:
                await self._await_end()
            elif not self.ended:
                # A guest that lies here gains no more than the cap on the host's time.
                self._late = max(0.0, time.monotonic() - self.began.at - running_for)
                self._check()

    async def _stop(self, verdict: Verdict) -> None:
        if self.ended:
            return
        self.state, self.verdict = State.STOPPING, verdict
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
        if not self._callers and self.output_size > _OUTPUT_KEPT_HERE:
            self._output = None
