"""Reads overlayfs's `trusted.` attributes, which Linux hides from a sandbox in a user namespace."""

import os
from collections.abc import Iterator

from sandboxd.errors import FileError
from sandboxd.guestlink.refusals import agent_too_old

#: The agent's descriptor for the overlay's writable folder, from guest/overlay.c.
_UPPER = 60
_MARKERS = {"trusted.overlay.opaque", "trusted.overlay.redirect"}
_FOLDER = os.O_RDONLY | os.O_DIRECTORY
# No path is deeper. Each level holds a descriptor.
_DEEPEST = 2048


def hiding_folders(agent: int) -> list[int]:
    """The inodes of the writable folders that are opaque or were renamed. `agent` is a pid. Blocks.

    The sandbox may change the tree meanwhile, so no link is followed and no file is opened.
    """
    try:
        root = os.open(f"/proc/{agent}/fd/{_UPPER}", _FOLDER)
    except (FileNotFoundError, NotADirectoryError):
        raise agent_too_old() from None
    found, levels = [], [(root, _subfolders(root))]
    try:
        while levels:
            parent, names = levels[-1]
            if (name := next(names, None)) is None or len(levels) > _DEEPEST:
                os.close(levels.pop()[0])
                continue
            folder = os.open(name, _FOLDER | os.O_NOFOLLOW, dir_fd=parent)
            levels.append((folder, _subfolders(folder)))
            if not _MARKERS.isdisjoint(os.listxattr(folder)):
                found.append(os.fstat(folder).st_ino)
    except OSError as error:
        raise FileError(f"cannot collect the sandbox's changes: {error}") from None
    finally:
        for folder, _ in levels:
            os.close(folder)
    return found


def _subfolders(folder: int) -> Iterator[str]:
    with os.scandir(folder) as entries:
        names = [entry.name for entry in entries if entry.is_dir(follow_symlinks=False)]
    yield from names
