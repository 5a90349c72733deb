"""Writes an uncompressed EROFS image in one pass. Linux's fs/erofs/erofs_fs.h defines the format.

An inode may lie anywhere, and its number is its offset over 32. So a file's whole blocks are written as they
arrive, and its inode and last part share a block with those of its neighbours. Folders come last.
"""

import os
import stat
import struct
from collections import Counter
from collections.abc import Iterator

from sandboxd.templates.layers.tar import ACLS, PIECE, Pieces
from sandboxd.templates.layers.tree import PLAIN, File, Folder, Meta, Place, Xattrs, overlay_marks, walk

_BLOCK = 4096
_SLOT = 32
_MAGIC = 0xE0F5E1E2
_SUPERBLOCK_AT = 1024
_SUPERBLOCK = struct.Struct("<IIIBBHQQIIII16s64x")
# The superblock has only 16 bits for the root's number.
_ROOT_AT = _SUPERBLOCK_AT + _SUPERBLOCK.size
_INODE = struct.Struct("<HHHHQIIIIqII16x")
_LINKS_AT = 44
_EXTENDED, _TAIL_INLINE = 1, 2 << 1
_DIRENT = struct.Struct("<QHBx")
_XATTR_HEADER = 12
_XATTR_PREFIXES = {b"user.": 1, ACLS[0]: 2, ACLS[1]: 3, b"trusted.": 4, b"security.": 6}
_TYPES = {
    stat.S_IFREG: 1,
    stat.S_IFDIR: 2,
    stat.S_IFCHR: 3,
    stat.S_IFBLK: 4,
    stat.S_IFIFO: 5,
    stat.S_IFLNK: 7,
}
# More would pack tighter, and spread a folder's inodes over more blocks for the guest to read.
_OPEN_BLOCKS = 16


class ErofsWriter:
    """A file's place is the offsets of its inode, of its whole blocks, and of its inline tail or 0."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._end = _BLOCK
        #: The next free offset in each block that still takes inodes.
        self._open: list[int] = []
        self._inodes = 0

    def add(self, meta: Meta, content: Pieces) -> Place:
        xattrs = _encode_xattrs(meta.xattrs)
        place = self._allot(len(xattrs), meta.size)
        self._write(place, meta, xattrs, meta.size, content, 1)
        return place

    def finish(self, root: Folder, identity: bytes) -> int:
        """Returns the image's size. overlayfs tells layers apart by their `identity`, of 16 bytes."""
        folders = [folder for _, folder in walk(root)]
        parents, links = {root: root}, Counter[File]()
        places: dict[File | Folder, Place] = {}
        plans = []
        for folder in folders:
            parent, blocks = parents[folder], _share_out(sorted([b".", b"..", *folder.children]))
            size = _BLOCK * (len(blocks) - 1) + sum(_DIRENT.size + len(name) for name in blocks[-1])
            marks = overlay_marks(folder, parent, b"trusted")
            xattrs = b"" if folder is root else _encode_xattrs(folder.meta.xattrs + marks)
            places[folder] = self._allot(len(xattrs), size, root=folder is root)
            plans.append((folder, blocks, size, xattrs))
            for child in folder.children.values():
                if isinstance(child, Folder):
                    parents[child] = folder
                else:
                    links[child] += 1
        for file, count in links.items():
            target = file.meta.target
            places[file] = file.place or self.add(file.meta._replace(size=len(target)), [target])
            if count > 1:
                self._put(places[file][0] + _LINKS_AT, struct.pack("<I", count))
        for folder, blocks, size, xattrs in plans:
            nodes = folder.children | {b".": folder, b"..": parents[folder]}
            listing = b"".join(_encode_names(names, nodes, places).ljust(_BLOCK, b"\0") for names in blocks)
            count = sum(isinstance(node, Folder) for node in nodes.values())
            self._write(places[folder], folder.meta, xattrs, size, [listing[:size]], count)
        fields = (_MAGIC, 0, 0, 12, 0, _ROOT_AT // _SLOT, self._inodes, 0, 0, self._end // _BLOCK, 0, 0)
        self._put(_SUPERBLOCK_AT, _SUPERBLOCK.pack(*fields, identity))
        os.ftruncate(self._descriptor, self._end)
        return self._end

    def _allot(self, xattrs: int, size: int, *, root: bool = False) -> Place:
        head, tail = _INODE.size + xattrs, size % _BLOCK
        if head + tail > _BLOCK - root * _ROOT_AT:  # an inline tail must not cross a block's end
            tail = 0
        inode = _ROOT_AT if root else self._slots(head + tail)
        return inode, self._blocks(size - tail), inode + head if tail else 0

    def _blocks(self, size: int) -> int:
        start = self._end
        self._end += size + -size % _BLOCK
        return start if size else 0

    def _slots(self, size: int) -> int:
        size += -size % _SLOT
        for number, free in enumerate(self._open):
            if size <= -free % _BLOCK:
                self._open[number] += size
                return free
        if len(self._open) == _OPEN_BLOCKS:
            self._open.remove(min(self._open, key=lambda free: -free % _BLOCK))
        start = self._blocks(size)
        self._open.append(start + size)
        return start

    def _write(self, place: Place, meta: Meta, xattrs: bytes, size: int, content: Pieces, links: int) -> None:
        inode, at, inline = place
        major, minor = meta.device
        self._inodes += 1
        record = _INODE.pack(
            _EXTENDED | (_TAIL_INLINE if inline else 0),
            (len(xattrs) - _XATTR_HEADER) // 4 + 1 if xattrs else 0,
            meta.mode,
            0,
            size,
            at // _BLOCK or minor & 0xFF | major << 8 | minor >> 8 << 20,
            self._inodes,
            meta.uid,
            meta.gid,
            *divmod(meta.mtime_ns, 10**9),
            links,
        )
        record += xattrs
        end = at + size - (size % _BLOCK if inline else 0)
        for piece in content:
            whole = piece[: end - at]
            self._put(at, whole)
            at += len(whole)
            record += piece[len(whole) :]
        self._put(inode, record)

    def _put(self, offset: int, data: bytes | memoryview) -> None:
        while data:
            written = os.pwrite(self._descriptor, data, offset)
            offset, data = offset + written, data[written:]


def read_content(descriptor: int, file: File) -> Iterator[bytes]:
    _, start, inline = file.place
    tail = file.meta.size % _BLOCK if inline else 0
    end = start + file.meta.size - tail
    for at in range(start, end, PIECE):
        yield os.pread(descriptor, min(PIECE, end - at), at)
    yield os.pread(descriptor, tail, inline)


def empty_image() -> bytes:
    """An image with only a root, for a drive that has no layer yet."""
    with open(os.memfd_create("empty"), "rb") as file:
        ErofsWriter(file.fileno()).finish(Folder(PLAIN), bytes(16))
        return file.read()


def _share_out(names: list[bytes]) -> list[list[bytes]]:
    """A folder's names, block by block."""
    blocks: list[list[bytes]] = []
    room = 0
    for name in names:
        if (size := _DIRENT.size + len(name)) > room:
            blocks.append([])
            room = _BLOCK
        blocks[-1].append(name)
        room -= size
    return blocks


def _encode_names(
    names: list[bytes], nodes: dict[bytes, File | Folder], places: dict[File | Folder, Place]
) -> bytes:
    entries, at = [], _DIRENT.size * len(names)
    for name in names:
        node = nodes[name]
        entries.append(_DIRENT.pack(places[node][0] // _SLOT, at, _TYPES[stat.S_IFMT(node.meta.mode)]))
        at += len(name)
    return b"".join(entries + names)


def _encode_xattrs(xattrs: Xattrs) -> bytes:
    entries = []
    for name, value in xattrs:
        prefix = next(filter(name.startswith, _XATTR_PREFIXES))
        rest = name.removeprefix(prefix)
        entry = struct.pack("<BBH", len(rest), _XATTR_PREFIXES[prefix], len(value)) + rest + value
        entries.append(entry + bytes(-len(entry) % 4))
    return b"".join([bytes(_XATTR_HEADER), *entries]) if entries else b""
