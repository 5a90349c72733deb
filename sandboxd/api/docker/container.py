"""One container: a sandbox, the runs of its main command, and their log."""

import asyncio
import copy
import signal
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from sandboxd.api.docker.execs import Execs, terminal_size
from sandboxd.api.docker.log import Cursor, Entry, Log
from sandboxd.api.docker.options import words
from sandboxd.api.docker.ports import Listeners
from sandboxd.api.docker.record import Record, container_id
from sandboxd.background import Background, as_error
from sandboxd.errors import (
    CommandNotFound,
    Conflict,
    FileError,
    LimitExceeded,
    SandboxCrashed,
    SandboxdError,
    SandboxPaused,
)
from sandboxd.host import journal
from sandboxd.host.files import write_atomically
from sandboxd.model.command import ExecResult, Output, StartRequest
from sandboxd.model.units import KIB
from sandboxd.service import Sandboxes

T = TypeVar("T")

_BUFFER = 256 * KIB
_KILLED = 128 + signal.SIGKILL
# Keeps a container that floods its log from taking the daemon's CPU.
_UNHEARD_PAUSE = 0.005


class Container:
    def __init__(
        self,
        record: Record,
        path: Path,
        log: Log,
        sandboxes: Sandboxes,
        work: Background,
        on_gone: Callable[["Container"], None],
    ) -> None:
        self.record, self.log = record, log
        self.id = container_id(record.sandbox_id)
        self.box = sandboxes.sandbox(record.sandbox_id)
        self.execs = Execs(self.box, work)
        self.gone = False
        #: Why it is gone, unless a client removed it. It then has no exit code.
        self.failure: SandboxdError | None = None
        self._path, self._sandboxes, self._work, self._on_gone = path, sandboxes, work, on_gone
        self._listeners = Listeners(self.box, work)
        self._changing = asyncio.Lock()
        self._changed = asyncio.Event()
        self._follower: asyncio.Task[None] | None = None
        self._ending = False

    @property
    def running(self) -> bool:
        """Paused too, as in Docker's API."""
        return self.record.status in ("running", "paused")

    @property
    def exits(self) -> int:
        return self.record.runs - self.running

    @property
    def command_id(self) -> str:
        return f"docker-run-{self.record.runs}"

    def require_running(self, *, or_paused: bool = False) -> None:
        if self._ending or not self.running:
            raise Conflict(f"Container {self.id} is not running")
        if self.record.status == "paused" and not or_paused:
            raise Conflict(f"Container {self.id} is paused", "unpause it first")

    async def until(self, done: Callable[[], bool]) -> None:
        """Or until it is removed. Raises its `failure`."""
        while not (done() or self.gone):
            await self._changed.wait()
        if self.failure:
            raise copy.copy(self.failure)

    async def output(self, cursor: Cursor, done: Callable[[], bool]) -> AsyncIterator[list[Entry]]:
        """The log from `cursor` to where it ends once `until(done)` is over. It may outgrow any reader."""
        while not (done() or self.gone):
            if entries := self.log.read(cursor):
                yield entries
                await asyncio.sleep(0)
            else:
                await self._changed.wait()
        end = self.log.end
        while (cursor.file, cursor.offset) < end:
            yield self.log.read(cursor)
            await asyncio.sleep(0)
        await self.until(done)

    async def start(self) -> bool:
        """False if it runs already."""
        return await self._change(self._start())

    async def recover(self) -> None:
        """Take it over from an earlier daemon."""
        self.execs.release_inherited()
        if self.running:
            for port in self.record.bound:
                try:
                    await self._listeners.open(port)
                except SandboxdError as error:
                    journal.log("warning", "port_lost", error.message, sandbox_id=self.box.id)
            self._follower = self._work.start(self._follow())

    async def make_folders(self) -> None:
        """Its working directory and its volumes, before their first use."""
        for folder in self.record.folders:
            await self.box.write_archive(folder, _nothing(), make=True)
        self.record.folders = []

    def close_stdin(self) -> None:
        self._work.start(self.box.write_stdin(self.command_id, b"", True))

    async def kill(self, number: int) -> None:
        self.require_running(or_paused=True)
        run = self.record.runs
        if number == signal.SIGKILL:
            await self._to_main(self.box.kill(self.command_id))
            await self.until(lambda: self.exits >= run)
        else:
            await self._to_main(self.box.signal(self.command_id, number))
            with suppress(Conflict):
                await self.set_paused(False)

    async def stop(self, number: int, patience: float | None) -> None:
        """It goes on if the caller hangs up, as under Docker."""

        async def stop() -> None:
            run = self.record.runs
            with suppress(Conflict):  # it has ended meanwhile
                await self.kill(number)
                with suppress(TimeoutError):
                    await asyncio.wait_for(self.until(lambda: self.exits >= run), patience)
                if self.exits < run:
                    await self.kill(signal.SIGKILL)
            await self.until(lambda: self.exits >= run)

        await asyncio.shield(self._work.start(stop()))

    async def restart(self, number: int, patience: float | None) -> None:
        """It goes on if the caller hangs up."""

        async def restart() -> None:
            await self.stop(number, patience)
            await self.start()

        await asyncio.shield(self._work.start(restart()))

    async def while_paused(self, step: Callable[[], Awaitable[T]]) -> T:
        """It goes on if the caller hangs up, so that the container is not left paused."""

        async def paused() -> T:
            await self.set_paused(True)
            try:
                return await step()
            finally:
                with suppress(SandboxdError):  # somebody has stopped or unpaused it meanwhile
                    await self.set_paused(False)

        return await asyncio.shield(self._work.start(paused()))

    async def set_paused(self, paused: bool) -> None:
        async def change() -> None:
            self.require_running(or_paused=True)
            if paused == (self.record.status == "paused"):
                raise Conflict(f"Container {self.id} is {'already' if paused else 'not'} paused")
            await self.box.signal_all(signal.SIGSTOP if paused else signal.SIGCONT)
            self.record.status = "paused" if paused else "running"
            self.save()

        await self._change(change())

    async def remove(self, failure: SandboxdError | None = None) -> None:
        if self.gone:
            return
        if self.running and not failure:
            self._note_exit(ExecResult(exit_code=_KILLED))
        self.gone, self.failure = True, failure
        if self._follower and self._follower is not asyncio.current_task():
            self._follower.cancel()
        self.close()
        self._on_gone(self)
        self._notify()
        # Whoever paused the sandbox through another API still wants it.
        if not isinstance(failure, SandboxPaused):
            with suppress(SandboxdError):
                await self._sandboxes.destroy(self.box.id)
        self._path.unlink(missing_ok=True)
        self.log.discard()

    def close(self) -> None:
        self._listeners.close()

    def save(self) -> None:
        self._notify()
        if not self.gone:
            write_atomically(self._path, msgspec.json.encode(self.record), durable=False)

    def _notify(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    async def _change(self, step: Coroutine[Any, Any, T]) -> T:
        """One at a time, and each to its end, whether or not its caller stays."""

        async def change() -> T:
            async with self._changing:
                return await step

        return await asyncio.shield(self._work.start(change()))

    async def _to_main(self, call: Coroutine[Any, Any, None]) -> None:
        try:
            await call
        except SandboxdError as error:
            # A container that removes itself may be gone before the answer.
            if self.failure or not (self.gone or isinstance(error, SandboxCrashed)):
                raise

    async def _start(self) -> bool:
        record, config = self.record, self.record.config
        if self.running:
            self.require_running()
            return False
        request = StartRequest(
            command=words(config.entrypoint) + words(config.cmd),
            id=f"docker-run-{record.runs + 1}",
            cwd=config.working_dir or None,
            user=config.user or None,
            keep_stdin=config.open_stdin,
            lossless=True,
            max_output=_BUFFER,
            terminal=terminal_size(*record.host_config.console_size) if config.tty else None,
        )
        try:
            bound = [await self._listeners.open(port) for port in record.ports]
            await self.make_folders()
            await self.box.start(request)
            if self.gone:
                raise Conflict(f"Container {self.id} was removed while it started")
        except (SandboxdError, OSError) as failure:
            self.close()
            record.error = (error := as_error(failure)).message
            if record.host_config.auto_remove:
                await self.remove(error)
            raise
        record.status, record.started, record.bound = "running", time.time(), bound
        record.runs, record.exit_code, record.oom_killed, record.error = record.runs + 1, 0, False, ""
        self._follower = self._work.start(self._follow())
        self.save()
        return True

    async def _follow(self) -> None:
        try:
            result = await self._log_output()
            self._ending = True
            async with self._changing:
                if not self.record.host_config.auto_remove:
                    await self._kill_the_rest()
                self._note_exit(result)
                if self.record.host_config.auto_remove:
                    await self.remove()
                self.save()
        except (SandboxdError, OSError) as error:
            await self.remove(self.explain(as_error(error)))
        finally:
            self._ending = False

    async def _kill_the_rest(self) -> None:
        with suppress(SandboxCrashed, CommandNotFound):
            try:
                await self.box.signal_all(signal.SIGKILL)
            except (FileError, LimitExceeded):  # its processes have left no room for one more
                for command_id in (self.command_id, *(it.id for it in self.box.running())):
                    await self.box.kill(command_id)

    async def _log_output(self) -> ExecResult:
        run = self.record.runs
        stdout_offset, stderr_offset = self.log.offsets(run)
        piece = Output(stdout_offset=stdout_offset, stderr_offset=stderr_offset)
        while True:
            piece = await self.box.output(self.command_id, piece.stdout_offset, piece.stderr_offset)
            if piece.stdout or piece.stderr:
                await self.log.append(run, piece, self._sandboxes.host.config.docker.log_size)
                self._notify()
            if piece.result:
                return piece.result
            if not self.log.has_readers:
                await asyncio.sleep(_UNHEARD_PAUSE)

    def _note_exit(self, result: ExecResult) -> None:
        self.close()
        record = self.record
        record.status, record.finished, record.bound = "exited", time.time(), []
        record.exit_code, record.oom_killed = result.exit_code, result.oom_killed
        record.error = "its code crashed the sandbox, whose files are lost" if result.crashed else ""

    def explain(self, error: SandboxdError) -> SandboxdError:
        """The engine's advice to renew a lease is of no use to Docker's clients."""
        if time.time() < self.record.expires - 1:
            return copy.copy(error)
        return SandboxdError("the container reached the end of its life", "see docker.max_life")


async def _nothing() -> AsyncIterator[bytes]:
    yield b""
