"""A program that refuses image layers that point outside their root. Its arguments are the layers, in order.

umoci would keep such entries inside the root without a word. This runs apart from the daemon, since reading
a large image takes seconds of CPU, and so imports only the standard library.
"""

import sys
import tarfile
import zlib

#: Names of folders, and of symbolic links with their targets. Other files do not matter here.
Folder = dict[str, "Folder | str"]

_MOST_LINKS = 40
_WHITEOUT = ".wh."
_OPAQUE = ".wh..wh..opq"


class Escape(Exception):
    pass


def _enter(root: Folder, parts: list[str]) -> Folder:
    """The folder at that path. Layers may leave out parents, but not those that a link leads to."""
    trail, links = [root], 0
    pending = [(part, False) for part in reversed(parts)]
    while pending:
        part, linked = pending.pop()
        if part == "..":
            trail.pop()
            if not trail:
                raise Escape
        elif part not in ("", "."):
            if linked and part not in trail[-1]:
                raise Escape
            entry = trail[-1].setdefault(part, {})
            if isinstance(entry, dict):
                trail.append(entry)
                continue
            if (links := links + 1) > _MOST_LINKS:
                raise Escape
            if entry.startswith("/"):
                trail = [root]
            pending += [(step, True) for step in reversed(entry.split("/"))]
    return trail[-1]


def add_entry(root: Folder, member: tarfile.TarInfo) -> None:
    """Raises Escape."""
    if member.islnk():
        _enter(root, member.linkname.split("/")[:-1])
    *parents, name = member.name.rstrip("/").split("/")
    if name.removeprefix(_WHITEOUT) == "..":
        raise Escape
    folder = _enter(root, parents)
    if name == _OPAQUE:
        folder.clear()
    elif member.issym():
        folder[name] = member.linkname
    elif not member.isdir():
        folder.pop(name.removeprefix(_WHITEOUT), None)
    elif not isinstance(folder.get(name), dict):
        folder[name] = {}


def main(layers: list[str]) -> None:
    root: Folder = {}
    for number, path in enumerate(layers, 1):
        try:
            with tarfile.open(path) as layer:
                for member in layer:
                    add_entry(root, member)
        except Escape:
            entry = ascii(member.name[-150:]) + (f" -> {member.linkname[-150:]!a}" if member.linkname else "")
            sys.exit(f"layer {number} points outside its root, at {entry}")
        except (tarfile.TarError, EOFError, zlib.error, OSError):
            continue  # Whether a layer is damaged, or only unusual, is for umoci to say.


if __name__ == "__main__":
    main(sys.argv[1:])
