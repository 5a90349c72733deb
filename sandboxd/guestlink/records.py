"""The output of the agent's tools for files. guest/entries.c writes it."""

import struct
from contextlib import suppress
from dataclasses import dataclass

from sandboxd.guestlink.wire import Garbage
from sandboxd.model.files import Change, ChangeKind, Entry

HEADER = struct.Struct("<6IQqI")
_LONGEST_STRINGS = 256 << 10
_END, _ENTRY, _CAUGHT_UP = range(3)
_CHANGES: dict[int, ChangeKind] = {3: "created", 4: "written", 5: "removed", 6: "renamed", 7: "attributes"}


@dataclass(frozen=True)
class End:
    errno: int


class CaughtUp:
    """A watch has told of everything that happened before it was asked."""


Record = End | CaughtUp | Entry | Change


class RecordDecoder:
    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes) -> list[Record]:
        buffer, records = self._buffer, []
        buffer += data
        while len(buffer) >= HEADER.size:
            size, *numbers = HEADER.unpack_from(buffer)
            if size > _LONGEST_STRINGS:
                raise Garbage("too long a record")
            if len(buffer) < HEADER.size + size:
                break
            records.append(
                _decode(numbers, bytes(buffer[HEADER.size : HEADER.size + size]).split(b"\0")[:-1])
            )
            del buffer[: HEADER.size + size]
        return records


def _decode(numbers: list[int], strings: list[bytes]) -> Record:
    kind, mode, target_mode, uid, gid, size, seconds, nanoseconds = numbers
    if kind == _END:
        return End(min(mode, 4095))
    if kind == _CAUGHT_UP:
        return CaughtUp()
    if not mode and kind in _CHANGES and strings:
        return Change(_CHANGES[kind], strings[0].decode(errors="replace"), None)
    if len(strings) < 5 or (kind != _ENTRY and kind not in _CHANGES):
        raise Garbage("a record of no known kind")
    path, owner, group, link, target = (it.decode(errors="replace") for it in strings[:5])
    attributes = {}
    for name, value in zip(strings[5::2], strings[6::2], strict=False):
        with suppress(UnicodeError):
            attributes[name.decode()] = value.decode()
    entry = Entry(
        path=path,
        mode=mode & 0xFFFF,
        size=size,
        modified_ns=seconds * 10**9 + nanoseconds,
        uid=uid,
        gid=gid,
        owner=owner or str(uid),
        group=group or str(gid),
        link=link,
        target=target,
        target_mode=target_mode & 0xFFFF,
        attributes=attributes,
    )
    return entry if kind == _ENTRY else Change(_CHANGES[kind], path, entry)
