"""A microVM's drives: a scratch disk of its own, and its image's layers."""

import os
from pathlib import Path

from sandboxd.backends.base import Image, Root
from sandboxd.host.jail import is_read_only_drive, layer_drive
from sandboxd.host.launcher.client import Launcher
from sandboxd.host.programs import run_program

_BLOCK = 4096
_BYTES_PER_FILE = 8192
# The disk does not outlive a crash, so a journal would only slow it. The rest keeps the file sparse.
_FORMAT = ("-q", "-t", "ext4", "-b", str(_BLOCK), "-m", "0", "-O", "^has_journal,^resize_inode,sparse_super2")
# A smaller inode has no room for nanoseconds, or for years past 2038.
_OPTIONS = ("-I", "256", "-E", "lazy_itable_init=1,nodiscard,num_backup_sb=0,root_owner=0:0")


async def make_scratch_disk(launcher: Launcher, disk: Path, size: int) -> None:
    with disk.open("xb") as file:
        file.truncate(size - size % _BLOCK)
    await run_program(launcher, "e2fsprogs", "mke2fs", *_FORMAT, *_OPTIONS, "-i", str(_BYTES_PER_FILE), disk)


def layer_drives(root: Root) -> dict[str, Path]:
    return {layer_drive(index): layer for index, layer in enumerate(root.layers)}


def read_only_drives(image: Image) -> dict[str, Path]:
    """By their names in a jail."""
    if image.root:
        return layer_drives(image.root)
    return {name: image.path / name for name in os.listdir(image.path) if is_read_only_drive(name)}
