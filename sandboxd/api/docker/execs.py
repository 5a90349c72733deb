"""A container's execs. Nothing of them is kept for a later daemon, since their streams end with this one."""

import asyncio
import copy
from collections.abc import Awaitable, Callable
from contextlib import suppress

import msgspec

from sandboxd.api.docker.options import ExecConfig, variables, words
from sandboxd.api.docker.record import new_exec_id
from sandboxd.background import Background, as_error
from sandboxd.errors import DaemonUnavailable, InvalidRequest, SandboxCrashed, SandboxdError
from sandboxd.model.command import Output, StartRequest, TerminalSize
from sandboxd.model.units import KIB, MIB
from sandboxd.service import Sandbox

#: Takes a piece of stdout and one of stderr.
Listener = Callable[[bytes, bytes], Awaitable[None]]

_PREFIX = "docker-exec-"
# Ends the id of a command whose caller would take a stream that is cut for a finished one, as docker-py does.
_TRUSTING = "-t"
_BUFFER = 256 * KIB
# A thousand small ones.
_KEPT_BYTES, _OWN_BYTES = 16 * MIB, 16 * KIB
_CANNOT_RUN, _KILLED = 126, 137
# Keeps a command that nobody listens to from taking the daemon's CPU.
_UNHEARD_PAUSE = 0.02


def terminal_size(rows: int, columns: int) -> TerminalSize:
    """Clients send zeroes while they do not know."""
    if not (0 <= rows <= 65535 and 0 <= columns <= 65535):
        raise InvalidRequest(f"a terminal cannot have {rows} rows and {columns} columns")
    return TerminalSize(rows or 24, columns or 80)


def _command_id(exec_id: str) -> str:
    return _PREFIX + exec_id[16:56]


class Exec:
    def __init__(self, box: Sandbox, work: Background, config: ExecConfig, from_cli: bool) -> None:
        self.id, self.config, self.from_cli = new_exec_id(box.id), config, from_cli
        self.command_id = _command_id(self.id)
        self.size = _OWN_BYTES + len(msgspec.json.encode(config))
        self.claimed = False
        self.exit_code: int | None = None
        #: Why it has no exit code, or why its caller must not be given one.
        self.failure: SandboxdError | None = None
        self._box, self._work = box, work
        self._started, self._may_tell, self._ended = asyncio.Event(), asyncio.Event(), asyncio.Event()
        self._listener: Listener | None = None

    @property
    def running(self) -> bool:
        return self.claimed and self.exit_code is None

    async def start(self, *, attached: bool) -> None:
        """Raises a refusal. If `attached`, the output waits for `listen` or `leave`."""
        self.claimed = True
        if attached and not self.from_cli:
            self.command_id += _TRUSTING
        self._work.start(self._run(attached)).add_done_callback(lambda _: self._ended.set())
        await self._started.wait()
        self._raise_failure()

    async def listen(self, listener: Listener) -> None:
        """Until the exit. The command runs on if this is cancelled."""
        self._listener = listener
        self._may_tell.set()
        try:
            await self._ended.wait()
        finally:
            self._listener = None
        self._raise_failure()

    def leave(self) -> None:
        """Its caller has gone, perhaps before it listened."""
        self._may_tell.set()
        self.close_stdin()

    def _raise_failure(self) -> None:
        if self.failure:
            raise copy.copy(self.failure)

    async def is_live(self) -> bool:
        """Waits for a start that is under way."""
        if self.claimed:
            await self._started.wait()
        return self.running and not self.failure

    async def write_stdin(self, data: bytes) -> None:
        if await self.is_live():
            await self._box.write_stdin(self.command_id, data, False)

    def close_stdin(self) -> None:
        if self.running and self.config.attach_stdin:
            self._work.start(self._end_stdin())

    async def _end_stdin(self) -> None:
        """Also after a failure, or the command would wait for more for as long as its container lives."""
        await self._started.wait()
        with suppress(SandboxdError):
            await self._box.write_stdin(self.command_id, b"", True)

    async def _run(self, attached: bool) -> None:
        try:
            await self._box.start(self._request(attached))
            self._started.set()
            self.exit_code = (
                await self._follow() if attached else (await self._box.wait(self.command_id)).exit_code
            )
        except SandboxCrashed:
            self.exit_code = _KILLED
        except (SandboxdError, OSError) as error:
            if isinstance(error, InvalidRequest) and attached and not self._started.is_set():
                # Docker, too, gives an unknown user or folder as the command's own failure.
                self.exit_code = _CANNOT_RUN
                self._started.set()
                await self._tell(b"", f"sandboxd: {error}\n".encode(errors="replace"))
            else:
                self.failure = copy.copy(as_error(error))
        finally:
            self._started.set()

    def _request(self, attached: bool) -> StartRequest:
        config = self.config
        return StartRequest(
            command=words(config.cmd),
            id=self.command_id,
            env=variables(config.env),
            cwd=config.working_dir or None,
            user=config.user or None,
            keep_stdin=attached and config.attach_stdin,
            lossless=attached,
            linger=attached and not config.tty,
            max_output=_BUFFER if attached else KIB,
            terminal=terminal_size(*config.console_size) if config.tty else None,
        )

    async def _follow(self) -> int:
        piece = Output()
        while True:
            piece = await self._box.output(self.command_id, piece.stdout_offset, piece.stderr_offset)
            await self._tell(piece.stdout, piece.stderr)
            if piece.result:
                return piece.result.exit_code
            if not self._listener:
                await asyncio.sleep(_UNHEARD_PAUSE)

    async def _tell(self, stdout: bytes, stderr: bytes) -> None:
        await self._may_tell.wait()
        if self._listener:
            with suppress(OSError):  # its caller has hung up
                await self._listener(stdout * self.config.attach_stdout, stderr * self.config.attach_stderr)


class Execs:
    def __init__(self, box: Sandbox, work: Background) -> None:
        self._box, self._work = box, work
        self.by_id: dict[str, Exec] = {}
        self._size = 0
        #: The commands of execs whose output ended with a daemon or a worker, until a caller is told.
        self._cut: set[str] = set()

    def note_cut(self, it: Exec, error: SandboxdError) -> None:
        """Its caller saw the output end early, with no error."""
        it.failure = it.failure or error
        if it.command_id.endswith(_TRUSTING):
            self._cut.add(it.command_id)

    def note_told(self, exec_id: str) -> None:
        """A caller has been told that this exec is unknown, or has no result."""
        self._cut.discard(_command_id(exec_id) + _TRUSTING)

    def add(self, config: ExecConfig, *, from_cli: bool) -> Exec:
        if self._cut:
            # Or a harness would grade the part that it got.
            self._cut.clear()
            raise DaemonUnavailable(
                "an earlier exec's output was cut off by a restart of the daemon or a worker",
                "run that one again",
            )
        while self._size > _KEPT_BYTES and (
            old := next((it for it in self.by_id.values() if it.failure or not it.running), None)
        ):
            self._size -= self.by_id.pop(old.id).size
        new = Exec(self._box, self._work, config, from_cli)
        self.by_id[new.id] = new
        self._size += new.size
        return new

    def release_inherited(self) -> None:
        """Those of an earlier daemon would wait for ever for stdin, or for their output to be read."""
        with suppress(SandboxdError):
            for command_id in self._box.uncollected():
                if command_id.startswith(_PREFIX):
                    if command_id.endswith(_TRUSTING):
                        self._cut.add(command_id)
                    self._work.start(self._discard_output(command_id))

    async def _discard_output(self, command_id: str) -> None:
        self._work.start(self._box.write_stdin(command_id, b"", True))
        at = await self._box.progress(command_id)
        piece = Output(stdout_offset=at.stdout_offset, stderr_offset=at.stderr_offset)
        while not piece.result:
            piece = await self._box.output(command_id, piece.stdout_offset, piece.stderr_offset)
            await asyncio.sleep(_UNHEARD_PAUSE)
