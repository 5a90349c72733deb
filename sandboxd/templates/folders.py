"""The folders that an image's settings name, its WORKDIR and VOLUMEs, which a container engine would make."""

import os
import stat
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

_MOST_LINKS = 40


def make_folders(root: Path, paths: Iterable[str]) -> None:
    """As `mkdir -p` would with `root` as its root. Skips a path that cannot be a folder. Blocks."""
    for path in paths:
        with suppress(OSError, ValueError):
            _make(root, path)


def _make(root: Path, path: str) -> None:
    # Links are followed by hand, since the kernel would follow them out of the root.
    here, pending, links = root, path.split("/")[::-1], 0
    while pending and links <= _MOST_LINKS:
        part = pending.pop()
        if part == "..":
            here = here if here == root else here.parent
        elif (here / part).is_symlink():
            target, links = os.readlink(here / part), links + 1
            here = root if target.startswith("/") else here
            pending += target.split("/")[::-1]
        else:
            here /= part
            if not here.exists():
                _add(here)


def _add(folder: Path) -> None:
    # A daemon that is not root owns every file, but must heed a mode such as the 0555 of Fedora's root.
    mode = stat.S_IMODE(folder.parent.stat().st_mode)
    folder.parent.chmod(mode | stat.S_IWUSR)
    try:
        folder.mkdir()
        folder.chmod(0o755)
    finally:
        folder.parent.chmod(mode)
