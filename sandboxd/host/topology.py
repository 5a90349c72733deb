"""Read the host's topology from sysfs."""

import os
import re
from collections.abc import Set
from pathlib import Path

from msgspec.structs import replace

from sandboxd.errors import ConfigError
from sandboxd.model.topology import Cache, Node, Topology
from sandboxd.model.units import KIB, format_cpu_list, parse_cpu_list, parse_size

SYSFS = Path("/sys/devices/system")
# A NUMA node with fewer cores would give up over a quarter of its capacity.
_CORES_TO_SPARE_ONE = 4


def read_topology(sysfs: Path = SYSFS) -> Topology:
    online = _cpu_list(sysfs / "cpu/online")
    cores = {_siblings(sysfs, cpu) & online for cpu in online}
    folders = {int(path.name[4:]): path for path in sysfs.glob("node/node[0-9]*")}
    cpus = {node: _cpu_list(folder / "cpulist") & online for node, folder in folders.items()}
    memory = {node: _node_memory(folder) for node, folder in folders.items()}
    if not folders:  # a kernel without NUMA
        cpus, memory = {0: online}, {0: os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")}
    nodes = tuple(
        Node(
            id=node,
            cores=tuple(sorted(tuple(sorted(core & cpus[node])) for core in cores if core & cpus[node])),
            memory=memory[node],
            memory_node=node if memory[node] else _nearest_with_memory(folders[node], memory),
        )
        for node in sorted(cpus)
    )
    offline = _cpu_list(sysfs / "cpu/present") - online
    return Topology(nodes=nodes, caches=_caches(sysfs, online), offline=tuple(sorted(offline)))


def reserve(topology: Topology, wanted: Set[int] | None, allowed: Set[int]) -> Topology:
    """Keep `wanted` for the host, or by default the first core of each NUMA node that has enough cores.

    CPUs outside `allowed` belong to someone else already, and count as reserved.
    """
    online = {cpu for node in topology.nodes for cpu in node.cpus}
    if wanted is None:
        large = [
            node
            for node in topology.nodes
            if sum(not allowed.isdisjoint(core) for core in node.cores) >= _CORES_TO_SPARE_ONE
        ]
        wanted = {cpu for node in large for cpu in node.cores[0]}
    if unknown := wanted - online - set(topology.offline):
        raise ConfigError(
            f"host.reserved_cpus names CPU {format_cpu_list(unknown)}, which this host lacks",
            f"choose from {format_cpu_list(online)}",
        )
    reserved = replace(topology, reserved=tuple(sorted((online & wanted) | (online - allowed))))
    if not reserved.usable():
        raise ConfigError("host.reserved_cpus leaves no CPU for sandboxes", "reserve fewer")
    return reserved


def _cpu_list(path: Path) -> frozenset[int]:
    return parse_cpu_list(path.read_text()) if path.exists() else frozenset()


def _siblings(sysfs: Path, cpu: int) -> frozenset[int]:
    return _cpu_list(sysfs / f"cpu/cpu{cpu}/topology/thread_siblings_list") | {cpu}


def _node_memory(folder: Path) -> int:
    match = re.search(r"MemTotal:\s+(\d+) kB", (folder / "meminfo").read_text())
    return int(match[1]) * KIB if match else 0


def _nearest_with_memory(folder: Path, memory: dict[int, int]) -> int:
    distances = zip(map(int, (folder / "distance").read_text().split()), sorted(memory), strict=False)
    return min((distance, node) for distance, node in distances if memory[node])[1]


def _caches(sysfs: Path, online: frozenset[int]) -> tuple[Cache, ...]:
    caches = set()
    for cpu in online:
        for index in sysfs.glob(f"cpu/cpu{cpu}/cache/index[0-9]*"):
            level = int((index / "level").read_text())
            if level > 1 and (index / "size").exists() and "Instruction" not in (index / "type").read_text():
                shared = tuple(sorted(_cpu_list(index / "shared_cpu_list") & online))
                caches.add(Cache(level, parse_size((index / "size").read_text()), shared))
    return tuple(sorted(caches, key=lambda cache: (cache.level, cache.cpus)))
