"""Save a running microVM as an image, from which others start as they do from a template's."""

import os
import shutil
import stat
from pathlib import Path

from sandboxd.errors import SandboxLost
from sandboxd.host.jail import BINARY, MEMORY, SCRATCH_DISK, VM_STATE, Jail, is_read_only_drive
from sandboxd.host.reflink import clone_file

# The jail has files under the plain names already, and they are mapped.
NEW_STATE, NEW_MEMORY = f"{VM_STATE}.new", f"{MEMORY}.new"
_LAYER_BLOCK = 4096


def collect(jail: Jail, pid: int, node: int, image: Path) -> None:
    """Call while the guest is paused, so that the disk is as its memory believes. Blocks."""
    for name, source in ((VM_STATE, NEW_STATE), (MEMORY, NEW_MEMORY)):
        (jail.root / source).replace(image / name)
        _check(image / name)
        os.chown(image / name, 0, 0)
        (image / name).chmod(0o444)
    # Its pages were written from this node, so children there can share them as they lie.
    os.link(image / MEMORY, image / f"{MEMORY}.node{node}")
    # Links first: the VMM owns its folder, and could swap a name between a check and a use.
    drives = {name: image / name for name in os.listdir(jail.root) if is_read_only_drive(name)}
    for name, link in (*drives.items(), (SCRATCH_DISK, image / "live")):
        os.link(jail.root / name, link, follow_symlinks=False)
        _check(link)
    clone_file(image / "live", image / SCRATCH_DISK, owner=0)
    (image / "live").unlink()
    # Only the version that wrote a snapshot is sure to read it.
    shutil.copyfile(f"/proc/{pid}/exe", image / BINARY)
    (image / BINARY).chmod(0o755)


def link_layers(jail: Jail, folder: Path) -> None:
    for name in filter(is_read_only_drive, os.listdir(jail.root)):
        os.link(jail.root / name, folder / name, follow_symlinks=False)
        _check(folder / name)
        if (folder / name).stat().st_size % _LAYER_BLOCK:  # a blank's placeholder
            (folder / name).unlink()


def discard_leftovers(jail: Jail) -> None:
    for name in (NEW_STATE, NEW_MEMORY):
        (jail.root / name).unlink(missing_ok=True)


def _check(path: Path) -> None:
    if not stat.S_ISREG(path.lstat().st_mode):
        raise SandboxLost("the VMM has put something other than a file in place of its own")
