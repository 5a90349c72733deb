"""Episodes of live traffic, for `labsweep record`.

Commands and files may hold secrets. So nothing is kept unless an admin asks, it is kept in memory alone, and
it is dropped when the asking stops.
"""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterable, AsyncIterator, Mapping
from typing import NamedTuple

from sandboxd.errors import Conflict, NotFound
from sandboxd.host import journal
from sandboxd.model.command import ExecRequest, ExecResult, StartRequest
from sandboxd.model.recording import Episode, Recorded, RecordRequest, Turn
from sandboxd.model.sandbox import SandboxInfo
from sandboxd.model.units import MIB

_EPISODE_BYTES, _RECORDING_BYTES = 16 * MIB, 256 * MIB
# What a turn or a file costs beyond its text.
_OVERHEAD = 512


class _Recording:
    def __init__(self, name: str, labels: Mapping[str, str]) -> None:
        self.name = name
        self.labels = labels
        self.transcripts: set[Transcript] = set()
        self.finished: deque[tuple[Episode, int]] = deque()
        #: By worker.
        self.unfinished: dict[int, int] = {}
        self.forgotten = self.too_large = self.size = 0


class Progress(NamedTuple):
    """Of one worker's part in a recording. Each episode has its size."""

    name: str
    finished: list[tuple[Episode, int]]
    unfinished: int
    too_large: int


class Recorder:
    def __init__(self) -> None:
        self._recording: _Recording | None = None
        self._expiry: asyncio.TimerHandle | None = None

    def collect(self, name: str, request: RecordRequest) -> Recorded:
        if self._recording is None:
            if request.received:
                raise NotFound("the recording has lapsed, or the daemon restarted", "start another")
            self._recording = _Recording(name, request.labels)
            journal.log("warning", "recording", f"recording the commands of sandboxes with {request.labels}")
        recording = self._recording
        if recording.name != name:
            raise Conflict("another recording is under way", "wait for it to end")
        if self._expiry:
            self._expiry.cancel()
        self._expiry = asyncio.get_running_loop().call_later(request.ttl, self.stop, name)
        while recording.finished and recording.forgotten < request.received:
            recording.size -= recording.finished.popleft()[1]
            recording.forgotten += 1
        episodes = [episode for episode, _ in recording.finished]
        unfinished = len(recording.transcripts) + sum(recording.unfinished.values())
        return Recorded(episodes=episodes, unfinished=unfinished, too_large=recording.too_large)

    def stop(self, name: str) -> None:
        if self._recording and self._recording.name == name:
            if self._expiry:
                self._expiry.cancel()
            for transcript in list(self._recording.transcripts):
                transcript.abandon()
            self._recording.finished.clear()
            self._recording = None
            journal.log("info", "recording_ended", "the recording has ended")

    @property
    def wanted(self) -> tuple[str, Mapping[str, str]] | None:
        """The name and the labels of the recording that is under way."""
        return (self._recording.name, self._recording.labels) if self._recording else None

    def hand_over(self, wanted: tuple[str, Mapping[str, str]] | None) -> Progress | None:
        """In a worker: record what the main process has `wanted`, and give what has come of it since."""
        if self._recording and wanted != self.wanted:
            self.stop(self._recording.name)
        if wanted is None:
            return None
        it = self._recording = self._recording or _Recording(*wanted)
        progress = Progress(it.name, list(it.finished), len(it.transcripts), it.too_large)
        it.size -= sum(size for _, size in it.finished)
        it.finished, it.too_large = deque(), 0
        return progress

    def take_in(self, worker: int, progress: Progress) -> None:
        if (it := self._recording) and it.name == progress.name:
            it.unfinished[worker] = progress.unfinished
            it.too_large += progress.too_large
            for episode, size in progress.finished:
                if it.size + size > _RECORDING_BYTES:
                    it.too_large += 1
                else:
                    it.size += size
                    it.finished.append((episode, size))

    def transcript(self, info: SandboxInfo, env: Mapping[str, str]) -> "Transcript | None":
        if self._recording and self._recording.labels.items() <= info.labels.items():
            return Transcript(self._recording, info, env)
        return None


class Transcript:
    """One sandbox's episode. Think time is the time in which its holder waited for nothing."""

    def __init__(self, recording: _Recording, info: SandboxInfo, env: Mapping[str, str]) -> None:
        self._recording = recording
        self._info = info
        self._env = env
        self._size = 0
        self._turns: dict[str, Turn] = {}
        self._next = Turn(command="true")
        self._awaited: set[str] = set()
        self._streamed: str | None = None
        self._idle_since = time.monotonic()
        recording.transcripts.add(self)

    async def file(self, path: str, mode: int | None, chunks: AsyncIterable[bytes]) -> AsyncIterator[bytes]:
        """Passes `chunks` on."""
        self._stop_thinking()
        content = bytearray()
        async for chunk in chunks:
            if self._fits(len(chunk)):
                content += chunk
            yield chunk
        self._idle_since = time.monotonic()
        if self._fits(_OVERHEAD + len(path)):
            self._next.files_base64.pop(path, None)
            try:
                self._next.files[path] = content.decode()
            except UnicodeDecodeError:
                self._next.files_base64[path] = bytes(content)
            if mode is not None:
                self._next.modes[path] = mode

    def began(self, command_id: str, request: ExecRequest) -> None:
        env = {**self._env, **request.env}
        if not self._fits(_OVERHEAD + len(request.stdin) + sum(map(len, (*request.command, *env.values())))):
            return
        self._stop_thinking()
        turn, self._next = self._next, Turn(command="true")
        turn.command, turn.env, turn.cwd, turn.user = request.command, env, request.cwd, request.user
        turn.timeout, turn.background = request.timeout, isinstance(request, StartRequest)
        try:
            turn.stdin = request.stdin.decode()
        except UnicodeDecodeError:
            turn.stdin_base64 = request.stdin
        self._turns[command_id] = turn
        if not isinstance(request, StartRequest):
            self._awaited.add(command_id)
        elif not request.keep_stdin:
            self._streamed = command_id

    def ended(self, command_id: str, result: ExecResult) -> None:
        # One that was started and then followed to its own end is a foreground command in all but name.
        followed = command_id == self._streamed and result.signal is None
        if followed or command_id in self._awaited:
            turn = self._turns[command_id]
            turn.background, turn.expect_exit = False, result.exit_code
            self._awaited.discard(command_id)
            self._idle_since = time.monotonic()

    def finish(self) -> None:
        """A foreground command with no result is left out: a replay could not know when to end it."""
        turns = [turn for name, turn in self._turns.items() if name not in self._awaited]
        size = self._size
        self.abandon()
        if turns:
            self._recording.size += size
            episode = Episode(id=self._info.id, template=self._info.template, turns=turns)
            self._recording.finished.append((episode, size))

    def abandon(self) -> None:
        self._recording.transcripts.discard(self)
        self._recording.size -= self._size
        self._size, self._turns, self._next = 0, {}, Turn(command="true")
        self._awaited, self._streamed = set(), None

    def _stop_thinking(self) -> None:
        now = time.monotonic()
        if not self._awaited:
            self._next.think = min(86400, round(self._next.think + now - self._idle_since, 3))
        self._idle_since, self._streamed = now, None

    def _fits(self, size: int) -> bool:
        if self not in self._recording.transcripts:
            return False
        if self._size + size > _EPISODE_BYTES or self._recording.size + size > _RECORDING_BYTES:
            self._recording.too_large += 1
            self.abandon()
            return False
        self._size += size
        self._recording.size += size
        return True
