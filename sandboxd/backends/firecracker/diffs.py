"""Whether a capture may write only the pages that changed, and which memory file they go on top of.

Firecracker's dirty bitmap counts from the load, and then from each snapshot, even from one that fails or
that no daemon collects. So the jail notes which file is the memory at that moment, and the note is blank
while nobody can say. Without a file that is known to be right, the snapshot is a full one.
"""

import os
import re
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct

from sandboxd.host.install.versions import numbers
from sandboxd.host.jail import MEMORY, Jail
from sandboxd.host.tap import TAP_NAME
from sandboxd.model.units import GIB

# A larger guest has a second memory slot, above the gap for devices.
_ONE_SLOT = 3 * GIB


class _Note(Struct):
    #: Of the file, which a checkpoint has a link to, and may have been damaged through.
    modified: int
    #: How many frames the guest had been sent, where the next diff would miss later ones.
    frames: int | None


def obstacle(version: str, memory: int, *, tracked: bool) -> str:
    """Why a diff by this VMM would be wrong. Empty if it would be right."""
    if not tracked:  # from 1.13 it would go by resident pages, which leaves out those in swap
        return "it was started without dirty page tracking"
    if numbers(version)[:3] in ((1, 14, 0), (1, 14, 1)) and memory > _ONE_SLOT:
        return f"Firecracker {version} corrupts the diffs of guests over 3 GiB"
    return ""


def misses_frames(version: str) -> bool:
    """1.12 marks the network's receive buffers dirty as it takes them, and keeps them through a snapshot."""
    return numbers(version) < (1, 13)


def frames_sent(pid: int) -> int:
    """To the guest of that VMM."""
    counters = re.search(rf"^ *{TAP_NAME}:(.*)", Path(f"/proc/{pid}/net/dev").read_text(), re.M)
    return int(counters[1].split()[9]) if counters else 0


class Base:
    """Its files lie outside the VMM's chroot. Everything here blocks."""

    def __init__(self, jail: Jail) -> None:
        self._loaded = jail.root / MEMORY
        self._file, self._note = Path(jail.folder, "base"), Path(jail.folder, "base.json")

    def find(self, size: int) -> Path | None:
        with suppress(FileNotFoundError, msgspec.DecodeError):
            if not self._note.exists():
                # Through a link of our own, since the VMM could swap the name between a check and a use.
                self.keep(self._loaded, None)
            stat = self._file.lstat()
            if (stat.st_size, stat.st_mtime_ns) == (size, self._read().modified):
                return self._file
        return None

    def has_missed_frames(self, pid: int) -> bool:
        return (frames := self._read().frames) is not None and frames != frames_sent(pid)

    def forget(self) -> None:
        """Call before each snapshot."""
        self._note.write_bytes(b"")

    def keep(self, memory: Path, frames: int | None) -> None:
        self._file.unlink(missing_ok=True)
        os.link(memory, self._file, follow_symlinks=False)
        self._note.write_bytes(msgspec.json.encode(_Note(self._file.lstat().st_mtime_ns, frames)))

    def _read(self) -> _Note:
        return msgspec.json.decode(self._note.read_bytes(), type=_Note)
