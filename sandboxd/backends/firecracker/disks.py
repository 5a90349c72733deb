"""A template's two disks."""

import asyncio
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from sandboxd.host.launcher.client import Launcher
from sandboxd.host.programs import run_program
from sandboxd.model.units import MIB

_BLOCK = 4096
_BYTES_PER_FILE = 8192
# Neither disk outlives a crash, so a journal would only slow them. The rest keeps the files sparse.
_FORMAT = ("-q", "-t", "ext4", "-b", str(_BLOCK), "-m", "0", "-O", "^has_journal,^resize_inode,sparse_super2")
# A smaller inode has no room for nanoseconds, or for years past 2038.
_OPTIONS = ("-I", "256", "-E", "lazy_itable_init=1,nodiscard,num_backup_sb=0,root_owner=0:0")
# debugfs would take the rest of a longer line for a command of its own.
_LONGEST_LINE = 4096


async def make_root_disk(launcher: Launcher, root: Path, disk: Path, room: int = 0) -> None:
    """`room` is for what set-up steps write."""
    files, size, corrections = await asyncio.to_thread(_survey, root)
    files, size = files + room // _BYTES_PER_FILE, size + room
    # The slack is for ext4's tables; what stays unused is a hole.
    await _format(launcher, disk, size + size // 10 + 32 * MIB, "-N", str(files + 1024), "-d", root)
    if not os.path.lexists(root / "lost+found"):
        corrections.append(b"rmdir /lost+found\n")
    with tempfile.NamedTemporaryFile(dir=disk.parent) as script:
        script.writelines(corrections)
        script.flush()
        await run_program(launcher, "e2fsprogs", "debugfs", "-w", "-f", script.name, disk)


async def make_scratch_disk(launcher: Launcher, disk: Path, size: int) -> None:
    await _format(launcher, disk, size, "-i", str(_BYTES_PER_FILE))


async def _format(launcher: Launcher, disk: Path, size: int, *arguments: str | Path) -> None:
    with disk.open("xb") as file:
        file.truncate(size - size % _BLOCK)
    await run_program(launcher, "e2fsprogs", "mke2fs", *_FORMAT, *_OPTIONS, *arguments, disk)


def _survey(root: Path) -> tuple[int, int, list[bytes]]:
    """The number of files, the room that they need, and debugfs's commands for their times."""
    files = size = 0
    corrections: list[bytes] = []
    top = bytes(root)
    for folder, folders, names in os.walk(top):
        for name in folders + names:
            status = os.lstat(path := os.path.join(folder, name))
            files += 1
            size += status.st_size + 2 * _BLOCK
            corrections += _correct_times(path[len(top) :], status.st_mtime_ns)
    return files, size, corrections


def _correct_times(path: bytes, mtime_ns: int) -> Iterator[bytes]:
    """mke2fs keeps 32 signed bits of a time. ext4 has a second field: nanoseconds, and two more bits."""
    seconds, nanoseconds = divmod(mtime_ns, 10**9)
    epoch = (seconds + (1 << 31)) >> 32 & 3
    command = b'set_inode_field "%s"' % path.replace(b'"', b'""')
    if len(command) > _LONGEST_LINE or b"\n" in path or b"\r" in path:
        return
    if epoch or nanoseconds:
        yield b"%s mtime_extra %d\n" % (command, nanoseconds << 2 | epoch)
    if epoch:  # unpacking made the access time the same, and reading may have moved it since
        yield b"%s atime @1\n" % command
