"""Who a host process is, so that an operator can find it."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Self

import psutil

from sandboxd.model.diagnosis import Operation

KERNEL = "the kernel"
_KTHREADD = 2


class HostProcess(NamedTuple):
    """One that had ended before it was looked up has no `pid` or `owner`, and its `name` is a thread's."""

    name: str = ""
    pid: int = 0
    owner: str = ""

    @classmethod
    def of(cls, operation: Operation) -> Self:
        return cls(operation.process, operation.process_pid, operation.process_owner)


def identify(pid: int, thread_name: str) -> HostProcess:
    """The probes know a thread's name, which is cut short and may not be its process's."""
    with suppress(psutil.Error, OSError):
        if pid and (process := psutil.Process(pid)).status() != psutil.STATUS_ZOMBIE:
            return HostProcess(_valid(process.name()), pid, _valid(_owner(process)))
    return HostProcess(thread_name)


def _owner(process: psutil.Process) -> str:
    if _KTHREADD in (process.pid, process.ppid()):
        return KERNEL
    cgroup = Path(f"/proc/{process.pid}/cgroup").read_text(errors="replace").strip().rpartition(":")[2]
    units = [name for name in cgroup.split("/") if name.endswith((".service", ".scope"))]
    return " in ".join([f"user {process.username()}", *units[-1:]])


def _valid(text: str) -> str:
    return text.encode(errors="replace").decode()
