"""Which of the host's ids a sandbox's users are."""

import os
import stat
from pathlib import Path

from sandboxd.errors import HostError

ID_COUNT = 65536
_NOBODY = 65534


def choose_first_id(wanted: int) -> int | None:
    """The host's id for a sandbox's root. None when this process is not root, and has only its own."""
    if os.geteuid() != 0:
        return None
    for name in ("uid_map", "gid_map"):
        ranges = (map(int, line.split()) for line in Path("/proc/self", name).read_text().splitlines())
        if not any(first <= wanted and wanted + ID_COUNT <= first + count for first, _, count in ranges):
            raise HostError(
                f"the {ID_COUNT} ids from {wanted} do not exist in sandboxd's user namespace",
                "set host.first_uid to a range that does, or run sandboxd as an ordinary user",
            )
    return wanted


def shift_owners(root: Path, first_id: int) -> None:
    """Give each file to the host's id for its owner. This also clears set-user-id bits."""
    shifted: set[int] = set()
    pending = [str(root)]
    while pending:
        path = pending.pop()
        status = os.lstat(path)
        if status.st_ino in shifted:  # another hard link
            continue
        shifted.add(status.st_ino)
        uid, gid = (first_id + (n if n < ID_COUNT else _NOBODY) for n in (status.st_uid, status.st_gid))
        os.lchown(path, uid, gid)
        if stat.S_ISDIR(status.st_mode):
            pending += (os.path.join(path, name) for name in os.listdir(path))
