"""The cgroups of the v2 tree that systemd delegates to the holder."""

import os
import signal
import time
from collections.abc import Set
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from sandboxd.errors import HostError
from sandboxd.model.units import format_cpu_list, parse_cpu_list

REQUIRED = ("cpuset", "cpu", "memory", "pids")
_PERIOD_US = 100_000
_REMOVAL_TRIES = 100


@dataclass(frozen=True)
class Limits:
    """What one sandbox may use. `cpu_quota` is in CPUs, and 0 is none."""

    cpus: frozenset[int]
    mems: frozenset[int]
    memory: int
    cpu_weight: int
    cpu_quota: float
    pids: int


class Cgroup:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._written: dict[str, str] = {}

    def child(self, name: str) -> "Cgroup":
        if "cgroup.subtree_control" not in self._written:
            offered = (self.path / "cgroup.controllers").read_text().split()
            if missing := [controller for controller in REQUIRED if controller not in offered]:
                raise HostError(
                    f"{self.path} lacks the cgroup controllers {', '.join(missing)}",
                    "boot with systemd.unified_cgroup_hierarchy=1 and keep Delegate=yes on the holder",
                )
            wanted = [controller for controller in (*REQUIRED, "io") if controller in offered]
            self.write("cgroup.subtree_control", " ".join(f"+{controller}" for controller in wanted))
        (self.path / name).mkdir(exist_ok=True)
        return Cgroup(self.path / name)

    def write(self, name: str, value: str) -> None:
        """Write a control file unless it holds the value already: cpuset writes take a host-wide lock."""
        if self._written.get(name) == value:
            return
        try:
            (self.path / name).write_text(value)
        except OSError as error:
            raise HostError(f"cannot set {self.path / name} to {value!r}: {error.strerror}") from None
        self._written[name] = value

    def confine(self, cpus: Set[int], mems: Set[int]) -> None:
        for name, wanted in (("cpuset.cpus", cpus), ("cpuset.mems", mems)):
            if self._written.get(name) != (value := format_cpu_list(wanted)):
                self.write(name, value)
                # The kernel falls back on the parent's set, and reports no error.
                if (granted := self.effective(name)) != wanted:
                    del self._written[name]
                    raise HostError(
                        f"{self.path} was granted {name} {format_cpu_list(granted)}, not {value}",
                        "restart sandboxd after CPUs go offline or AllowedCPUs changes",
                    )

    def effective(self, name: str) -> frozenset[int]:
        return parse_cpu_list((self.path / f"{name}.effective").read_text())

    def apply(self, limits: Limits) -> None:
        self.forbid_swap()
        self.confine(limits.cpus, limits.mems)
        self.write("memory.max", str(limits.memory))
        self.write("pids.max", str(limits.pids))
        self.write("cpu.weight", str(limits.cpu_weight))
        self.set_quota(limits.cpu_quota)

    def forbid_swap(self) -> None:
        if self._written.get("memory.swap.max") != "0" and (self.path / "memory.swap.max").exists():
            self.write("memory.swap.max", "0")

    def set_quota(self, cpus: float) -> None:
        self.write("cpu.max", f"{round(cpus * _PERIOD_US) if cpus else 'max'} {_PERIOD_US}")


def remove_cgroup(path: Path) -> bool:
    """Kill what runs in it first. Blocks, and gives False if that does not end."""
    for _ in range(_REMOVAL_TRIES):
        with suppress(OSError):
            for pid in (path / "cgroup.procs").read_text().split():
                os.kill(int(pid), signal.SIGKILL)
            path.rmdir()
            return True
        time.sleep(0.05)
    return False
