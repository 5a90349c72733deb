"""The host's CPUs and memory, and the ways of placing sandboxes on them."""

from typing import Literal

from msgspec import Struct

Placement = Literal["unpinned", "shared", "core", "siblings", "pinned", "two-per-core", "pinned-core"]


class Cache(Struct, frozen=True):
    level: int
    size: int
    cpus: tuple[int, ...]


class Node(Struct, frozen=True, kw_only=True):
    """A NUMA node. Each of `cores` lists its online SMT siblings.

    `memory_node` is the node itself, or the nearest one with memory where it has none.
    """

    id: int
    cores: tuple[tuple[int, ...], ...]
    memory: int
    memory_node: int

    @property
    def cpus(self) -> frozenset[int]:
        return frozenset(cpu for core in self.cores for cpu in core)


class Topology(Struct, frozen=True, kw_only=True):
    """`reserved` CPUs are kept for the host. `caches` are the data and unified ones from level 2."""

    nodes: tuple[Node, ...]
    caches: tuple[Cache, ...] = ()
    offline: tuple[int, ...] = ()
    reserved: tuple[int, ...] = ()

    def usable(self) -> tuple[Node, ...]:
        """The NUMA nodes that can run sandboxes, without their reserved CPUs."""
        nodes = []
        for node in self.nodes:
            cores = [tuple(cpu for cpu in core if cpu not in self.reserved) for core in node.cores]
            if kept := tuple(filter(None, cores)):
                nodes.append(Node(id=node.id, cores=kept, memory=node.memory, memory_node=node.memory_node))
        return tuple(nodes)
