"""Reads a tar as it arrives: ustar, GNU and pax.

The standard library's reader takes several times as long to import and for each entry, and bounds no header.
"""

import hashlib
import os
import stat
import struct
from collections.abc import Iterable, Iterator

from sandboxd.templates.layers.limits import (
    LARGEST_HEADER,
    LARGEST_XATTRS,
    MOST_ENTRIES,
    Damaged,
    Refused,
    TooLarge,
    shown,
)
from sandboxd.templates.layers.tree import Meta, Xattrs

Pieces = Iterable[bytes | memoryview]
Records = list[tuple[bytes, bytes]]

PIECE = 1 << 18
_BLOCK = 512
_HEADER = struct.Struct("100s8s8s8s12s12s8sc100s6s66x8s8s155s12x")
_END = bytes(_BLOCK)
_KINDS = {
    **dict.fromkeys((b"0", b"\0", b"7", b"S"), stat.S_IFREG),
    b"1": 0,
    b"2": stat.S_IFLNK,
    b"3": stat.S_IFCHR,
    b"4": stat.S_IFBLK,
    b"5": stat.S_IFDIR,
    b"6": stat.S_IFIFO,
}
_LONG_NAMES = {b"L": b"path", b"K": b"linkpath"}
_XATTR = b"SCHILY.xattr."
_KEPT_XATTRS = (b"user.", b"trusted.", b"security.")
ACLS = (b"system.posix_acl_access", b"system.posix_acl_default")
# An image must not steer the overlay that it is mounted in, nor label itself.
_DROPPED_XATTRS = (b"trusted.overlay.", b"user.overlay.", b"security.selinux")
_LATEST = 1 << 62


class Stream:
    """A descriptor's bytes after `start`, hashed and counted."""

    def __init__(self, descriptor: int, start: bytes, most: int) -> None:
        self._descriptor, self.most = descriptor, most
        self._hash, self._count, self._buffer = hashlib.sha256(start), len(start), memoryview(start)

    def pieces(self, size: int) -> Iterator[memoryview]:
        while size:
            if not self._buffer and not self._fill():
                raise Damaged("the tar ends inside a file")
            piece, self._buffer = self._buffer[:size], self._buffer[size:]
            size -= len(piece)
            yield piece

    def take(self, size: int) -> bytes:
        """Fewer at the end."""
        data, self._buffer = bytes(self._buffer[:size]), self._buffer[size:]
        while len(data) < size and self._fill():
            more, self._buffer = self._buffer[: size - len(data)], self._buffer[size - len(data) :]
            data += more
        return data

    def digest(self) -> str:
        """Of everything, up to the end."""
        while self._fill():
            pass
        return "sha256:" + self._hash.hexdigest()

    def _fill(self) -> bool:
        self._buffer = memoryview(os.read(self._descriptor, PIECE))
        self._hash.update(self._buffer)
        self._count += len(self._buffer)
        if self._count > self.most:
            raise TooLarge
        return bool(self._buffer)


def members(stream: Stream) -> Iterator[tuple[bytes, bytes | None, Meta, Pieces]]:
    """Each one's path, hard link's target, metadata and content. Read the content before the next."""
    records: Records = []
    extended = total = count = 0
    while (header := stream.take(_BLOCK)) and header != _END:
        if (count := count + 1) > 3 * MOST_ENTRIES:
            raise Refused(f"has over {MOST_ENTRIES:,} entries")
        try:
            _check(header)
            kind, size = header[156:157], _number(header[124:136])
            if kind in b"xgLKV":
                if not 0 <= size <= LARGEST_HEADER - extended:
                    raise Refused(f"has an entry with over {LARGEST_HEADER >> 20} MiB of headers")
                data, extended = b"".join(stream.pieces(size)), extended + size
                if kind in _LONG_NAMES:
                    records.append((_LONG_NAMES[kind], _text(data)))
                elif kind == b"x":
                    records += _pax_records(data)
            else:
                path, link, meta, size, content = _member(stream, header, records)
                if (total := total + meta.size) > stream.most:  # a sparse file is larger than its tar
                    raise TooLarge
                yield path, link, meta, content
                records, extended = [], 0
        except (ValueError, KeyError):
            raise Damaged("a header of the tar is not valid") from None
        stream.take(-size % _BLOCK)  # some writers leave out the last padding
    if records:
        raise Damaged("the tar ends inside a header")
    if header and stream.take(_BLOCK).strip(b"\0"):
        raise Damaged("a header of the tar is blank")


def _member(stream: Stream, header: bytes, records: Records) -> tuple[bytes, bytes | None, Meta, int, Pieces]:
    name, mode, uid, gid, size, mtime, _, kind, link, magic, major, minor, prefix = _HEADER.unpack(header)
    pax, path = dict(records), _text(name)
    if magic == b"ustar\0" and prefix[0]:
        path = _text(prefix) + b"/" + path
    path = pax.get(b"GNU.sparse.name") or pax.get(b"path") or path
    if kind not in _KINDS:
        raise Refused(f"has an entry of the unknown type {shown(kind)}, at {shown(path)}")
    form = stat.S_IFDIR if kind == b"\0" and path.endswith(b"/") else _KINDS[kind]
    link = pax.get(b"linkpath") or _text(link)
    stored, real = 0, 0
    content: Pieces = ()
    if form == stat.S_IFREG:
        stored = int(pax.get(b"size") or _number(size))
        real, content = _content(stream, header, records, stored)
    meta = Meta(
        form | (0o777 if form == stat.S_IFLNK else _number(mode) & 0o7777),
        int(pax.get(b"uid") or _number(uid)),
        int(pax.get(b"gid") or _number(gid)),
        _nanoseconds(pax[b"mtime"]) if pax.get(b"mtime") else _number(mtime) * 10**9,
        _xattrs(pax, form, path) if pax else (),
        real,
        link if form == stat.S_IFLNK else b"",
        (_number(major), _number(minor)) if form in (stat.S_IFCHR, stat.S_IFBLK) else (0, 0),
    )
    if not (
        min(stored, real, meta.uid, meta.gid, *meta.device) >= 0
        and max(meta.uid, meta.gid) < 0xFFFFFFFF
        and abs(meta.mtime_ns) < _LATEST * 10**9
        and meta.device[0] < 1 << 12
        and meta.device[1] < 1 << 20
        and (form != stat.S_IFLNK or (0 < len(link) < 4096 and 0 not in link))
    ):
        raise Refused(f"has a size, owner, time, device or link that Linux cannot hold, at {shown(path)}")
    return path, None if form else link, meta, stored, content


def _content(stream: Stream, header: bytes, records: Records, stored: int) -> tuple[int, Pieces]:
    """A file's size and content. GNU tar has four ways to list a sparse file's offsets and lengths."""
    sparse = {key[11:]: value for key, value in records if key.startswith(b"GNU.sparse.")}
    if header[156:157] == b"S":
        size, table, more = _number(header[483:495]), bytearray(header[386:482]), header[482]
        while more:
            block = _map_block(stream, len(table))
            table += block[:504]
            more = block[504]
        numbers = [_number(bytes(table[at : at + 12])) for at in range(0, len(table), 12) if table[at]]
    elif not sparse:
        return stored, stream.pieces(stored)
    else:
        size = int(sparse.get(b"realsize") or sparse[b"size"])
        if sparse.get(b"major") == b"1":
            table = bytearray(_map_block(stream, 0))
            count, lines = 2 * int(table.partition(b"\n")[0]), table.count(b"\n")
            while lines <= count:
                table += (block := _map_block(stream, len(table)))
                lines += block.count(b"\n")
            numbers, stored = [int(line) for line in table.split(b"\n")[1 : count + 1]], stored - len(table)
        elif b"map" in sparse:
            numbers = [int(number) for number in sparse[b"map"].split(b",")]
        else:
            numbers = [
                int(it) for key, it in records if key in (b"GNU.sparse.offset", b"GNU.sparse.numbytes")
            ]
    runs = [*zip(numbers[::2], numbers[1::2], strict=True), (size, 0)]
    edges = [0, *(edge for offset, length in runs for edge in (offset, offset + length))]
    if edges != sorted(edges) or sum(numbers[1::2]) != stored:
        raise ValueError
    return size, _with_holes(stream, runs)


def _map_block(stream: Stream, so_far: int) -> bytes:
    if so_far >= LARGEST_HEADER:
        raise Refused(f"has an entry with over {LARGEST_HEADER >> 20} MiB of headers")
    return b"".join(stream.pieces(_BLOCK))


def _with_holes(stream: Stream, runs: list[tuple[int, int]]) -> Pieces:
    end = 0
    for offset, length in runs:
        for at in range(end, offset, PIECE):
            yield bytes(min(PIECE, offset - at))
        yield from stream.pieces(length)
        end = offset + length


def _check(header: bytes) -> None:
    if len(header) < _BLOCK:
        raise Damaged("the tar ends inside a header")
    claimed, unsigned = _number(header[148:156]), sum(header) - sum(header[148:156]) + 8 * ord(" ")
    if claimed != unsigned and claimed != unsigned - 256 * sum(byte > 127 for byte in header):
        raise ValueError


def _text(field: bytes) -> bytes:
    return field.partition(b"\0")[0]


def _number(field: bytes) -> int:
    if field[0] & 0x80:  # base 256, where the second bit is the sign
        value = int.from_bytes(field, "big", signed=True)
        return value if field[0] & 0x40 else value + (1 << 8 * len(field) - 1)
    return int(_text(field.strip(b" \0")) or b"0", 8)


def _nanoseconds(text: bytes) -> int:
    seconds, _, fraction = text.partition(b".")
    return int(seconds + fraction[:9].ljust(9, b"0"))


def _pax_records(data: bytes) -> Records:
    records, at = [], 0
    while at < len(data):
        space = data.index(b" ", at)
        end = at + int(data[at:space])
        key, equals, value = data[space + 1 : end - 1].partition(b"=")
        if end <= space or not equals or data[end - 1 : end] != b"\n":
            raise ValueError
        records.append((key, value))
        at = end
    return records


def _xattrs(pax: dict[bytes, bytes], form: int, path: bytes) -> Xattrs:
    """Those that Linux would let such a file have."""
    named = ((key.removeprefix(_XATTR), value) for key, value in pax.items() if key.startswith(_XATTR))
    kept = sorted(
        (name, value)
        for name, value in named
        if (name in ACLS or (name.startswith(_KEPT_XATTRS) and name not in _KEPT_XATTRS))
        and not name.startswith(_DROPPED_XATTRS)
        and (form in (stat.S_IFREG, stat.S_IFDIR) or not name.startswith((b"user.", b"system.")))
    )
    if sum(len(name) + len(value) + 8 for name, value in kept) > LARGEST_XATTRS or any(
        len(name) > 255 or 0 in name or len(value) > 0xFFFF for name, value in kept
    ):
        raise Refused(f"has extended attributes that are too large or badly named, at {shown(path)}")
    return tuple(kept)
