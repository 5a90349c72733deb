"""One command, from its start to its result. It runs on whether or not anyone waits for it."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import nullcontext, suppress
from enum import Enum, auto
from io import BytesIO
from typing import Protocol, TypeVar

from msgspec.structs import replace

from sandboxd.background import Background
from sandboxd.engine.commands.deadline import Verdict
from sandboxd.engine.commands.timeout import Timeout
from sandboxd.engine.records import Began, Change, Fed, Stopped
from sandboxd.errors import HostOverloaded, SandboxCrashed, SandboxdError, SandboxLost
from sandboxd.guestlink import PIECE, AgentSilent, GuestLink, KeptStream, Launch, Outcome
from sandboxd.model.command import ExecResult, Output
from sandboxd.model.units import KIB, format_duration
from sandboxd.service import Sink
from sandboxd.trace.observer import Meter

T = TypeVar("T")

# Larger output is fetched from the agent again if it is asked for again.
_OUTPUT_KEPT_HERE = KIB
_KILLED = 128 + 9
# How long a client has to resend the stdin that an earlier daemon did not finish sending.
_RESEND_SECONDS = 30.0
# A stall of the daemon, however long, uses up only one of them.
_STEPS_OF_PATIENCE = 10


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
        timeout: Timeout | None,
        outcome: Callable[[], Awaitable[Outcome]],
        *,
        inherited: bool = False,
        verdict: Verdict | None = None,
    ) -> None:
        """An `inherited` command was begun by an earlier daemon, or in the sandbox that this is a copy of."""
        self.began = began
        self.state = State.UNCONFIRMED if inherited else State.RUNNING
        self.stdin = (Stdin.LOST if inherited else Stdin.SENDING) if began.long_stdin else Stdin.SENT
        self.verdict = verdict
        self.overloaded = False
        #: What the guest keeps for it, as far as that is known.
        self.output_size = 0
        #: How many are waiting for its result, or fetching it.
        self.callers = 0
        self._lease = lease
        self._link = link
        self._work = work
        self._meter = meter
        self._timeout = timeout
        self._inherited = inherited
        self._timer: asyncio.TimerHandle | None = None
        #: None while only the guest has it.
        self._output: tuple[bytes, bytes] | None = b"", b""
        #: None until large output has been through here once.
        self._truncated: bool | None = False
        self._was_read = False
        #: Gives the result, without its output.
        self.task = work.start(self._run(outcome))

    @property
    def id(self) -> str:
        return self.began.id

    @property
    def ended(self) -> bool:
        return self.state in (State.ENDED, State.DELIVERED)

    async def result(self, sink: Sink | None = None) -> ExecResult:
        self.callers += 1
        try:
            result, output = await asyncio.shield(self.task), self._output
            if output is None:
                whole = {"stdout": BytesIO(), "stderr": BytesIO()}

                async def gather(name: str, pieces: AsyncIterator[bytes]) -> None:
                    async for piece in pieces:
                        whole[name].write(piece)

                await self._fetch(sink or gather)
                output = whole["stdout"].getvalue(), whole["stderr"].getvalue()
            return replace(result, stdout=output[0], stderr=output[1], truncated=bool(self._truncated))
        finally:
            self.callers -= 1
            self._shed_output()

    async def output(self, stdout_offset: int, stderr_offset: int) -> Output:
        piece = Output(stdout_offset=stdout_offset, stderr_offset=stderr_offset)
        self._was_read = True
        with suppress(SandboxCrashed), self._timeout.estimate.reading() if self._timeout else nullcontext():
            chunk = await self._lease.ask(self._link.read(self.id, stdout_offset, stderr_offset))
            piece = Output(
                stdout=chunk.stdout,
                stderr=chunk.stderr,
                stdout_offset=chunk.stdout_offset,
                stderr_offset=chunk.stderr_offset,
                skipped=chunk.skipped,
            )
            if self._timeout:
                self._timeout.estimate.saw(piece)
            if chunk.exit is None:
                return piece
        result = await asyncio.shield(self.task)
        await self._measure()
        piece.result = replace(result, truncated=bool(self._truncated))
        return piece

    async def write_stdin(self, data: bytes, close: bool) -> None:
        if self._timeout and len(data) > PIECE and not self.ended:
            self._timeout.estimate_holds(time.monotonic())
        await self._lease.ask(self._link.write_stdin(self.id, data, close=close))

    async def kill(self) -> None:
        """Returns once it has ended, unless the guest's kernel cannot end it."""
        await self._lease.ask(self._link.kill(self.id))
        await asyncio.wait([self.task], timeout=self._link.patience)

    def confirm(self, launch: Launch) -> None:
        """The agent has the command, and its caller has sent it again."""
        if self.state is State.UNCONFIRMED:
            self.state = State.RUNNING
        if self.stdin is Stdin.LOST:
            self.stdin = Stdin.SENDING
            if self._timeout:
                self._timeout.estimate.stdin_lost = False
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
        if timeout := self._timeout:
            # Only after the start has been sent, so that a kill cannot overtake it.
            self._check_in(timeout.seconds_left())
            if self.began.long_stdin or self.began.buffer or self._inherited:
                timeout.estimate.stdin_lost = self.stdin is Stdin.LOST
                timeout.estimate_holds(self.began.at)
        try:
            ended = await self._lease.ask(outcome())
            self._meter.answered()
            result = self._conclude(ended, await self._final_verdict(ended))
            if not self.callers:
                await self._measure()
            return result
        except SandboxCrashed:
            return replace(crashed_result(), duration=time.monotonic() - self.began.at)
        except SandboxLost:
            if self.verdict is not Verdict.TIMED_OUT:
                raise
            # It had used up its time, whatever became of the sandbox after that.
            self._output, self._truncated, duration = (b"", b""), True, time.monotonic() - self.began.at
            return ExecResult(exit_code=_KILLED, timed_out=True, duration=duration, timing_partial=True)
        finally:
            self.state = State.ENDED
            self._meter.abandon()
            if self._timer:
                self._timer.cancel()
            if timeout:
                timeout.close()
            self._shed_output()

    async def _final_verdict(self, outcome: Outcome) -> Verdict | None:
        ended, timeout = outcome.exit, self._timeout
        self._timeout = None
        if ended.killed and self.verdict:
            return self.verdict
        if not (timeout and timeout.is_overdue(ended)):
            return None
        return timeout.judge_end(ended, await self._lease.ask(timeout.describe()))

    def _conclude(self, outcome: Outcome, verdict: Verdict | None) -> ExecResult:
        ended = outcome.exit
        result = ExecResult(
            exit_code=ended.exit_code if verdict is None else _KILLED,
            signal=ended.signal,
            cpu_time=ended.cpu_seconds,
            peak_memory=ended.peak_memory,
            timed_out=verdict is Verdict.TIMED_OUT,
            oom_killed=ended.oom_killed,
        )
        if outcome.left_in_guest:
            self._output, self._truncated, self.output_size = None, None, PIECE
        else:
            self._output, self._truncated = (outcome.stdout, outcome.stderr), outcome.truncated
            self.output_size = len(outcome.stdout) + len(outcome.stderr)
        if self._inherited:
            self._meter.began_earlier(min(time.monotonic() - self.began.at, ended.seconds))
        self._meter.finish(result, ended.seconds)
        if not result.ok:
            self._lease.check_disk()
        if verdict is Verdict.OVERLOADED:
            self.overloaded = True
            raise HostOverloaded(
                "the host took so much time from the command that it has no fair result",
                "run it again; `sandboxctl why` says what took it, and commands.max_host_delay is the cap",
            )
        return result

    async def _fetch(self, sink: Sink) -> None:
        async def pieces(stream: KeptStream) -> AsyncIterator[bytes]:
            while not stream.done:
                yield await self._lease.ask(stream.read())

        out, err = self._link.kept_output(self.id)
        await sink("stdout", pieces(out))
        await sink("stderr", pieces(err))
        self.output_size, self._truncated = out.size + err.size, out.truncated or err.truncated

    async def _measure(self) -> None:
        """Only reading large output tells its size, and whether it was cut."""

        async def discard(_: str, pieces: AsyncIterator[bytes]) -> None:
            async for _piece in pieces:
                pass

        if self._truncated is None:
            with suppress(SandboxdError):  # whoever wants the output will hear of it
                await self._fetch(discard)

    def _check_in(self, seconds: float) -> None:
        self._timer = asyncio.get_running_loop().call_later(seconds, self._check)

    def _check(self) -> None:
        if self._lease.exit_reason or not (timeout := self._timeout):
            return
        verdict = self.verdict or timeout.judge()
        if isinstance(verdict, Verdict) and timeout.asks_agent:
            self._work.start(self._check_with_agent(timeout))
        else:
            self._act_on(verdict)

    async def _check_with_agent(self, timeout: Timeout) -> None:
        """It may have started late, waited for the daemon, or ended and left children that must live."""
        with suppress(SandboxdError):  # then the wait for the command fails as well
            progress = await self._lease.ask(timeout.describe())
            if not progress.running_for:
                await self._lease.ask(self._await_end())
            elif self._timeout:
                awaited, was_read = bool(self.callers), self._was_read
                self._act_on(self.verdict or timeout.judge_by(progress, awaited=awaited, was_read=was_read))

    def _act_on(self, verdict: Verdict | float) -> None:
        if isinstance(verdict, Verdict):
            self._work.start(self._stop(verdict))
        else:
            self._check_in(verdict)

    async def _stop(self, verdict: Verdict) -> None:
        if self.ended:
            return
        self.state, self.verdict = State.STOPPING, verdict
        with suppress(OSError):
            self._lease.note(Stopped(self.id, verdict is Verdict.OVERLOADED))
        with suppress(SandboxdError):
            await self._lease.ask(self._link.kill(self.id))
            await self._lease.ask(self._await_end())

    async def _await_end(self) -> None:
        patience = self._link.patience
        for _ in range(_STEPS_OF_PATIENCE):
            if (await asyncio.wait([self.task], timeout=patience / _STEPS_OF_PATIENCE))[0]:
                return
        raise AgentSilent(f"a command still ran {format_duration(patience)} after its end")

    def _shed_output(self) -> None:
        if not self.callers and self.output_size > _OUTPUT_KEPT_HERE:
            self._output = None
