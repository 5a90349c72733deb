"""A sandbox's commands by id. An id runs at most once, across resends and restarts of the daemon."""

import asyncio
import secrets
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from contextlib import asynccontextmanager, suppress
from functools import partial

from msgspec.structs import replace

from sandboxd.backends.base import Site
from sandboxd.background import Background
from sandboxd.engine.commands.command import Command, Owner, State, Stdin
from sandboxd.engine.commands.deadline import Deadline, Verdict
from sandboxd.engine.commands.recorder import Transcript
from sandboxd.engine.commands.timeout import Timeout
from sandboxd.engine.density.contention import Contention
from sandboxd.engine.density.gate import Gate, Ticket, demand_of
from sandboxd.engine.launches import argv_of, environment, guest_path, guest_user
from sandboxd.engine.pool.clones import Clone
from sandboxd.engine.records import Began, Change, Delivered, Fed, Leased, Released, Stopped
from sandboxd.errors import (
    CommandNotFound,
    Conflict,
    HostOverloaded,
    InvalidRequest,
    LimitExceeded,
    SandboxCrashed,
)
from sandboxd.guestlink import Launch, Outcome
from sandboxd.host import journal
from sandboxd.host.threads import seconds_waited
from sandboxd.model.command import (
    CommandProgress,
    ExecRequest,
    ExecResult,
    Output,
    RunningCommand,
    RunRequest,
    StartRequest,
    TerminalSize,
)
from sandboxd.model.units import KIB, MIB, format_duration, format_size
from sandboxd.service import Sink

# The agent keeps results that were handed out, in case the reply was lost. They take the guest's memory.
_RESULTS_KEPT = 32
_OUTPUT_KEPT = 8 * MIB
_SMALL_OUTPUT = 32 * KIB
# Uncollected results are never dropped. Past this many, or this share of the memory, a start is refused.
_UNCOLLECTED = 4096
_UNCOLLECTED_SHARE = 4
_IDS_REMEMBERED = 512
_PROGRAM_NAME = 64
# Its reply was lost, or it would not be asked for again.
_AGAIN = "run the rollout again in a new sandbox"


class Commands:
    def __init__(
        self,
        site: Site,
        work: Background,
        counters: Counter[str],
        gate: Gate,
        contention: Contention,
        lease: Owner,
        terms: Leased,
        clone: Clone,
        transcript: Transcript | None,
    ) -> None:
        self._site, self._work, self._counters = site, work, counters
        self._gate, self._contention = gate, contention
        self._lease, self._terms, self._transcript = lease, terms, transcript
        self._link, self._watch = clone.machine.link, clone.watch
        self._known: dict[str, Command] = {}
        self._running = 0
        #: In the order in which they were handed out.
        self._delivered: dict[str, Command] = {}
        #: Ids that must not run again, and whether each has run.
        self._spent: dict[str, bool] = {}
        #: Of `run`, whose callers have hung up. Once one is killed, nobody wants its result.
        self._given_up: set[str] = set()
        self._hold: tuple[asyncio.Event, asyncio.Event] | None = None
        #: Handed out by an earlier daemon. The agent is asked for them only if a caller comes back.
        self._dormant: dict[str, tuple[Began, Verdict | None]] = {}
        #: When a command last began or ended, or a stream closed.
        self.quiet_since = time.monotonic()

    async def run(self, request: ExecRequest, sink: Sink | None = None) -> ExecResult:
        timeout = request.timeout or self._site.config.commands.timeout
        await self.may_start()
        command = await self._join(request.id, request) if request.id else None
        # A wall-clock time-out would have to count the wait.
        if command is None and self._gate.rule.enabled and not request.wall_clock:
            command = await self._run_in_turn(request, timeout)
        elif command is None:
            command = self._run_now(request, timeout)
        try:
            # A one-shot run's record ends with its result, so it need not say that this was handed out.
            return await self._deliver(command, sink, note=not isinstance(request, RunRequest))
        except asyncio.CancelledError:
            # With an id, the caller can come back for the result, or kill the command itself.
            if command.id in self._known and command.state is not State.DELIVERED:
                self._given_up.add(command.id)
            if request.id is None and command.id in self._given_up:
                self._work.start(self.kill(command.id))
            raise

    def _run_now(self, request: ExecRequest, timeout: float, gated: float = 0.0) -> Command:
        began, deadline, launch = self._plan(request, timeout)
        return self._begin(began, deadline, partial(self._link.run, began.id, launch, whole=False), gated)

    async def _run_in_turn(self, request: ExecRequest, timeout: float) -> Command:
        terms = self._terms
        # The sandboxes of one create or fork share its idempotency key.
        group = terms.group or terms.idempotency_key or terms.info.id
        ticket = Ticket(terms.info.node, group, partial(demand_of, self._watch))
        await self._gate.enter(ticket)
        try:
            await self.may_start()
            # A resent request may have waited beside this one.
            command = self._lookup(request.id) if request.id else None
            command = command or self._run_now(request, timeout, ticket.waited)
        except BaseException:
            self._gate.leave(ticket)
            raise
        command.task.add_done_callback(lambda _: self._gate.leave(ticket))
        return command

    async def start(self, request: StartRequest) -> str:
        await self.may_start()
        if request.id and (command := await self._join(request.id, request)):
            return command.id
        self._check_uncollected()
        began, deadline, launch = self._plan(request, request.timeout)
        started = asyncio.get_running_loop().create_future()

        async def outcome() -> Outcome:
            await self._link.start(began.id, launch)
            started.set_result(None)
            return await self._link.wait(began.id, whole=False)

        command = self._begin(began, deadline, outcome)
        await asyncio.wait([started, command.task], return_when=asyncio.FIRST_COMPLETED)
        if not started.done():
            await command.task
        return command.id

    async def wait(self, command_id: str, sink: Sink | None = None) -> ExecResult:
        return await self._deliver(self._find_result(command_id), sink)

    async def output(self, command_id: str, stdout_offset: int, stderr_offset: int) -> Output:
        command = self._find_result(command_id)
        piece = await command.output(stdout_offset, stderr_offset)
        if piece.result:
            self._mark_delivered(command)
        return piece

    async def write_stdin(self, command_id: str, data: bytes, close: bool) -> None:
        await self._find(command_id).write_stdin(data, close)

    async def signal(self, command_id: str, number: int) -> None:
        await self._lease.ask(self._link.signal(self._find(command_id).id, number))

    async def resize(self, command_id: str, size: TerminalSize) -> None:
        await self._lease.ask(self._link.resize(self._find(command_id).id, size.rows, size.columns))

    async def progress(self, command_id: str) -> CommandProgress:
        return await self._lease.ask(self._link.describe(self._find(command_id).id))

    def at_end(self, command_id: str, callback: Callable[[], None]) -> None:
        if command := self._known.get(command_id):
            command.task.add_done_callback(lambda _: callback())

    def describe_running(self) -> list[RunningCommand]:
        began = (command.began for command in self._known.values() if not command.ended)
        return [RunningCommand(it.id, it.program, time.monotonic() - it.at) for it in began]

    def uncollected(self) -> dict[str, str]:
        return {c.id: c.began.program for c in self._known.values() if c.state is not State.DELIVERED}

    async def kill(self, command_id: str) -> None:
        if (
            not self._lookup(command_id)
            and command_id not in self._spent
            and len(command_id) <= _PROGRAM_NAME
        ):
            # A cancelled call's kill may overtake the call itself.
            self._remember(command_id, has_run=False)
        command = self._find(command_id)
        await command.kill()
        if command_id in self._given_up and command.ended:
            self._mark_delivered(command)

    @property
    def running(self) -> int:
        return self._running

    def note_activity(self) -> None:
        self.quiet_since = time.monotonic()

    @asynccontextmanager
    async def held_back(self) -> AsyncIterator[asyncio.Event]:
        """No command starts in here. The event is set once one is waiting."""
        self._hold = wanted, over = asyncio.Event(), asyncio.Event()
        try:
            yield wanted
        finally:
            self._hold = None
            over.set()

    async def may_start(self) -> None:
        await self._lease.thawed()
        while self._hold:
            wanted, over = self._hold
            wanted.set()
            await over.wait()
            await self._lease.thawed()

    def changes(self) -> Iterator[Change]:
        """The fewest lines from which `recover` rebuilds this."""
        yield from map(Released, self._spent)
        for began, verdict in (
            *self._dormant.values(),
            *(
                (replace(c.began, long_stdin=c.stdin is not Stdin.SENT), c.verdict)
                for c in self._known.values()
            ),
        ):
            yield began
            if verdict:
                yield Stopped(began.id, verdict is Verdict.OVERLOADED)
            if began.id in self._dormant or began.id in self._delivered:
                yield Delivered(began.id)

    def inherited_state(self) -> list[Change]:
        """As `changes`, for a copy of the sandbox. Whatever had a time-out has ended."""
        return [replace(c, timeout=None) if isinstance(c, Began) else c for c in self.changes()]

    def timed(self) -> bool:
        """Whether a command is running that has a time-out, or whose stdin is still being sent."""
        return bool(self._running) and any(
            (c.began.timeout or c.stdin is not Stdin.SENT) and not c.ended for c in self._known.values()
        )

    def recover(self, changes: Iterable[Change]) -> None:
        begun: dict[str, Began] = {}
        verdicts: dict[str, Verdict] = {}
        for change in changes:
            if isinstance(change, Began):
                # A copy may have been saved before this boot.
                begun[change.id] = replace(change, at=min(change.at, time.monotonic()))
            elif isinstance(change, Fed) and change.id in begun:
                begun[change.id].long_stdin = False
            elif isinstance(change, Delivered) and change.id in begun:
                self._dormant[change.id] = (
                    replace(begun.pop(change.id), long_stdin=False),
                    verdicts.get(change.id),
                )
            elif isinstance(change, Stopped):
                verdicts[change.id] = Verdict.OVERLOADED if change.overloaded else Verdict.TIMED_OUT
            elif isinstance(change, Released):
                begun.pop(change.id, None)
                self._dormant.pop(change.id, None)
                self._remember(change.id)
        waited = seconds_waited(self._terms.info.pid) if any(it.timeout for it in begun.values()) else 0.0
        for began in begun.values():
            self._adopt(began, verdicts.get(began.id), min(waited, time.monotonic() - began.at))

    def _deadline(self, timeout: float | None) -> Deadline | None:
        return Deadline.of(timeout, self._site.config.commands.max_host_delay) if timeout else None

    def _plan(self, request: ExecRequest, timeout: float | None) -> tuple[Began, Deadline | None, Launch]:
        config = self._site.config
        if request.id in self._spent:
            if not self._spent[request.id]:
                raise Conflict(f"command {request.id!r} was cancelled")
            raise Conflict(
                f"command {request.id!r} has run, and its result is not kept", _AGAIN, origin="host"
            )
        if self._running >= config.limits.commands:
            raise LimitExceeded(
                f"{self._running} commands are running in the sandbox already (limits.commands)",
                "wait for some, or kill them",
            )
        deadline = self._deadline(timeout)
        launch = self._launch(request, deadline)
        program = launch.argv[0].rpartition("/")[2][:_PROGRAM_NAME]
        command_id = request.id or secrets.token_hex(12)
        if self._transcript:
            self._transcript.began(command_id, request)
        began = Began(command_id, program, time.monotonic(), timeout, request.wall_clock, launch.long_stdin)
        if launch.lossless:
            began.buffer = max(launch.max_output, KIB)
        return began, deadline, launch

    def _check_uncollected(self) -> None:
        hint = "wait for them, which collects their results"
        if len(self._known) - len(self._delivered) >= _UNCOLLECTED:
            raise LimitExceeded(f"the sandbox has {_UNCOLLECTED} commands that nobody has waited for", hint)
        size = sum(it.output_size for it in self._known.values() if it.state is State.ENDED)
        if size > self._terms.info.memory // _UNCOLLECTED_SHARE:
            cause = f"commands that nobody has waited for hold {format_size(size)} of output"
            raise LimitExceeded(cause, hint, origin="sandbox")

    def _launch(self, request: ExecRequest, deadline: Deadline | None) -> Launch:
        config, recipe = self._site.config, self._terms.recipe
        terminal = request.terminal if isinstance(request, StartRequest) else None
        cwd, user = guest_path(recipe, request.cwd), guest_user(recipe, request.user)
        return Launch(
            argv_of(request.command),
            environment(recipe, self._terms.env, request.env),
            cwd,
            user,
            request.stdin,
            keep_stdin=isinstance(request, StartRequest) and request.keep_stdin,
            max_output=request.max_output or config.commands.max_output,
            lossless=isinstance(request, StartRequest) and request.lossless,
            linger=isinstance(request, StartRequest) and request.linger,
            backstop=deadline.backstop if deadline else 0,
            memory_limit=request.memory_limit or 0,
            terminal=(terminal.rows, terminal.columns) if terminal else None,
            stack_limit=request.stack_limit or 0,
            default_cwd=cwd == recipe.workdir,
            default_user=user == guest_user(recipe, None),
        )

    def _begin(
        self,
        began: Began,
        deadline: Deadline | None,
        outcome: Callable[[], Awaitable[Outcome]],
        gated: float = 0.0,
    ) -> Command:
        self._lease.note(began)
        meter = self._watch.begin(began.program, began.at - gated, gated)
        vcpus = self._terms.info.vcpus
        timeout = (
            Timeout(self._link, self._work, began, meter, deadline, vcpus, gated=gated) if deadline else None
        )
        command = Command(self._lease, self._link, self._work, began, meter, timeout, outcome)
        if self._contention.on:
            gauge = self._contention.begin(self._terms.info.node, self._watch, meter, gated)
            command.task.add_done_callback(lambda _: self._contention.end(gauge))
        return self._track(command)

    def _adopt(self, began: Began, verdict: Verdict | None, taken: float) -> None:
        """Follow a command that an earlier daemon, or the parent of this copy, began."""
        meter, deadline = self._watch.begin(began.program, time.monotonic()), self._deadline(began.timeout)
        link, work, vcpus = self._link, self._work, self._terms.info.vcpus
        timeout = (
            Timeout(link, work, began, meter, deadline, vcpus, taken_earlier=taken) if deadline else None
        )
        outcome = partial(link.wait, began.id, whole=False)
        self._track(
            Command(self._lease, link, work, began, meter, timeout, outcome, inherited=True, verdict=verdict)
        )

    def _track(self, command: Command) -> Command:
        self._known[command.id] = command
        self._running += 1
        self.quiet_since = time.monotonic()
        command.task.add_done_callback(partial(self._ended, command))
        return command

    def _ended(self, command: Command, task: asyncio.Task[ExecResult]) -> None:
        self._running -= 1
        self.quiet_since = time.monotonic()
        if task.cancelled():
            return
        self._counters["commands_overloaded"] += command.overloaded
        if task.exception() is None:
            self._report(command.began, task.result())
        never_ran = isinstance(task.exception(), CommandNotFound | InvalidRequest | LimitExceeded)
        if never_ran and self._known.get(command.id) is command:
            del self._known[command.id]

    def _report(self, began: Began, result: ExecResult) -> None:
        if self._transcript:
            self._transcript.ended(began.id, result)
        flags = [name for name in ("timed_out", "oom_killed", "crashed") if getattr(result, name)]
        for name in ("commands", *(f"commands_{flag}" for flag in flags)):
            self._counters[name] += 1
        # The arguments may hold secrets.
        journal.log(
            "info",
            "command",
            f"{began.program} exited with {result.exit_code} after {format_duration(result.duration)}"
            + "".join(f", {flag}" for flag in flags),
            sandbox_id=self._terms.info.id,
            command_id=began.id,
            exit_code=result.exit_code,
            duration=f"{result.duration:.6f}",
        )

    async def _join(self, command_id: str, request: ExecRequest) -> Command | None:
        """The command that a resent request began. None if it turns out never to have started."""
        if (command := self._known.get(command_id)) and command.state is State.UNCONFIRMED:
            try:
                await self._lease.ask(self._link.describe(command_id))
                command.confirm(self._launch(request, None))
            except CommandNotFound:
                await asyncio.wait([command.task])
            except SandboxCrashed:
                return command
        elif command and command.state is State.ENDED:
            await asyncio.wait([command.task])  # for `_ended`, which forgets a command that never started
        return self._lookup(command_id)

    def _lookup(self, command_id: str) -> Command | None:
        if command_id in self._dormant:
            began, verdict = self._dormant.pop(command_id)
            self._adopt(replace(began, timeout=None), verdict, 0.0)
        return self._known.get(command_id)

    def _find(self, command_id: str) -> Command:
        if command := self._lookup(command_id):
            return command
        raise CommandNotFound(
            f"the sandbox has no command {command_id!r}",
            f"it keeps the last {_RESULTS_KEPT} results that were collected, or fewer if they are large",
        )

    def _find_result(self, command_id: str) -> Command:
        if self._spent.get(command_id):
            message = f"the result of command {command_id!r} was handed out, and is not kept"
            raise CommandNotFound(message, _AGAIN, origin="host")
        return self._find(command_id)

    async def _deliver(self, command: Command, sink: Sink | None, *, note: bool = True) -> ExecResult:
        try:
            result = await command.result(sink)
        except HostOverloaded:
            self._mark_delivered(command)
            raise
        self._mark_delivered(command, note=note)
        return result

    def _mark_delivered(self, command: Command, *, note: bool = True) -> None:
        delivered = self._delivered
        self._given_up.discard(command.id)
        if command.id not in self._known or command.state is State.DELIVERED:
            return
        command.state, delivered[command.id] = State.DELIVERED, command
        if note:
            with suppress(OSError):
                self._lease.note(Delivered(command.id))
        count, size = len(delivered), sum(other.output_size for other in delivered.values())
        for other in list(delivered.values()):
            if other is command or (count <= _RESULTS_KEPT and size <= _OUTPUT_KEPT):
                break
            # Small results do not make way for large ones.
            if not other.callers and (count > _RESULTS_KEPT or other.output_size > _SMALL_OUTPUT):
                count, size = count - 1, size - other.output_size
                for command_id in (*self._dormant, other.id):
                    self._release(command_id)

    def _release(self, command_id: str) -> None:
        for table in (self._known, self._delivered, self._dormant):
            table.pop(command_id, None)
        self._remember(command_id)
        # Unrecorded, it stays with the agent: a later daemon would take it for one that never started.
        with suppress(OSError):
            self._lease.note(Released(command_id))
            self._link.release(command_id)

    def _remember(self, command_id: str, *, has_run: bool = True) -> None:
        self._spent[command_id] = has_run
        if len(self._spent) > _IDS_REMEMBERED:
            del self._spent[next(iter(self._spent))]
