"""One microVM's chroot."""

import os
import shutil
import stat
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from sandboxd.host.files import clone_file

# The names in an image, and in a jail. A snapshot records them, so every clone sees the same.
ROOT_DISK = "root.ext4"
SCRATCH_DISK = "scratch.ext4"
VM_STATE = "vmstate"
MEMORY = "memory"
BINARY = "firecracker"
#: The jailer copies its program into each jail, which costs time and memory. So it is given the small
#: guest agent under Firecracker's name, and that executes a link to the real one here.
SHARED_BINARY = f"run/{BINARY}"


class Jail:
    API_SOCKET = "api.sock"
    VSOCK = "vsock.sock"

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.root = folder / "root"

    def furnish(self, shared: Mapping[str, Path], scratch: Path, uid: int) -> None:
        """Link in the files that clones share, and give this one its own scratch disk. Blocks."""
        self.folder.mkdir(mode=0o700, parents=True)
        self.root.mkdir()
        (self.root / "run").mkdir()
        for name, source in shared.items():
            os.link(source, self.root / name)
        clone_file(scratch, self.root / SCRATCH_DISK, owner=uid)

    def remove(self) -> None:
        with suppress(FileNotFoundError):
            shutil.rmtree(self.folder)

    @contextmanager
    def socket(self, name: str) -> Iterator[str]:
        """A path to one of the VMM's sockets that is always short enough, and that follows no link.

        The VMM owns the folder, so a broken-out guest could plant a link to another socket of the host.
        """
        descriptor = os.open(f"{self.root}/{name}", os.O_PATH | os.O_NOFOLLOW)
        try:
            if not stat.S_ISSOCK(os.fstat(descriptor).st_mode):
                raise ConnectionRefusedError(f"{name} is not a socket")
            yield f"/proc/self/fd/{descriptor}"
        finally:
            os.close(descriptor)
