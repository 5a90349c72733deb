"""KVM's thread behind each guest's PIT timer, which starts outside the VMM's cgroup."""

import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from sandboxd.host.files import read_or_empty

_KERNEL_THREADS = "/proc/2/task/2/children"
# In /proc/PID/stat: the name, which has the VMM's pid, and twelve fields later the ticks in the kernel.
_STAT = re.compile(r"\d+ \(kvm-pit/(\d+)\)(?: \S+){12} (\d+)")


def confine_busy(cgroups: Mapping[int, Path]) -> None:
    """`cgroups` are by VMM pid. A move takes a host-wide lock, so a thread that never ran stays. Blocks."""
    for thread in read_or_empty(_KERNEL_THREADS).split():
        stat = _STAT.match(read_or_empty(f"/proc/{thread}/stat"))
        cgroup = cgroups.get(int(stat[1])) if stat and int(stat[2]) else None
        if cgroup and thread not in read_or_empty(cgroup / "cgroup.procs").split():
            with suppress(ProcessLookupError):
                (cgroup / "cgroup.procs").write_text(thread)
