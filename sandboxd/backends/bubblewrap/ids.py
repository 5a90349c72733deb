"""Which of the host's ids a sandbox's users are."""

import os
from pathlib import Path

from sandboxd.errors import HostError

ID_COUNT = 65536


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
