"""What is leased and what is left: the arithmetic of admission, with no clock and no I/O."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

from sandboxd.config import Config
from sandboxd.host.placement import NodePlan, plan_placement
from sandboxd.model.template import Recipe
from sandboxd.model.topology import Topology

_VCPUS_PER_CPU = 16
#: The default of `host.memory_overcommit`.
MEMORY_OVERCOMMIT = 1.5
# The default ceiling of `density = "auto"`. The probes have rows for as many.
_MOST_PER_CPU = 64
# A node with no warm clone must be this many vCPUs per CPU less loaded to be chosen.
_COLD_HANDICAP = 0.5
#: The setting behind each thing that can run out.
SETTINGS = {
    "density": "density",
    "vcpus": "host.cpu_overcommit",
    "memory": "host.memory_overcommit",
    "disk": "host.disk_overcommit",
    "seats": "placement",
    "reserve": "another template's reserve",
}


@dataclass(frozen=True, slots=True)
class Need:
    template: str
    vcpus: int
    memory: int
    disk: int
    #: The pool that it will take from, whose ready clones sway the choice of a NUMA node.
    pool: str = field(default="", compare=False)

    @classmethod
    def of(cls, template: str, recipe: Recipe, pool: str = "") -> "Need":
        return cls(template, recipe.vcpus, recipe.memory, recipe.disk, pool)

    def __reduce__(self) -> tuple[object, ...]:
        """Each create of a worker's pickles one twice, and a dataclass's own way is slow."""
        return Need, (self.template, self.vcpus, self.memory, self.disk, self.pool)

    def amounts(self) -> dict[str, int]:
        return {"density": 1, "vcpus": self.vcpus, "memory": self.memory, "disk": self.disk}


@dataclass(frozen=True, slots=True)
class Grant:
    need: Need
    node: int
    #: Indices into the node's seats, where its placement has any.
    seats: tuple[int, ...] = ()

    def __reduce__(self) -> tuple[object, ...]:
        return Grant, (self.need, self.node, self.seats)


@dataclass(frozen=True)
class Left:
    """What a host and each of its NUMA nodes have left, by the kinds of `Need.amounts` that they limit."""

    host: dict[str, int]
    nodes: list[dict[str, int]]

    def room(self, need: Need) -> int:
        """As `Ledger.room`, for another host to work out."""
        amounts = need.amounts()

        def fits(left: Mapping[str, int]) -> int:
            return min((_times(left[kind], amounts[kind]) for kind in left.keys() & amounts), default=0)

        return min(fits(self.host), sum(map(fits, self.nodes)))


@dataclass(frozen=True)
class NodeRoom:
    plan: NodePlan
    cpus: int
    vcpus: float
    memory: float


@dataclass(frozen=True)
class Capacity:
    density: int
    disk: float
    nodes: Mapping[int, NodeRoom]
    #: The share of everything that is kept for a template.
    reserves: Mapping[str, float] = field(default_factory=dict)
    #: Whether an idle sandbox counts by what it really holds. A limit that an operator sets is firm.
    discounts_idle: bool = False

    def totals(self) -> dict[str, float]:
        return {
            "density": self.density,
            "vcpus": sum(node.vcpus for node in self.nodes.values()),
            "memory": sum(node.memory for node in self.nodes.values()),
            "disk": self.disk,
        }


def host_capacity(config: Config, topology: Topology, store_size: int) -> Capacity:
    """Raises ConfigError where the host cannot provide the placement."""
    host, usable = config.host, {node.id: node for node in topology.usable()}
    ratio = host.cpu_overcommit or (math.inf if config.density else _VCPUS_PER_CPU)
    memory = {node.id: node.memory for node in topology.nodes}
    sharers = Counter(node.memory_node for node in usable.values())
    nodes = {}
    for index, plan in plan_placement(topology, config.placement).items():
        cpus, home = len(usable[index].cpus), usable[index].memory_node
        own = memory[home] / sharers[home]
        nodes[index] = NodeRoom(plan, cpus, cpus * ratio, own * (host.memory_overcommit or MEMORY_OVERCOMMIT))
    if config.density == "auto":
        rule = config.auto_density
        most = _MOST_PER_CPU * sum(node.cpus for node in nodes.values())
        density = rule.ceiling or max(most, rule.floor or 0)
    else:
        density = config.density or max(1, int(sum(node.vcpus for node in nodes.values())))
    return Capacity(
        density, store_size * host.disk_overcommit, nodes, discounts_idle=not host.memory_overcommit
    )


class Ledger:
    def __init__(self, capacity: Capacity) -> None:
        self.capacity = capacity
        #: Under `density = "auto"`, the most that each node admits for now. `ceiling` ignores them.
        self.limits: Mapping[int, int] = {}
        #: On each NUMA node, the memory that idle sandboxes have and do not use. `ceiling` ignores it.
        self.unused: Counter[int] = Counter()
        #: The NUMA nodes that are short of memory, whatever is leased there.
        self.short: frozenset[int] = frozenset()
        self._host: Counter[str] = Counter()
        self._by_node: dict[int, Counter[str]] = defaultdict(Counter)
        self._by_template: dict[str, Counter[str]] = defaultdict(Counter)
        self._seats: dict[int, Counter[int]] = defaultdict(Counter)

    @property
    def density(self) -> int:
        return min(self.capacity.density, sum(self.limits.values())) if self.limits else self.capacity.density

    def leased(self, *, node: int | None = None, template: str | None = None) -> int:
        if node is not None:
            return self._by_node[node]["density"]
        if template is not None:
            return self._by_template[template]["density"] if template in self._by_template else 0
        return self._host["density"]

    def templates(self) -> list[str]:
        """Those that have leases."""
        return list(self._by_template)

    def room(self, need: Need) -> tuple[int, str]:
        """How many more would fit now, and what runs out first."""
        fits = [
            (_times(self.density - self._host["density"], 1), "density"),
            (_times(self.capacity.disk - self._host["disk"], need.disk), "disk"),
        ]
        on_nodes = [self._node_room(node, need) for node in self.capacity.nodes]
        fits.append((sum(count for count, _ in on_nodes), min(on_nodes)[1]))
        if self.capacity.reserves:
            amounts = need.amounts()
            for kind, total in self._totals().items():
                if math.isfinite(total):
                    kept = self._kept_from(need.template, kind, total)
                    fits.append((_times(total - self._host[kind] - kept, amounts[kind]), "reserve"))
        return min(fits, key=lambda fit: fit[0])

    def ceiling(self, need: Need) -> tuple[int, str]:
        """As `room`, on an empty host."""
        return Ledger(self.capacity).room(need)

    def left(self) -> Left:
        """For a template that has no reserve."""

        def finite(amounts: Mapping[str, float]) -> dict[str, int]:
            return {kind: int(amount) for kind, amount in amounts.items() if math.isfinite(amount)}

        totals, nodes = self._totals(), []
        for node, room in self.capacity.nodes.items():
            used, seats = (
                self._by_node[node],
                math.inf if room.plan.seats is None else len(self._free_seats(node)),
            )
            left = {
                "density": self.limits.get(node, math.inf) - used["density"],
                "vcpus": min(room.vcpus - used["vcpus"], seats),
                "memory": self._memory_left(node),
            }
            nodes.append(finite(left))
        host = {
            kind: total - self._host[kind] - self._kept_from("", kind, total)
            for kind, total in totals.items()
        }
        return Left(finite(host), nodes)

    def within_reserve(self, need: Need, count: int) -> bool:
        share = self.capacity.reserves.get(need.template, 0.0)
        used, totals = self._by_template.get(need.template, Counter()), self._totals()
        return share > 0 and all(
            used[kind] + count * amount <= share * totals[kind] for kind, amount in need.amounts().items()
        )

    def take(self, need: Need, count: int, warm: Mapping[int, int]) -> list[Grant] | None:
        """All or none. `warm` counts each node's ready clones."""
        if self.room(need)[0] < count:
            return None
        ready, grants = defaultdict(int, warm), []

        def preference(node: int) -> tuple[float, float, int]:
            cpus = self.capacity.nodes[node].cpus
            load = self._by_node[node]["vcpus"] / cpus
            # Limits keep loads unequal. By load alone, a group and so its bursts would fall on one node.
            members = (warm.get(node, 0) - ready[node]) / cpus if self.limits else 0.0
            return members, load + (0 if ready[node] > 0 else _COLD_HANDICAP), -ready[node]

        for _ in range(count):
            node = min((n for n in self.capacity.nodes if self._node_room(n, need)[0]), key=preference)
            ready[node] -= 1
            grants.append(Grant(need, node, tuple(self._free_seats(node)[: need.vcpus])))
            self.enter(grants[-1])
        return grants

    def enter(self, grant: Grant) -> None:
        """Count a grant whether it fits or not, as for a sandbox that is running already."""
        self._count(grant, 1)

    def give_back(self, grant: Grant) -> None:
        self._count(grant, -1)
        if not self._by_template[grant.need.template]["density"]:
            del self._by_template[grant.need.template]

    def _totals(self) -> dict[str, float]:
        totals = self.capacity.totals()
        if self.capacity.discounts_idle:
            totals["memory"] += self.unused.total()
        if self.limits:
            totals["density"] = self.density
        return totals

    def _count(self, grant: Grant, sign: int) -> None:
        amounts = grant.need.amounts().items()
        for account in (self._host, self._by_node[grant.node], self._by_template[grant.need.template]):
            for kind, amount in amounts:
                account[kind] += sign * amount
        for seat in grant.seats:
            self._seats[grant.node][seat] += sign

    def _kept_from(self, template: str, kind: str, total: float) -> float:
        return sum(
            max(0.0, share * total - self._by_template.get(other, Counter())[kind])
            for other, share in self.capacity.reserves.items()
            if other != template
        )

    def _free_seats(self, node: int) -> list[int]:
        seats = self.capacity.nodes[node].plan.seats or ()
        return [seat.index for seat in seats if not self._seats[node][seat.index]]

    def _memory_left(self, node: int) -> float:
        if node in self.short:
            return 0
        unused = self.unused[node] if self.capacity.discounts_idle else 0
        return self.capacity.nodes[node].memory - max(0, self._by_node[node]["memory"] - unused)

    def _node_room(self, node: int, need: Need) -> tuple[int, str]:
        room, used = self.capacity.nodes[node], self._by_node[node]
        fits = [(_times(self._memory_left(node), need.memory), "memory")]
        if math.isfinite(room.vcpus):
            fits.append((_times(room.vcpus - used["vcpus"], need.vcpus), "vcpus"))
        if node in self.limits:
            fits.append((_times(self.limits[node] - used["density"], 1), "density"))
        if room.plan.seats is not None:
            fits.append((len(self._free_seats(node)) // need.vcpus, "seats"))
        return min(fits)


def _times(left: float, amount: int) -> int:
    return max(0, int(left // amount))
