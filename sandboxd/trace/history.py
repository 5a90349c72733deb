"""Past operations, on disk and within a size. The oldest file goes first.

A file is named after the millisecond at which it was begun, and is a series of frames. A frame is `_HEADER`
and a zlib stream of a MessagePack array of `Operation`. Readers skip torn frames and other versions.
"""

import asyncio
import struct
import time
import zlib
from collections import deque
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import msgspec

from sandboxd.background import Background
from sandboxd.host import journal
from sandboxd.model.diagnosis import Operation
from sandboxd.model.units import MIB

_MAGIC = b"SBH1"
# magic with the version, bytes that follow, operations, earliest start, latest end
_HEADER = struct.Struct("<4sIIdd")
_FLUSH_SECONDS = 1.0
# A frame is small enough to decode on the event loop between two requests.
_FRAME_OPERATIONS = 256
# Operations that may wait for a slow disk.
_BACKLOG = 100_000
_LARGEST_FILE = 4 * MIB
_encoder = msgspec.msgpack.Encoder()
_decoder = msgspec.msgpack.Decoder(list[Operation])


@dataclass(frozen=True, slots=True)
class Frame:
    path: Path
    offset: int
    size: int
    count: int


class History:
    def __init__(self, folder: Path, size: int) -> None:
        self.size = size
        #: Operations that never reached the disk.
        self.dropped = 0
        self._folder = folder
        self._pending: list[Operation] = []
        self._lock = asyncio.Lock()
        self._timer: asyncio.TimerHandle | None = None
        self._flushes = Background()
        self._failing = False
        # Every file with its size, oldest first. A daemon appends only to files that it began.
        self._files: deque[tuple[Path, int]] | None = None
        self._total = 0
        self._appendable = False

    def add(self, operation: Operation) -> None:
        if len(self._pending) >= _BACKLOG:
            self.dropped += 1
            return
        self._pending.append(operation)
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(_FLUSH_SECONDS, self._start_flush)

    def _start_flush(self) -> asyncio.Task[None]:
        return self._flushes.start(self._flush())

    async def flush(self) -> None:
        # A query that is cancelled must not leave a write half done.
        await asyncio.wait([self._start_flush()])

    async def _flush(self) -> None:
        async with self._lock:
            if self._timer:
                self._timer.cancel()
            pending, self._pending, self._timer = self._pending, [], None
            if not pending:
                return
            try:
                await asyncio.to_thread(self._write, pending)
                self._failing = False
            except OSError as error:
                self.dropped += len(pending)
                self._files = None
                if not self._failing:
                    journal.log("warning", "history_failed", f"cannot write to {self._folder}: {error}")
                self._failing = True

    def _write(self, operations: Sequence[Operation]) -> None:
        if self._files is None:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._files = deque((path, path.stat().st_size) for path in self._paths())
            self._total = sum(size for _, size in self._files)
            self._appendable = False
        files = self._files
        for first in range(0, len(operations), _FRAME_OPERATIONS):
            frame = _frame(operations[first : first + _FRAME_OPERATIONS])
            if not (self._appendable and files and files[-1][1] < min(self.size // 8, _LARGEST_FILE)):
                # The clock may have been set back, and names keep the order.
                number = max(time.time_ns() // 10**6, int(files[-1][0].stem) + 1 if files else 0)
                files.append((self._folder / f"{number:015}.history", 0))
                self._appendable = True
            path, size = files[-1]
            with path.open("ab") as file:
                file.write(frame)
            files[-1] = path, size + len(frame)
            self._total += len(frame)
            while self._total > self.size:
                path, size = files.popleft()
                path.unlink(missing_ok=True)
                self._total -= size

    def _paths(self) -> list[Path]:
        return sorted(self._folder.glob("[0-9]" * 15 + ".history"))

    async def frames(self, since: float, until: float) -> list[Frame]:
        """The frames that may hold operations which ran between the two moments, oldest first."""
        await self.flush()
        return await asyncio.to_thread(
            lambda: [frame for path in self._paths() for frame in _frames_of(path, since, until)]
        )

    async def read(
        self, frames: Sequence[Frame], words: Sequence[str] = ()
    ) -> AsyncIterator[list[Operation]]:
        """Each frame's operations. Frames that lack one of `words` are passed over undecoded."""
        payloads = _payloads(frames, [word.encode(errors="replace") for word in words])
        while batch := await asyncio.to_thread(lambda: list(islice(payloads, 32))):
            for payload in batch:
                try:
                    operations = _decoder.decode(payload)
                except msgspec.DecodeError:
                    continue
                yield operations
                await asyncio.sleep(0)


def _frame(operations: Sequence[Operation]) -> bytes:
    payload = zlib.compress(_encoder.encode(operations), 1)
    start = min(operation.start for operation in operations)
    end = max(operation.start + operation.duration for operation in operations)
    return _HEADER.pack(_MAGIC, len(payload), len(operations), start, end) + payload


def _frames_of(path: Path, since: float, until: float) -> Iterator[Frame]:
    # The file may be deleted at any moment, as the oldest.
    with suppress(OSError), path.open("rb") as file:
        if path.stat().st_mtime + _FLUSH_SECONDS < since:
            return
        while len(header := file.read(_HEADER.size)) == _HEADER.size:
            magic, size, count, start, end = _HEADER.unpack(header)
            if magic != _MAGIC:
                return
            if start <= until and end >= since:
                yield Frame(path, file.tell(), size, count)
            file.seek(size, 1)


def _payloads(frames: Sequence[Frame], words: Sequence[bytes]) -> Iterator[bytes]:
    for frame in frames:
        try:
            with frame.path.open("rb") as file:
                file.seek(frame.offset)
                payload = zlib.decompress(file.read(frame.size))
        except (OSError, zlib.error):
            continue
        if all(word in payload for word in words):
            yield payload
