"""The sizes and times of a folder's files, which tell later whether one has been deleted or written to."""

import os
import zlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

#: A file's size and modification time. A subfolder has sums over all the files below it.
Stamp = tuple[int, int]


def stamp(folder: Path, visit: Callable[[str], None] = lambda _: None) -> dict[str, Stamp]:
    """By name. `visit` gets each folder, and each file of the top one, before it is looked at. Blocks."""
    stamps = {}
    visit(str(folder))
    with suppress(FileNotFoundError, NotADirectoryError), os.scandir(folder) as entries:
        for entry in entries:
            with suppress(FileNotFoundError):
                if entry.is_dir(follow_symlinks=False):
                    stamps[entry.name] = _stamp_tree(entry.path, visit)
                else:
                    visit(entry.path)
                    stat = entry.stat(follow_symlinks=False)
                    stamps[entry.name] = stat.st_size, stat.st_mtime_ns
    return stamps


def first_damaged(then: Mapping[str, Stamp], now: Mapping[str, Stamp]) -> str | None:
    """The name of a file that is gone or has changed. New files do not count."""
    # A folder whose files all have new times has been copied, and only the sizes tell anything.
    copied = len(then) > 1 and all(name in now and now[name][1] != then[name][1] for name in then)
    for name, (size, time) in then.items():
        if name not in now or now[name][0] != size or (now[name][1] != time and not copied):
            return name
    return None


def _stamp_tree(top: str, visit: Callable[[str], None]) -> Stamp:
    names_and_sizes, times, pending = 0, 0, [top]
    while pending:
        visit(folder := pending.pop())
        with suppress(PermissionError, FileNotFoundError), os.scandir(folder) as entries:
            for entry in entries:
                size = 0
                if entry.is_dir(follow_symlinks=False):
                    pending.append(entry.path)
                else:
                    stat = entry.stat(follow_symlinks=False)
                    size, times = stat.st_size, times + stat.st_mtime_ns
                names_and_sizes += zlib.crc32(os.fsencode(f"{entry.path[len(top) :]}:{size}"))
    return names_and_sizes, times % (1 << 63)
