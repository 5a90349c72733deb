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
_VCPU_NAME = re.compile(rb"fc_vcpu (\d+)\n")


def layer_drive(index: int) -> str:
    return f"layer{index}"


def is_read_only_drive(name: str) -> bool:
    """A sandbox of the first release has a single root disk."""
    return bool(re.fullmatch(r"layer\d+|root\.ext4", name))


class Jail:
    API_SOCKET = "api.sock"
    VSOCK = "vsock.sock"

    def __init__(self, folder: str | Path) -> None:
        # Plain text, since pathlib would take a good share of a restorer's time.
        self.folder = os.fspath(folder)

    @property
    def root(self) -> Path:
        return Path(self.folder, "root")

    def populate(self, shared: Mapping[str, str | Path], scratch: str | Path, uid: int) -> None:
        """Link in the files that clones share, and give this jail its own scratch disk. Blocks."""
        try:
            os.mkdir(self.folder, 0o700)
        except FileNotFoundError:
            os.makedirs(self.folder, 0o700)
        os.mkdir(root := f"{self.folder}/root")
        os.mkdir(f"{root}/run")
        for name, source in shared.items():
            os.link(source, f"{root}/{name}")
        clone_file(scratch, f"{root}/{SCRATCH_DISK}", owner=uid)

    def remove(self) -> None:
        try:
            _remove_folder(self.folder)
        except OSError:
            remove_tree(self.folder)

    @contextmanager
    def socket(self, name: str) -> Iterator[str]:
        """A path to one of the VMM's sockets that is always short enough, and that follows no link.

        The VMM owns the folder, so a guest that has taken it over could link to another host socket.
        """
        descriptor = os.open(f"{self.folder}/root/{name}", os.O_PATH | os.O_NOFOLLOW)
        try:
            if not stat.S_ISSOCK(os.fstat(descriptor).st_mode):
                raise ConnectionRefusedError(f"{name} is not a socket")
            yield f"/proc/self/fd/{descriptor}"
        finally:
            os.close(descriptor)


def _remove_folder(name: str, parent: int | None = None) -> None:
    """With a third of the system calls of `shutil.rmtree`. It too follows no link that the VMM has left."""
    folder = os.open(name, os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
    try:
        for entry in list(os.scandir(folder)):
            if entry.is_dir(follow_symlinks=False):
                _remove_folder(entry.name, folder)
            else:
                os.unlink(entry.name, dir_fd=folder)
    finally:
        os.close(folder)
    os.rmdir(name, dir_fd=parent)


def vcpu_threads(pid: int) -> tuple[int, ...]:
    threads = {}
    try:
        for thread in map(int, os.listdir(f"/proc/{pid}/task")):
            if thread != pid and (match := _VCPU_NAME.fullmatch(_thread_name(pid, thread))):
                threads[int(match[1])] = thread
    except (FileNotFoundError, ProcessLookupError):  # the VMM has died, which its link will report
        return ()
    return tuple(threads[index] for index in sorted(threads))


def _thread_name(pid: int, thread: int) -> bytes:
    descriptor = os.open(f"/proc/{pid}/task/{thread}/comm", os.O_RDONLY)
    try:
        return os.read(descriptor, 32)
    finally:
        os.close(descriptor)
