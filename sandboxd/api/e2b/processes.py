"""A sandbox's processes, by pid. Each has one reader here, so that it runs on when its stream drops."""

import asyncio
import copy
import re
import secrets
import signal
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from sandboxd.api.e2b.calls import Refusal
from sandboxd.background import Background
from sandboxd.errors import CommandNotFound, SandboxdError
from sandboxd.model.command import ExecResult, StartRequest
from sandboxd.model.units import KIB, MIB
from sandboxd.service import Sandbox

#: A process's event in E2B's form, or the failure that ends its stream.
Event = dict[str, dict[str, object]] | SandboxdError | Refusal

_PREFIX = "e2b-"
#: The guest's buffer for each stream. A process blocks when it is full.
BUFFER = 256 * KIB
_UNHEARD_BYTES = MIB
# Once a sandbox's processes hold this much together, each keeps only its latest piece.
_ALL_UNHEARD_BYTES = 16 * MIB
_EVENT_BYTES = 64
_UNHEARD_ENDS = 16
# Keeps a process that nobody listens to from taking the daemon's CPU.
_UNHEARD_PAUSE = 0.02
_EVENTS_IN_FLIGHT = 2


def new_command_id(timeout: float | None) -> str:
    """It holds the deadline, for a later daemon. The engine's time-outs would forbid a pause or a fork."""
    return f"{_PREFIX}{secrets.token_hex(8)}-{int((time.time() + timeout) * 1000) if timeout else 0}"


class Process:
    def __init__(self, command_id: str, pid: int, terminal: bool, all_unheard: Callable[[], int]) -> None:
        self.command_id = command_id
        self.pid = pid
        self.terminal = terminal
        self.config: object = {}
        self.tag: str | None = None
        #: None for one that an earlier daemon started.
        self.takes_stdin: bool | None = None
        self.ended = False
        #: What came while nobody listened. The oldest is dropped.
        self.unheard: deque[Event] = deque()
        self.unheard_bytes = 0
        self._listeners: list[asyncio.Queue[Event]] = []
        self._timed_out = False
        self._all_unheard = all_unheard

    @contextmanager
    def listening(self) -> Iterator[asyncio.Queue[Event]]:
        queue: asyncio.Queue[Event] = asyncio.Queue(len(self.unheard) + _EVENTS_IN_FLIGHT)
        while self.unheard:
            queue.put_nowait(self.unheard.popleft())
        self.unheard_bytes = 0
        self._listeners.append(queue)
        try:
            yield queue
        finally:
            self._listeners.remove(queue)
            while not queue.empty():  # this also frees the reader, if it waits for room
                self._keep(queue.get_nowait())

    async def follow(self, box: Sandbox, work: Background, stdout_offset: int, stderr_offset: int) -> None:
        timer = None
        if deadline := int(self.command_id.rpartition("-")[2]):
            timer = asyncio.get_running_loop().call_later(
                deadline / 1000 - time.time(), lambda: work.start(self._time_out(box))
            )
        end: Event | None = None
        try:
            while end is None:
                piece = await box.output(self.command_id, stdout_offset, stderr_offset)
                stdout_offset, stderr_offset = piece.stdout_offset, piece.stderr_offset
                if timer and piece.result:
                    timer.cancel()
                for name, data in (
                    ("pty" if self.terminal else "stdout", piece.stdout),
                    ("stderr", piece.stderr),
                ):
                    if data:
                        await self._tell({"data": {name: data}})
                if piece.result:
                    end = self._end(piece.result)
                elif not self._listeners:
                    await asyncio.sleep(_UNHEARD_PAUSE)
        except SandboxdError as error:
            end = copy.copy(error)  # without its traceback, which would keep the lease alive
        finally:
            if timer:
                timer.cancel()
        self.ended = True
        await self._tell(end)

    async def _time_out(self, box: Sandbox) -> None:
        self._timed_out = True
        with suppress(SandboxdError):
            await box.kill(self.command_id)

    async def _tell(self, event: Event) -> None:
        for queue in list(self._listeners):
            if queue in self._listeners:
                await queue.put(event)
        self._keep(event)

    def _keep(self, event: Event) -> None:
        if self._listeners:
            return
        self.unheard.append(event)
        self.unheard_bytes += _weight(event)
        most = _UNHEARD_BYTES if self._all_unheard() <= _ALL_UNHEARD_BYTES else BUFFER // 2 + 2 * _EVENT_BYTES
        while self.unheard_bytes > most:
            self.unheard_bytes -= _weight(self.unheard.popleft())

    def _end(self, result: ExecResult) -> Event:
        if self._timed_out and result.signal == signal.SIGKILL:
            return Refusal(504, "the command timed out, and was killed")
        if result.signal or result.crashed:
            status = f"signal: {(signal.strsignal(result.signal or signal.SIGKILL) or 'unknown').lower()}"
            cause = " (it crashed the sandbox)" if result.crashed else " (out of memory)" * result.oom_killed
            return {"end": {"exitCode": -1, "exited": False, "status": status, "error": status + cause}}
        status = f"exit status {result.exit_code}"
        error = status if result.exit_code else None
        return {"end": {"exitCode": result.exit_code, "exited": True, "status": status, "error": error}}


class Processes:
    def __init__(self, box: Sandbox, work: Background) -> None:
        self._box = box
        self._work = work
        self._all: dict[str, Process] = {}
        # Those of an earlier daemon, or of the sandbox that this one is a copy of.
        inherited = {it: program for it, program in box.uncollected().items() if _is_ours(it)}
        self._adoption = self._work.start(self._adopt(inherited)) if inherited else None

    async def start(self, request: StartRequest, config: object, tag: str | None) -> Process:
        async def start() -> Process:
            process = await self._follow(await self._box.start(request))
            process.config, process.tag, process.takes_stdin = config, tag, request.keep_stdin
            return process

        # Shielded: once started, it needs its reader, whether or not the caller is still there.
        return await asyncio.shield(self._work.start(start()))

    async def running(self) -> list[Process]:
        await self._adopted()
        return [process for process in self._all.values() if not process.ended]

    async def find(self, pid: int | None, tag: str | None, *, or_unheard: bool = False) -> Process:
        await self._adopted()
        for process in reversed(self._all.values()):
            wanted = process.pid == pid if tag is None else process.tag == tag
            if wanted and (not process.ended or (or_unheard and process.unheard)):
                return process
        raise CommandNotFound(f"the sandbox has no running process {pid if tag is None else tag!r}")

    def _unheard_bytes(self) -> int:
        return sum(process.unheard_bytes for process in self._all.values())

    async def _adopted(self) -> None:
        if self._adoption:
            await asyncio.wait([self._adoption])
            self._adoption = None

    async def _adopt(self, programs: dict[str, str]) -> None:
        for command_id, program in programs.items():
            with suppress(SandboxdError):
                (await self._follow(command_id)).config = {"cmd": program}

    async def _follow(self, command_id: str) -> Process:
        facts = await self._box.progress(command_id)
        ended = [process for process in self._all.values() if process.ended]
        kept = [process for process in ended if process.unheard][-_UNHEARD_ENDS:]
        for process in ended:
            if process not in kept:
                del self._all[process.command_id]
        self._all[command_id] = process = Process(command_id, facts.pid, facts.terminal, self._unheard_bytes)
        self._work.start(process.follow(self._box, self._work, facts.stdout_offset, facts.stderr_offset))
        return process


def _is_ours(command_id: str) -> bool:
    return bool(re.fullmatch(_PREFIX + "[0-9a-f]{16}-[0-9]{1,14}", command_id))


def _weight(event: Event) -> int:
    """Its bytes, and something for itself, so that a million short lines are not kept."""
    data = event.get("data", {}) if isinstance(event, dict) else {}
    return _EVENT_BYTES + sum(len(piece) for piece in data.values() if isinstance(piece, bytes))
