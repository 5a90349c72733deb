"""Calls on a sandbox's files other than their contents. The agent's tools make them, as root."""

import asyncio
import errno
import os
from collections import deque
from collections.abc import Awaitable, Callable, Mapping
from contextlib import closing, suppress

from sandboxd.errors import Conflict, FileError, FileNotFound, InvalidRequest, LimitExceeded, SandboxdError
from sandboxd.guestlink.records import CaughtUp, End, Record, RecordDecoder
from sandboxd.guestlink.wire import MAX_PATH, Garbage
from sandboxd.model.files import Change, Entry
from sandboxd.model.units import MIB
from sandboxd.streams import Stream

# Of one listing, or of the changes that one call collects. It holds about 200,000 entries.
_MOST_OUTPUT = 24 * MIB


class GuestFiles:
    def __init__(self, start_tool: Callable[[list[str]], Awaitable[Stream]]) -> None:
        self._start_tool = start_tool

    async def stat(self, path: str) -> Entry:
        return await self._one("stat", path)

    async def entries(self, path: str, depth: int) -> list[Entry]:
        return await self._all("list", path, str(depth))

    async def make_folder(self, path: str, owner: str) -> Entry:
        return await self._one("make-folder", path, owner)

    async def move(self, source: str, target: str, owner: str) -> Entry:
        return await self._one("move", source, _checked(target), owner)

    async def remove(self, path: str) -> None:
        await self._all("remove", path)

    async def set_attributes(self, path: str, attributes: Mapping[str, str]) -> Entry:
        return await self._one("set-attributes", path, *(it for pair in attributes.items() for it in pair))

    async def watch(self, path: str, recursive: bool) -> "FolderWatch":
        tool = await self._start("watch", path, str(int(recursive)))
        try:
            await tool.next()
        except BaseException:
            tool.stream.close()
            raise
        return FolderWatch(tool)

    async def _start(self, verb: str, path: str, *more: str) -> "_Tool":
        return _Tool(await self._start_tool([f"--{verb}", _checked(path), *more]), verb, path)

    async def _all(self, verb: str, path: str, *more: str) -> list[Entry]:
        tool, entries = await self._start(verb, path, *more), []
        with closing(tool.stream):
            while isinstance(record := await tool.next(), Entry):
                entries.append(record)
        return entries

    async def _one(self, verb: str, path: str, *more: str) -> Entry:
        for entry in await self._all(verb, path, *more):
            return entry
        raise FileNotFound(f"the sandbox has no file {path!r}")


class _Tool:
    def __init__(self, stream: Stream, verb: str, path: str) -> None:
        self.stream = stream
        self.records: deque[Record] = deque()
        self.output_size = 0
        self._verb, self._path = verb, path
        self._decoder = RecordDecoder()

    async def next(self) -> Record:
        """Raises the tool's failure. It may be cancelled and called again."""
        while not self.records:
            try:
                if not (piece := await self.stream.read()):
                    raise Garbage("too little")
                self.records += self._decoder.feed(piece)
            except (Garbage, OSError):
                raise self._failure("the agent's tool was killed") from None
            self.output_size += len(piece)
            if self.output_size > _MOST_OUTPUT:
                raise LimitExceeded(f"there is too much to tell of {self._path!r}", "ask for less depth")
        if isinstance(end := self.records[0], End) and end.errno:
            raise self._refusal(end.errno)
        return self.records.popleft()

    def _refusal(self, number: int) -> SandboxdError:
        if number == errno.ENOENT or (number == errno.ENOTDIR and self._verb == "stat"):
            return FileNotFound(f"the sandbox has no file {self._path!r}")
        if number == errno.EEXIST and self._verb == "make-folder":
            return Conflict(f"the directory {self._path!r} exists")
        if number == errno.ESRCH:
            return InvalidRequest("the sandbox has no such user", "name one from its /etc/passwd")
        if number == errno.EOVERFLOW and self._verb == "watch":
            return self._failure("changes came faster than they were collected, and some are lost")
        return self._failure(os.strerror(number).lower())

    def _failure(self, cause: str) -> FileError:
        verb = {"set-attributes": "set attributes of", "make-folder": "make"}.get(self._verb, self._verb)
        return FileError(f"cannot {verb} {self._path!r}: {cause}")


class FolderWatch:
    """Changes wait in the sandbox until they are asked for."""

    def __init__(self, tool: _Tool) -> None:
        self._tool = tool
        self._turn = asyncio.Lock()
        self._collected: list[Change] = []

    async def next(self) -> Change:
        self._tool.output_size = 0
        if not isinstance(record := await self._tool.next(), Change):
            raise FileError("the watch has ended")
        return record

    async def so_far(self) -> list[Change]:
        # A caller that hangs up leaves its changes for the next. Half a question would never be answered.
        await asyncio.shield(self._catch_up())
        collected, self._collected, self._tool.output_size = self._collected, [], 0
        return collected

    async def _catch_up(self) -> None:
        async with self._turn:
            with suppress(OSError):  # the tool has ended, and its last record says why
                await self._tool.stream.write(b"?")
            while not isinstance(record := await self._tool.next(), CaughtUp):
                if isinstance(record, Change):
                    self._collected.append(record)

    def close(self) -> None:
        self._tool.stream.close()


def _checked(path: str) -> str:
    if not path.startswith("/") or len(path.encode(errors="replace")) > MAX_PATH:
        raise InvalidRequest(f"a path must be absolute, and of at most {MAX_PATH} bytes")
    return path
