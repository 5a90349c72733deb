"""What a tar's entries do to the layers below them, by the rules of the OCI image format."""

import stat
from collections.abc import Sequence
from typing import Any

from sandboxd.templates.layers.assumptions import EXISTS, IS_PLAIN, Assumptions
from sandboxd.templates.layers.limits import (
    LONGEST_NAME,
    LONGEST_PATH,
    MOST_DEPTH,
    MOST_ENTRIES,
    Misplaced,
    Refused,
    shown,
)
from sandboxd.templates.layers.tree import (
    PLAIN,
    WHITEOUT,
    Entry,
    File,
    Folder,
    Meta,
    Parts,
    find,
    look_up,
    paths_of_files,
)

_MOST_LINKS = 40
_WHITEOUT = b".wh."
_OPAQUE = b".wh..wh..opq"
_OUTSIDE = "points outside its root"
_TOO_LONG = f"has a path of over {LONGEST_PATH} bytes or {MOST_DEPTH} parts"


class _Anything(dict[bytes, File | Folder]):
    def get(self, *_: Any) -> Folder:
        return UNKNOWN


#: Stands for layers that are not known yet: it has a folder of every name.
UNKNOWN = Folder(PLAIN)
UNKNOWN.children = _Anything()


def _split(path: bytes) -> list[bytes]:
    parts: list[bytes] = []
    for part in path.split(b"/"):
        if part == b"..":
            if not parts:
                raise Refused(_OUTSIDE)
            parts.pop()
        elif part and part != b".":
            if len(part) > LONGEST_NAME or 0 in part:
                raise Refused(f"has a name with a zero byte, or of over {LONGEST_NAME} bytes")
            parts.append(part)
    return parts


class Applier:
    """Builds `root`, which over the layers `below` (top first) shows what unpacking the entries would."""

    def __init__(self, below: Sequence[Folder]) -> None:
        self.root = Folder(PLAIN)
        self._roots = [self.root, *below]
        self._assumed: dict[Parts, int] = {}
        self._implied: dict[Folder, Parts] = {}
        #: Names that are in the tree though no entry put them there. A whiteout still removes them.
        self._borrowed: set[tuple[Folder, bytes]] = set()
        self._lower_paths: dict[Folder, dict[File, list[Parts]]] = {}
        self._count = 0
        self._mtime_ns = 0

    def assumptions(self) -> Assumptions:
        return self._assumed | {parts: self._assumed[parts] | IS_PLAIN for parts in self._implied.values()}

    def add(self, entry: Entry) -> None:
        try:
            self._add(entry)
        except Refused as error:
            link = entry.link or entry.file.meta.target
            where = shown(entry.path) + (f" -> {shown(link)}" if link else "")
            raise type(error)(f"{error}, at {where}") from None

    def _add(self, entry: Entry) -> None:
        meta, parts = entry.file.meta, _split(entry.path)
        self._mtime_ns = meta.mtime_ns
        if not parts:
            if not stat.S_ISDIR(meta.mode):
                raise Refused("has a root that is no folder")
            self.root.meta = meta
            return
        name = parts.pop()
        if name.startswith(_WHITEOUT):
            self._white_out(parts, name)
            return
        file = entry.file if entry.link is None else self._link_target(_split(entry.link))
        if (real := self._resolve(parts, must_exist=False)) is None:
            raise Misplaced("puts a file inside something that is no folder")
        if len(real) >= MOST_DEPTH or sum(map(len, real)) + len(real) + len(name) > LONGEST_PATH:
            raise Refused(_TOO_LONG)
        self._put(self._make(real, own=True), name, file)

    def _put(self, folder: Folder, name: bytes, file: File) -> None:
        self._borrowed.discard((folder, name))
        meta, old = file.meta, folder.children.get(name)
        if stat.S_ISDIR(meta.mode):
            if isinstance(old, Folder):
                old.meta = meta
                self._implied.pop(old, None)
            else:
                folder.children[name] = Folder(meta, folder.opaque or old is not None)
        elif stat.S_ISCHR(meta.mode) and meta.device == (0, 0):  # overlayfs can show no such device
            _remove(folder, name)
        else:
            folder.children[name] = file

    def _resolve(self, parts: list[bytes], *, must_exist: bool) -> Sequence[bytes] | None:
        """A folder's path without symbolic links. None if it cannot be one, or must exist and does not."""
        if self._own_folder(parts):
            return parts
        trail, links = [self._roots], 0
        real: list[bytes] = []
        pending = [(part, False) for part in reversed(parts)]
        while pending:
            part, linked = pending.pop()
            if part == b"..":
                if not real:
                    raise Misplaced(_OUTSIDE)
                del trail[-1], real[-1]
            elif part and part != b".":
                found = look_up(trail[-1], part)
                if isinstance(found, File):
                    if not (target := found.meta.target):
                        return None
                    if (links := links + 1) > _MOST_LINKS:
                        raise Misplaced(_OUTSIDE)
                    if target.startswith(b"/"):
                        del trail[1:], real[:]
                    pending += [(step, True) for step in reversed(target.split(b"/"))]
                    continue
                if linked and not found:  # a layer may leave out parents, but not those that a link leads to
                    raise Misplaced(_OUTSIDE)
                if must_exist and not found:
                    return None
                trail.append(found)
                real.append(part)
                if len(real) > MOST_DEPTH or len(part) > LONGEST_NAME:
                    raise Refused(_TOO_LONG)
                if found and found[0] is UNKNOWN:
                    path = tuple(real)
                    self._assumed[path] = self._assumed.get(path, 0) | (EXISTS if linked or must_exist else 0)
        return real

    def _own_folder(self, parts: Sequence[bytes]) -> Folder | None:
        folder = self.root
        for name in parts:
            if not isinstance(child := folder.children.get(name), Folder):
                return None
            folder = child
        return folder

    def _make(self, real: Sequence[bytes], *, own: bool) -> Folder:
        """As `mkdir -p`. A folder that the layers below have keeps its metadata."""
        if not self._borrowed and (known := self._own_folder(real)):
            return known
        folder, stack = self.root, self._roots
        for depth, name in enumerate(real, 1):
            found, child = look_up(stack, name), folder.children.get(name)
            assert not isinstance(found, File)
            stack = found
            if not isinstance(child, Folder):
                child = Folder(self._implied_meta(stack), folder.opaque or child is not None)
                if stack and stack[0] is UNKNOWN:
                    self._implied[child] = tuple(real[:depth])
                folder.children[name], stack = child, [child, *stack]
                self._borrowed.add((folder, name))
            if own:
                self._borrowed.discard((folder, name))
            folder = child
        return folder

    def _implied_meta(self, below: Sequence[Folder]) -> Meta:
        self._count += 1
        if self._count > MOST_ENTRIES:
            raise Refused(f"implies over {MOST_ENTRIES:,} folders")
        known = below and below[0] is not UNKNOWN
        return below[0].meta if known else PLAIN._replace(mtime_ns=self._mtime_ns)

    def _white_out(self, parts: list[bytes], marker: bytes) -> None:
        """A whiteout removes only what the layers below put there."""
        name = marker.removeprefix(_WHITEOUT)
        if name in (b"", b".", b".."):
            raise Refused(_OUTSIDE)
        if (real := self._resolve(parts, must_exist=True)) is None:
            return
        if marker == _OPAQUE:
            self._make_opaque(self._make(real, own=False))
        elif find(self._roots, [*real, name]):
            folder = self._make(real, own=False)
            if name not in folder.children or (folder, name) in self._borrowed:
                self._borrowed.discard((folder, name))
                _remove(folder, name)
            elif isinstance(child := folder.children[name], Folder):
                self._make_opaque(child)

    def _make_opaque(self, folder: Folder) -> None:
        if folder.opaque:
            return
        folder.opaque = True
        for name, child in list(folder.children.items()):
            if child is WHITEOUT or (folder, name) in self._borrowed:
                self._borrowed.discard((folder, name))
                del folder.children[name]
            elif isinstance(child, Folder):
                self._make_opaque(child)

    def _link_target(self, parts: list[bytes]) -> File:
        real = self._resolve(parts[:-1], must_exist=True)
        file = find(self._roots, [*real, parts[-1]]) if parts and real is not None else None
        if not isinstance(file, File):
            raise Misplaced("has a hard link to no file")
        if file.origin and file.origin in self._roots:
            self._copy_up(file, file.origin)
        return file

    def _copy_up(self, file: File, origin: Folder) -> None:
        """A hard link cannot cross layers, so every name that the file still has comes into this one."""
        if origin not in self._lower_paths:
            self._lower_paths[origin] = paths_of_files(origin)
        for path in self._lower_paths[origin].pop(file, ()):
            if find(self._roots, path) is file:
                folder = self._make(path[:-1], own=False)
                folder.children[path[-1]] = file
                self._borrowed.add((folder, path[-1]))


def _remove(folder: Folder, name: bytes) -> None:
    if folder.opaque:
        folder.children.pop(name, None)
    else:
        folder.children[name] = WHITEOUT
