"""Writes a layer as a folder of the host, for bubblewrap.

Contents are first written under numbers, which takes no privilege and no name from the image. `arrange` then
moves them into a tree. It only ever makes new names in folders that it has made, so it follows no link.
"""

import errno
import os
import stat
import struct
from collections.abc import Iterator

from sandboxd.templates.layers.form import FILES, SPARE
from sandboxd.templates.layers.limits import Refused, shown
from sandboxd.templates.layers.tar import ACLS, PIECE, Pieces
from sandboxd.templates.layers.tree import (
    WHITEOUT,
    File,
    Folder,
    Meta,
    Parts,
    Place,
    Xattrs,
    overlay_marks,
    paths_of_files,
    walk,
)

_BLOCK = 4096
# As in backends/bubblewrap/ids.py, which is slow to import.
_ID_COUNT = 65536
_NOBODY = 65534
_ACL_ENTRY = struct.Struct("<HHI")
_ACL_NAMED = (2, 8)
_SPARE = SPARE.encode()


class FolderWriter:
    """A file's place is its number."""

    def __init__(self, spare: int) -> None:
        self._spare = spare
        self._count = self._size = 0

    def add(self, meta: Meta, content: Pieces) -> Place:
        self._count += 1
        self._size += meta.size + -meta.size % _BLOCK
        _write(b"%d" % self._count, content, self._spare)
        return (self._count,)

    def finish(self, root: Folder, identity: bytes) -> int:
        return self._size + _BLOCK * sum(1 for _ in walk(root))


class FolderReader:
    def __init__(self, layer: str, root: Folder) -> None:
        self._layer, self._root = os.fsencode(layer), root
        self._paths: dict[File, list[Parts]] = {}

    def __call__(self, file: File) -> Iterator[bytes]:
        if not os.path.exists(path := b"%s/%s/%d" % (self._layer, _SPARE, file.place[0])):
            self._paths = self._paths or paths_of_files(self._root)
            path = b"/".join((self._layer, FILES.encode(), *self._paths[file][0]))
        return _read(path)


def arrange(root: Folder, first_id: int | None, *, keep_unused: bool) -> None:
    """Make `FILES` from `SPARE`, both in the current folder."""
    made: dict[File, bytes] = {}
    folders, closed, kept = [], set[Folder](), set[bytes]()
    namespace = b"user" if first_id is None else b"trusted"
    os.mkdir(FILES, 0o700)
    for parts, folder in walk(root):
        here = b"/".join((FILES.encode(), *parts))
        folders.append((here, folder))
        shut = folder in closed or not folder.meta.mode & stat.S_IXUSR
        for name, child in folder.children.items():
            path = here + b"/" + name
            if isinstance(child, Folder):
                os.mkdir(path, 0o700)
                for key, value in overlay_marks(child, folder, namespace):
                    os.setxattr(path, key, value)
                if shut:
                    closed.add(child)
            elif child is WHITEOUT:
                os.mknod(path, stat.S_IFCHR)
            elif child in made:
                _link(made[child], path)
            else:
                made[child] = path
                if child.place and first_id is None and (shut or not child.meta.mode & stat.S_IRUSR):
                    # An ordinary user could not read it back for a merge.
                    kept.add(number := b"%d" % child.place[0])
                    _write(path, _read(_SPARE + b"/" + number), None)
                else:
                    _make(path, child, first_id)
                _set_meta(path, child.meta, first_id)
    for path, folder in reversed(folders):
        _set_meta(path, folder.meta, first_id)
    for name in () if keep_unused else set(os.listdir(_SPARE)) - kept:
        os.unlink(_SPARE + b"/" + name)
    if not os.listdir(_SPARE):
        os.rmdir(_SPARE)


def _make(path: bytes, file: File, first_id: int | None) -> None:
    kind = stat.S_IFMT(file.meta.mode)
    if kind == stat.S_IFREG:
        os.rename(b"%s/%d" % (_SPARE, file.place[0]), path)
    elif kind == stat.S_IFLNK:
        os.symlink(file.meta.target, path)
    elif kind == stat.S_IFIFO:
        os.mkfifo(path)
    else:
        # Only root makes devices. No sandbox could open one anyway.
        os.mknod(path, stat.S_IFREG if first_id is None else kind, os.makedev(*file.meta.device))


def _link(first: bytes, path: bytes) -> None:
    try:
        os.link(first, path, follow_symlinks=False)
    except OSError as error:
        if error.errno != errno.EMLINK:
            raise
        raise Refused(f"has more hard links than the store's file system takes, at {_shown(path)}") from None


def _set_meta(path: bytes, meta: Meta, first_id: int | None) -> None:
    if first_id is not None:
        os.lchown(path, _host_id(meta.uid, first_id), _host_id(meta.gid, first_id))
    for name, value in _host_xattrs(meta.xattrs, first_id) if meta.xattrs else ():
        try:
            os.setxattr(path, name, value, follow_symlinks=False)
        except OSError as error:
            # ext4 says "no space" of attributes that need more than a block.
            if error.errno == errno.ENOSPC and not os.statvfs(".").f_bavail:
                raise
            if error.errno != errno.ENOTSUP:
                text = f"has the attribute {shown(name)}, which the store's file system does not take"
                raise Refused(f"{text}, at {_shown(path)}") from None
    if not meta.target:
        # On the host, a set-user-id file would be a way to gain rights.
        os.chmod(path, meta.mode & (0o7777 if stat.S_ISDIR(meta.mode) else 0o1777))
    os.utime(path, ns=(meta.mtime_ns, meta.mtime_ns), follow_symlinks=False)


def _host_id(number: int, first_id: int) -> int:
    return first_id + (number if number < _ID_COUNT else _NOBODY)


def _host_xattrs(xattrs: Xattrs, first_id: int | None) -> Iterator[tuple[bytes, bytes]]:
    """Capabilities and the like would count on the host, so they are left out."""
    for name, value in xattrs:
        if name.startswith(b"user."):
            yield name, value
        elif name in ACLS and first_id is not None and len(value) % _ACL_ENTRY.size == 4:
            entries = (
                _ACL_ENTRY.pack(tag, rights, _host_id(who, first_id) if tag in _ACL_NAMED else who)
                for tag, rights, who in _ACL_ENTRY.iter_unpack(value[4:])
            )
            yield name, value[:4] + b"".join(entries)


def _write(path: bytes, content: Pieces, folder: int | None) -> None:
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=folder)
    try:
        for piece in content:
            while piece:
                piece = piece[os.write(descriptor, piece) :]
    finally:
        os.close(descriptor)


def _read(path: bytes) -> Iterator[bytes]:
    with open(path, "rb", buffering=0) as file:
        while piece := file.read(PIECE):
            yield piece


def _shown(path: bytes) -> str:
    return shown(path.partition(b"/")[2])
