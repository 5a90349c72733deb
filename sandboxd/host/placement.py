"""Where a sandbox's threads may run: pure functions of the topology, shared by daemon and sweep."""

from dataclasses import dataclass

from sandboxd.errors import ConfigError
from sandboxd.model.topology import Node, Placement, Topology

# A VMM is idle unless its guest does I/O, so one core serves many.
_CORES_PER_VMM_CORE = 16


@dataclass(frozen=True)
class Seat:
    """The CPUs for one vCPU thread, and for the rest of its VMM. `index` tells equal seats apart."""

    index: int
    vcpu: frozenset[int]
    vmm: frozenset[int]


@dataclass(frozen=True)
class NodePlan:
    """The cpuset of a NUMA node's sandboxes, and its seats in the order of use.

    Each vCPU takes a seat. Where `seats` is None, any number of vCPUs share the cpuset.
    """

    node: int
    cpus: frozenset[int]
    mems: frozenset[int]
    seats: tuple[Seat, ...] | None


def plan_placement(topology: Topology, placement: Placement) -> dict[int, NodePlan]:
    """A plan for each usable NUMA node. Raises ConfigError where the host cannot provide the placement."""
    nodes = topology.usable()
    if placement == "unpinned":
        cpus = frozenset(cpu for node in nodes for cpu in node.cpus)
        mems = frozenset(node.memory_node for node in nodes)
        return {node.id: NodePlan(node.id, cpus, mems, None) for node in nodes}
    plans = {}
    for node in nodes:
        seats = None if placement == "shared" else _seats(node, placement)
        if seats != ():
            plans[node.id] = NodePlan(node.id, node.cpus, frozenset({node.memory_node}), seats)
    if not plans:
        need = (
            "SMT siblings, and this host has none in use"
            if placement == "siblings"
            else "two usable cores on a node, one of them for the VMM pool, and this host has one"
        )
        raise ConfigError(f"placement {placement!r} needs {need}", 'use "shared" or "core"')
    return plans


def seat_ceiling(plans: dict[int, NodePlan], vcpus: int) -> int | None:
    """How many sandboxes of `vcpus` the plans seat; None where they oversubscribe without bound."""
    if any(plan.seats is None for plan in plans.values()):
        return None
    return sum(len(plan.seats or ()) // vcpus for plan in plans.values())


def _seats(node: Node, placement: Placement) -> tuple[Seat, ...]:
    cores = node.cores
    pairs: list[tuple[tuple[int, ...], tuple[int, ...]]]
    if placement == "core":
        pairs = [(core, core) for core in cores]
    elif placement == "siblings":
        pairs = [(core[:1], core[1:]) for core in cores if len(core) > 1]
    elif placement == "two-per-core":
        # Both seats of a core go before the next core's, or low densities would measure "core".
        pairs = [((cpu,), (cpu,)) for core in cores for cpu in (core[0], core[-1])]
    else:
        split = max(1, len(cores) // _CORES_PER_VMM_CORE)
        pool = tuple(cpu for core in cores[:split] for cpu in core)
        depth = 1 if placement == "pinned-core" else max(map(len, cores))
        # Every core's first thread goes before any sibling.
        pairs = [((core[i],), pool) for i in range(depth) for core in cores[split:] if i < len(core)]
    return tuple(Seat(i, frozenset(vcpu), frozenset(vmm)) for i, (vcpu, vmm) in enumerate(pairs))
