"""A container's output on disk, in numbered files of which the last two are kept."""

import asyncio
import os
import struct
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from sandboxd.host.files import names_in, own_folder, remove_tree
from sandboxd.model.command import Output
from sandboxd.model.units import KIB

# The time, the run, the offsets in that run's stdout and stderr after this entry, and the sizes of both.
# The container's record has the version.
_HEAD = struct.Struct("<dIQQII")
_BATCH = 128 * KIB


class Entry(NamedTuple):
    time: float
    stdout: bytes
    stderr: bytes


@dataclass(eq=False)
class Cursor:
    file: int
    offset: int
    #: Whether the container must wait for this reader. Any other misses what is dropped before it.
    lossless: bool


class Log:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._file = max(map(int, filter(str.isdigit, names_in(folder))), default=0)
        self._size = 0
        #: The run of the last entry, and its offsets.
        self._last = (0, 0, 0)
        self._cursors: set[Cursor] = set()
        self._moved = asyncio.Event()
        self._discarded = False
        with suppress(FileNotFoundError):
            self._find_end()

    @property
    def has_readers(self) -> bool:
        return bool(self._cursors)

    @property
    def end(self) -> tuple[int, int]:
        """A file, and an offset in it."""
        return self._file, self._size

    def offsets(self, run: int) -> tuple[int, int]:
        """Where to go on reading that run's output."""
        return self._last[1:] if self._last[0] == run else (0, 0)

    async def append(self, run: int, piece: Output, limit: int) -> None:
        file, size = self._file, self._size
        if size >= limit // 2:
            while any(it.lossless and it.file < self._file for it in self._cursors):
                await self._next_move()
            self._path(file - 1).unlink(missing_ok=True)
            file, size = file + 1, 0
        last = run, piece.stdout_offset, piece.stderr_offset
        head = _HEAD.pack(time.time(), *last, len(piece.stdout), len(piece.stderr))
        if not size:
            own_folder(self._folder)
        with self._path(file).open("ab") as out:
            size += out.write(head + piece.stdout + piece.stderr)
        self._file, self._size, self._last = file, size, last

    @contextmanager
    def reading(self, *, from_start: bool, lossless: bool = False) -> Iterator[Cursor]:
        cursor = Cursor(*((0, 0) if from_start else self.end), lossless)
        self._cursors.add(cursor)
        try:
            yield cursor
        finally:
            self._cursors.remove(cursor)
            self._moved.set()
            if self._discarded:
                self.discard()

    def read(self, cursor: Cursor) -> list[Entry]:
        """The next entries. Empty at the end."""
        if cursor.file < self._file - 1:
            cursor.file, cursor.offset = self._file - 1, 0
        entries: list[Entry] = []
        while not entries and (cursor.file, cursor.offset) < self.end:
            with self._path(cursor.file).open("rb") as file:
                file.seek(cursor.offset)
                while file.tell() - cursor.offset < _BATCH and (head := file.read(_HEAD.size)):
                    moment, *_, out, err = _HEAD.unpack(head)
                    entries.append(Entry(moment, file.read(out), file.read(err)))
                if not entries and cursor.file == self._file:
                    raise OSError("the container's log has been cut short")
                cursor.file, cursor.offset = (cursor.file, file.tell()) if entries else (cursor.file + 1, 0)
        self._moved.set()
        return entries

    async def heard(self) -> None:
        """Wait until the lossless readers have gone."""
        while any(it.lossless for it in self._cursors):
            await self._next_move()

    def discard(self) -> None:
        """Once its readers have finished."""
        self._discarded = True
        if not self._cursors:
            remove_tree(self._folder)

    async def _next_move(self) -> None:
        self._moved.clear()
        await self._moved.wait()

    def _path(self, number: int) -> Path:
        return self._folder / str(number)

    def _find_end(self) -> None:
        """An earlier daemon may have died in the middle of an entry, which the agent then still has."""
        with self._path(self._file).open("r+b") as file:
            whole = os.fstat(file.fileno()).st_size
            while len(head := file.read(_HEAD.size)) == _HEAD.size:
                _, run, out_offset, err_offset, out, err = _HEAD.unpack(head)
                if (end := file.seek(out + err, os.SEEK_CUR)) > whole:
                    break
                self._size, self._last = end, (run, out_offset, err_offset)
            file.truncate(self._size)
        if not self._size and self._file:
            self._path(self._file).unlink()
            self._file -= 1
            self._find_end()
