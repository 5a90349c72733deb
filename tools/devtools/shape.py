"""The test host's hardware, and its release of Debian."""

import re
from dataclasses import dataclass

from .debian import SUITE
from .errors import ToolError

NODES = 2
MIN_MEMORY_MIB = 1024


@dataclass(frozen=True)
class Shape:
    cpus: int = 2
    threads: int = 1
    memory_mib: int = 6144
    release: str = SUITE

    def __post_init__(self) -> None:
        if self.threads not in (1, 2):
            raise ToolError(f"a core cannot have {self.threads} threads; give --threads 1 or 2")
        step = NODES * self.threads
        if self.cpus < step or self.cpus % step:
            raise ToolError(
                f"{self.cpus} CPUs do not make {NODES} equal nodes of whole cores; "
                f"give --cpus a multiple of {step}"
            )
        if self.memory_mib < MIN_MEMORY_MIB or self.memory_mib % NODES:
            raise ToolError(
                f"{self.memory_mib} MiB do not make {NODES} equal, bootable nodes; "
                f"give --memory an even size from {MIN_MEMORY_MIB}M"
            )

    def __str__(self) -> str:
        smt = f" ({self.threads} threads a core)" if self.threads > 1 else ""
        return f"{self.release}, {self.cpus} CPUs{smt}, {self.memory_mib} MiB, {NODES} nodes"

    def qemu_arguments(self) -> list[str]:
        per_node = self.cpus // NODES
        smp = f"{self.cpus},sockets={NODES},cores={per_node // self.threads},threads={self.threads}"
        arguments = ["-smp", smp, "-m", f"{self.memory_mib}M"]
        for node in range(NODES):
            cpus = f"{node * per_node}-{(node + 1) * per_node - 1}"
            arguments += ["-object", f"memory-backend-ram,id=ram{node},size={self.memory_mib // NODES}M"]
            arguments += ["-numa", f"node,nodeid={node},cpus={cpus},memdev=ram{node}"]
        return arguments


def parse_mib(size: str) -> int:
    match = re.fullmatch(r"(\d+)([MG])(iB)?", size, re.IGNORECASE)
    if not match:
        raise ToolError(f"{size!r} is not a size; write it like 6G or 4096M")
    return int(match[1]) * (1024 if match[2].upper() == "G" else 1)
