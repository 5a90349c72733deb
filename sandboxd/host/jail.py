"""One microVM's chroot, and what the host can see of its VMM."""

import os
import re
import stat
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from sandboxd.host.files import remove_tree
from sandboxd.host.reflink import clone_file

# The files' names in an image, and in a jail. A snapshot records them, so they are the same in every clone.
SCRATCH_DISK = "scratch.ext4"
VM_STATE = "vmstate"
MEMORY = "memory"
BINARY = "firecracker"
#: The jailer copies its program into each jail, which costs time and memory. So the jailer is given the
#: small guest agent under Firecracker's name, and the agent executes this link to the real Firecracker.
SHARED_BINARY = f"run/{BINARY}"


def layer_drive(index: int) -> str:
    return f"layer{index}"


def is_read_only_drive(name: str) -> bool:
    """A sandbox of the first release has a single root disk."""
    return bool(re.fullmatch(r"layer\d+|root\.ext4", name))


class Jail:
    API_SOCKET = "api.sock"
    VSOCK = "vsock.sock"

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.root = folder / "root"

    def populate(self, shared: Mapping[str, str | Path], scratch: str | Path, uid: int) -> None:
        """Link in the files that clones share, and give this jail its own scratch disk. Blocks."""
        self.folder.mkdir(mode=0o700, parents=True)
        os.mkdir(self.root)
        os.mkdir(f"{self.root}/run")
        for name, source in shared.items():
            os.link(source, f"{self.root}/{name}")
        clone_file(scratch, f"{self.root}/{SCRATCH_DISK}", owner=uid)

    def remove(self) -> None:
        remove_tree(self.folder)

    @contextmanager
    def socket(self, name: str) -> Iterator[str]:
        """A path to one of the VMM's sockets that is always short enough, and that follows no link.

        The VMM owns the folder, so a guest that has taken it over could link to another host socket.
        """
        descriptor = os.open(f"{self.root}/{name}", os.O_PATH | os.O_NOFOLLOW)
        try:
            if not stat.S_ISSOCK(os.fstat(descriptor).st_mode):
                raise ConnectionRefusedError(f"{name} is not a socket")
            yield f"/proc/self/fd/{descriptor}"
        finally:
            os.close(descriptor)


def vcpu_threads(pid: int) -> tuple[int, ...]:
    threads = {}
    try:
        for thread in os.listdir(f"/proc/{pid}/task"):
            with open(f"/proc/{pid}/task/{thread}/comm", "rb", buffering=0) as comm:
                if match := re.fullmatch(rb"fc_vcpu (\d+)\n", comm.read(32)):
                    threads[int(match[1])] = int(thread)
    except (FileNotFoundError, ProcessLookupError):  # the VMM has died, which its link will report
        return ()
    return tuple(threads[index] for index in sorted(threads))
