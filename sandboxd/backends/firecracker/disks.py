"""A template's two disks."""

import asyncio
import os
from pathlib import Path

from sandboxd.host.launcher.client import Launcher
from sandboxd.host.programs import run_program
from sandboxd.model.units import MIB

_BLOCK = 4096
_BYTES_PER_FILE = 8192
# Neither disk outlives a crash, so a journal would only slow them. The rest keeps the files sparse.
_FORMAT = ("-q", "-t", "ext4", "-b", str(_BLOCK), "-m", "0", "-O", "^has_journal,^resize_inode,sparse_super2")
_OPTIONS = ("-E", "lazy_itable_init=1,nodiscard,num_backup_sb=0,root_owner=0:0")


async def make_root_disk(launcher: Launcher, root: Path, disk: Path, room: int = 0) -> None:
    """`room` is for what set-up steps write."""
    files, size = await asyncio.to_thread(_measure, root)
    files, size = files + room // _BYTES_PER_FILE, size + room
    # The slack is for ext4's tables; what stays unused is a hole.
    await _format(launcher, disk, size + size // 10 + 32 * MIB, "-N", str(files + 1024), "-d", root)


async def make_scratch_disk(launcher: Launcher, disk: Path, size: int) -> None:
    await _format(launcher, disk, size, "-i", str(_BYTES_PER_FILE))


async def _format(launcher: Launcher, disk: Path, size: int, *arguments: str | Path) -> None:
    with disk.open("xb") as file:
        file.truncate(size - size % _BLOCK)
    await run_program(launcher, "e2fsprogs", "mke2fs", *_FORMAT, *_OPTIONS, *arguments, disk)


def _measure(root: Path) -> tuple[int, int]:
    files = size = 0
    for folder, folders, names in os.walk(root):
        for name in folders + names:
            files += 1
            size += os.lstat(os.path.join(folder, name)).st_size + 2 * _BLOCK
    return files, size
