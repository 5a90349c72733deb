"""Linux's inotify, which reports changes to files."""

import ctypes
import os
import struct
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

MODIFY, MOVED_FROM, MOVED_TO, DELETE, DELETE_SELF, MOVE_SELF = 0x2, 0x40, 0x80, 0x200, 0x400, 0x800
#: Events have been dropped.
OVERFLOW = 0x4000
_DONT_FOLLOW = 0x2000000
_HEADER = struct.Struct("iIII")
_libc = ctypes.CDLL(None, use_errno=True)


class Event(NamedTuple):
    """`name` is empty where the event is of the watched file itself. A move's two halves share a `cookie`."""

    watch: int
    mask: int
    cookie: int
    name: str


class Inotify:
    def __init__(self) -> None:
        self.descriptor = _checked(_libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC))

    def add(self, path: str, mask: int) -> int:
        """All the names of one file share a watch."""
        return _checked(_libc.inotify_add_watch(self.descriptor, os.fsencode(path), mask | _DONT_FOLLOW))

    def remove(self, watch: int) -> None:
        _libc.inotify_rm_watch(self.descriptor, watch)  # fails if the file's deletion has removed it

    def events(self) -> Iterator[Event]:
        """Those that are waiting."""
        with suppress(BlockingIOError):
            while data := os.read(self.descriptor, 1 << 16):
                end = 0
                while end < len(data):
                    watch, mask, cookie, length = _HEADER.unpack_from(data, end)
                    end += _HEADER.size + length
                    yield Event(watch, mask, cookie, os.fsdecode(data[end - length : end].rstrip(b"\0")))

    def close(self) -> None:
        os.close(self.descriptor)


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
