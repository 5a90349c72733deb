"""The part of a Kubernetes node that the kubelet has not reserved for itself and the system."""

import math
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

from sandboxd.errors import HostError
from sandboxd.model.topology import Topology
from sandboxd.model.units import format_cpu_list, parse_cpu_list

_SUFFIXES = {
    **{letter: Fraction(1000) ** power for power, letter in enumerate(["n", "u", "m", "", *"kMGTPE"], -3)},
    **{f"{letter}i": Fraction(1024) ** power for power, letter in enumerate("KMGTPE", 1)},
}
# The same share as in the holder's unit. The rest is for the daemon and the node's other pods.
_MEMORY_FOR_SANDBOXES = Fraction(9, 10)
# The kubelet's config is YAML or JSON.
_RESERVED_KEY = re.compile(
    r"""(?:^|[{,])\s*["']?reservedSystemCPUs["']?\s*:[ \t]*["']?((?:[0-9][0-9, -]*)?)""", re.M
)


@dataclass(frozen=True)
class Share:
    cpus: str
    memory: int
    #: Allocatable memory over the node's.
    memory_fraction: float


def quantity(text: str) -> Fraction:
    match = re.fullmatch(r"([0-9]+(?:\.[0-9]+)?(?:[eE][-+]?[0-9]{1,2})?)([A-Za-z]*)", text)
    if not match or match[2] not in _SUFFIXES:
        raise HostError(f"{text!r} is not a Kubernetes quantity")
    return Fraction(match[1]) * _SUFFIXES[match[2]]


def share_of(status: Mapping[str, Mapping[str, str]], named: frozenset[int], topology: Topology) -> Share:
    """`status` is the Node's. A kubelet that reserves an amount and names no CPUs gets whole cores."""
    capacity, allocatable = status["capacity"], status["allocatable"]
    cores = sorted(core for node in topology.nodes for core in node.cores)
    reserved, amount = set(named), math.ceil(quantity(capacity["cpu"]) - quantity(allocatable["cpu"]))
    # Cores are reserved from the lowest, as the kubelet's static CPU policy takes them.
    for core in () if named else cores:
        if len(reserved) < amount:
            reserved.update(core)
    if not (cpus := {cpu for core in cores for cpu in core} - reserved):
        raise HostError("the kubelet's reserved CPUs leave no core for sandboxes", "use a larger node")
    memory = quantity(allocatable["memory"])
    fraction = float(memory / quantity(capacity["memory"]))
    return Share(format_cpu_list(cpus), int(memory * _MEMORY_FOR_SANDBOXES), fraction)


def named_by_kubelet(proc: Path = Path("/proc")) -> frozenset[int]:
    """The kubelet's reserved CPUs, from its flags and files. Its API needs a role that may run anything."""
    for process in proc.glob("[0-9]*"):
        with suppress(OSError):
            if (process / "comm").read_bytes() == b"kubelet\n":
                return _named_by(process)
    return frozenset()


def _named_by(process: Path) -> frozenset[int]:
    line = (process / "cmdline").read_text(errors="replace")
    flags = dict(re.findall(r"\0--([a-z-]+)[=\0](?!--)([^\0]*)", line))

    def kubelet_path(path: str) -> Path:
        return process / ("root" if path.startswith("/") else "cwd") / path.lstrip("/")

    files = [kubelet_path(flags["config"])] if flags.get("config") else []
    files += sorted(kubelet_path(flags["config-dir"]).rglob("*.conf")) if flags.get("config-dir") else []
    values = [value for file in files for value in _RESERVED_KEY.findall(file.read_text(errors="replace"))]
    return parse_cpu_list(
        flags.get("reserved-cpus", values[-1] if values else "").replace(" ", "").strip(",")
    )
