"""Save a running microVM as an image, from which others start as they do from a template's.

The image's memory is one whole file: a reflink of the last one, into which Firecracker writes what changed.
So a fork of a fork has no chain of diffs behind it.
"""

import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from msgspec import Struct

from sandboxd.backends.firecracker import diffs, snapshot
from sandboxd.backends.firecracker.api import Refused, Vmm
from sandboxd.background import to_its_end
from sandboxd.errors import HostError, SandboxLost
from sandboxd.host import journal
from sandboxd.host.install.versions import numbers
from sandboxd.host.jail import BINARY, MEMORY, SCRATCH_DISK, SHARED_BINARY, VM_STATE, Jail, is_read_only_drive
from sandboxd.host.launcher.client import Process
from sandboxd.host.reflink import clone_file, copy_single_pages
from sandboxd.host.slots import Slot
from sandboxd.model.units import MIB

# The jail has files under the plain names already, and they are mapped.
_NEW_STATE, _NEW_MEMORY = f"{VM_STATE}.new", f"{MEMORY}.new"
_LAYER_BLOCK = 4096
_FLUSH = "sync_snapshot_files"


class _Version(Struct):
    firecracker_version: str


class _Machine(Struct):
    mem_size_mib: int
    track_dirty_pages: bool = False


class Capture:
    def __init__(self, jail: Jail, process: Process, slot: Slot, folder: Path) -> None:
        self._jail, self._pid, self._slot, self._folder = jail, process.pid, slot, folder
        self._id = process.name
        self._vmm, self._base = Vmm(jail, process), diffs.Base(jail)
        self._version = self._obstacle = self._why_full = ""

    async def prepare(self) -> None:
        """All that can be done while the guest runs."""
        # Its VMM may be older than the host's, and an earlier daemon may have loaded it without tracking.
        with _survived():
            self._version = (await self._vmm.get("/version", _Version)).firecracker_version
            machine = await self._vmm.get("/machine-config", _Machine)
        size = machine.mem_size_mib * MIB
        await to_its_end(discard_leftovers, self._jail)
        self._why_full = self._obstacle = diffs.obstacle(
            self._version, size, tracked=machine.track_dirty_pages
        )
        if not self._why_full and not await to_its_end(self._copy_base, size):
            self._why_full = "its last save was cut short, or has been damaged"
        await to_its_end(self._take_constants)

    async def take(self) -> None:
        """Leaves the guest paused."""
        with _survived():
            await snapshot.pause(self._vmm)
            if not self._why_full and self._base.has_missed_frames(self._pid):
                self._why_full = "Firecracker 1.12 loses track of what the network wrote since the last save"
            self._base.forget()
            await self._write("Full" if self._why_full else "Diff")
        await to_its_end(self._collect)
        if self._why_full:
            message = f"all of its memory was written: {self._why_full}"
            journal.log("info", "full_snapshot", message, sandbox_id=self._id)

    async def _write(self, kind: str) -> None:
        request = {"snapshot_type": kind, "snapshot_path": _NEW_STATE, "mem_file_path": _NEW_MEMORY}
        # A fork needs no flush, and a checkpoint gets one once the guest runs again.
        if numbers(self._version) >= (1, 17):
            try:
                return await self._vmm.put("/snapshot/create", {**request, _FLUSH: False})
            except Refused as error:  # early builds of 1.17 do not know the field, and have done nothing
                if _FLUSH not in error.message:
                    raise
        return await self._vmm.put("/snapshot/create", request)

    def _copy_base(self, size: int) -> bool:
        if (base := self._base.find(size)) is None:
            return False
        _check(base)
        clone_file(base, copy := self._folder / MEMORY, owner=self._slot.uid)
        copy_single_pages(copy)
        copy.replace(self._jail.root / _NEW_MEMORY)
        return True

    def _take_constants(self) -> None:
        for name in filter(is_read_only_drive, os.listdir(self._jail.root)):
            _link(self._jail.root / name, self._folder / name)
        self._take_binary()
        # Firecracker flushes the disk with the guest stopped, which is quick if little is left.
        _link(self._jail.root / SCRATCH_DISK, self._folder / "live")
        with (self._folder / "live").open("rb") as disk:
            os.fdatasync(disk)

    def _take_binary(self) -> None:
        """Only the version that wrote a snapshot is sure to read it."""
        running, binary = f"/proc/{self._pid}/exe", self._folder / BINARY
        _link(self._jail.root / SHARED_BINARY, binary)
        if not binary.samefile(running) or binary.stat().st_uid:
            binary.unlink()
            shutil.copyfile(running, binary)
            binary.chmod(0o755)

    def _collect(self) -> None:
        """While the guest is paused, so that the disk is as its memory believes."""
        image = self._folder
        for name, source in ((VM_STATE, _NEW_STATE), (MEMORY, _NEW_MEMORY)):
            (self._jail.root / source).replace(image / name)
            _check(image / name)
            os.chown(image / name, 0, 0)
            (image / name).chmod(0o444)
        if not self._obstacle:
            frames = diffs.frames_sent(self._pid) if diffs.misses_frames(self._version) else None
            self._base.keep(image / MEMORY, frames)
        # Its pages were written from this node, so children there can share them as they lie.
        os.link(image / MEMORY, image / f"{MEMORY}.node{self._slot.node}")
        clone_file(image / "live", image / SCRATCH_DISK, owner=0)
        (image / "live").unlink()


def link_layers(jail: Jail, folder: Path) -> None:
    for name in filter(is_read_only_drive, os.listdir(jail.root)):
        _link(jail.root / name, folder / name)
        if (folder / name).stat().st_size % _LAYER_BLOCK:  # a blank's placeholder
            (folder / name).unlink()


def discard_leftovers(jail: Jail) -> None:
    for name in (_NEW_STATE, _NEW_MEMORY):
        (jail.root / name).unlink(missing_ok=True)


@contextmanager
def _survived() -> Iterator[None]:
    try:
        yield
    except Refused as error:
        raise HostError(f"cannot save the sandbox: {error.message}", "check the store's free space") from None


def _link(source: Path, link: Path) -> None:
    """Link first: the VMM owns its folder, and could swap a name between a check and a use."""
    os.link(source, link, follow_symlinks=False)
    _check(link)


def _check(path: Path) -> None:
    if not stat.S_ISREG(path.lstat().st_mode):
        raise SandboxLost("the VMM has put something other than a file in place of its own")
