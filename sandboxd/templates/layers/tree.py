"""A layer's files as a tree, and how overlayfs stacks such trees."""

import stat
from collections.abc import Iterator, Sequence
from typing import NamedTuple

Xattrs = tuple[tuple[bytes, bytes], ...]
#: Where a regular file's content is, in the terms of the writer that stored it.
Place = tuple[int, ...]
Parts = tuple[bytes, ...]


class Meta(NamedTuple):
    mode: int
    uid: int = 0
    gid: int = 0
    mtime_ns: int = 0
    xattrs: Xattrs = ()
    size: int = 0
    target: bytes = b""
    device: tuple[int, int] = (0, 0)


class File:
    """Anything but a folder. Hard links are one object. `origin` is the root of the stored layer with it."""

    __slots__ = ("meta", "origin", "place")

    def __init__(self, meta: Meta, place: Place = (), origin: "Folder | None" = None) -> None:
        self.meta, self.place, self.origin = meta, place, origin


class Folder:
    """An `opaque` folder hides the layers below. It holds no whiteouts, and its subfolders are opaque too."""

    def __init__(self, meta: Meta, opaque: bool = False) -> None:
        self.meta, self.opaque = meta, opaque
        self.children: dict[bytes, File | Folder] = {}


class Entry(NamedTuple):
    """One member of a tar. A hard link has a `link`, and its `file` means nothing."""

    path: bytes
    link: bytes | None
    file: File


#: A folder that a layer only implies, where no layer below has it.
PLAIN = Meta(stat.S_IFDIR | 0o755)
WHITEOUT = File(Meta(stat.S_IFCHR))


def look_up(stack: Sequence[Folder], name: bytes) -> File | list[Folder]:
    """In one folder of several layers, top first: a file, or the subfolders that merge. Empty if neither."""
    found: list[Folder] = []
    for folder in stack:
        child = folder.children.get(name)
        if isinstance(child, File):
            return found if found or child is WHITEOUT else child
        if child:
            found.append(child)
        if folder.opaque or (child and child.opaque):
            break
    return found


def find(roots: Sequence[Folder], parts: Sequence[bytes]) -> File | list[Folder]:
    """As `look_up`, for a path. No symbolic link is followed."""
    found: File | list[Folder] = list(roots)
    for name in parts:
        found = [] if isinstance(found, File) else look_up(found, name)
    return found


def walk(folder: Folder, above: Parts = ()) -> Iterator[tuple[Parts, Folder]]:
    """Each folder with its path, parents first."""
    pending = [(above, folder)]
    while pending:
        parts, folder = pending.pop()
        yield parts, folder
        pending += [
            ((*parts, name), child)
            for name, child in reversed(folder.children.items())
            if isinstance(child, Folder)
        ]


def paths_of_files(root: Folder) -> dict[File, list[Parts]]:
    paths: dict[File, list[Parts]] = {}
    for parts, folder in walk(root):
        for name, child in folder.children.items():
            if isinstance(child, File):
                paths.setdefault(child, []).append((*parts, name))
    return paths


def merge(lower: Folder, upper: Folder) -> None:
    """Change `lower` into one layer that does what the two did."""
    lower.meta = upper.meta
    for name, child in upper.children.items():
        old = lower.children.get(name)
        if isinstance(child, Folder):
            if child.opaque or not isinstance(old, Folder):
                old = Folder(child.meta, child.opaque or lower.opaque or old is not None)
                lower.children[name] = old
            merge(old, child)
        elif child is WHITEOUT and lower.opaque:
            lower.children.pop(name, None)
        else:
            lower.children[name] = child


def overlay_marks(folder: Folder, parent: Folder, namespace: bytes) -> Xattrs:
    """The extended attributes by which overlayfs knows how to treat a folder."""
    if folder.opaque:
        return () if parent.opaque else ((namespace + b".overlay.opaque", b"y"),)
    # Without an origin, overlayfs would list the whiteouts of a folder that no other layer has.
    return ((namespace + b".overlay.origin", b""),) if WHITEOUT in folder.children.values() else ()
