"""A seeded queueing model of a host, under the real controller and ledger.

Each node shares its CPUs among its runnable commands, and gets less done the more there are. No command
gets exactly its share, and the controller sees what each lost only through noise.
"""

import heapq
import itertools
import math
import random
from collections import deque
from dataclasses import dataclass, field

from sandboxd.config import parse_config
from sandboxd.engine.admission.ledger import Ledger, Need, host_capacity
from sandboxd.engine.density.controller import Reading, State, slowdown_of, step, tally
from sandboxd.engine.density.governor import goals, starting_limits
from sandboxd.model.topology import Node, Topology
from sandboxd.model.units import MIB, TIB

_NEED = Need("python", 1, MIB, MIB)
# Caches make each further command on a CPU cost this share of its speed.
_THRASH = 0.02
_UNFAIRNESS, _MEASURING_NOISE = 0.15, 0.1


@dataclass(frozen=True)
class Work:
    """Mean seconds of each turn. `tail` is the sigma of a lognormal `cpu`."""

    cpu: float
    think: float
    sleep: float = 0.0
    tail: float = 0.5
    turns: int = 8
    group: int = 1
    #: A group's members begin each turn together.
    barrier: bool = False
    #: This share of all turns is put off to the next multiple of `period`.
    bunched: float = 0.0
    period: float = 15.0


@dataclass(eq=False)
class _Group:
    size: int
    turns: int
    asked: float
    grants: list = field(default_factory=list)
    busy: int = 0


@dataclass
class _Node:
    cpus: int
    running: list = field(default_factory=list)
    #: The CPU seconds that one command would have had by `at`, had it run all along.
    served: float = 0.0
    at: float = 0.0
    used: float = 0.0
    leased: int = 0
    seen: list = field(default_factory=list)

    def speed(self):
        crowd = max(1.0, len(self.running) / self.cpus)
        return 1 / crowd / (1 + _THRASH * (crowd - 1))

    def advance(self, now):
        self.served += (now - self.at) * self.speed()
        self.used += (now - self.at) * min(self.cpus, len(self.running))
        self.at = now

    def next_end(self):
        return self.at + (self.running[0][0] - self.served) / self.speed() if self.running else math.inf


class SimulatedHost:
    """Creates never run out. `work` gives the workload at a time. `density` None is "auto"."""

    def __init__(self, work, *, density=None, seed=0, nodes=3, cpus=64, **rule):
        layout = tuple(
            Node(id=n, cores=tuple((n * cpus + c,) for c in range(cpus)), memory=TIB, memory_node=n)
            for n in range(nodes)
        )
        self._config = parse_config({"density": density or "auto", "auto_density": rule})
        self._ledger = Ledger(host_capacity(self._config, Topology(nodes=layout), TIB))
        self._states = {}
        if density is None:
            starts = starting_limits(self._config.auto_density, self._ledger.capacity)
            self._states = {node: State(limit) for node, limit in starts.items()}
            self._ledger.limits = starts
        self._work = work if callable(work) else lambda _: work
        self._random = random.Random(seed)
        self._nodes = [_Node(cpus) for _ in range(nodes)]
        self._events, self._order, self._line = [], itertools.count(), deque()
        self._largest = 0
        self.now = 0.0
        #: Each as (when, what): a command's true slowdown, the limit, and a group's size and wait for room.
        self.commands, self.limits, self.admitted = [], [], []
        self._at(0.0, self._admit)
        self._at(1.0, self._tick)

    def run(self, until):
        while self.now < until:
            node = min(self._nodes, key=_Node.next_end)
            if node.next_end() <= self._events[0][0]:
                self.now = max(self.now, node.next_end())
                node.advance(self.now)
                self._computed(node, *heapq.heappop(node.running)[2:])
            else:
                self.now, _, action, arguments = heapq.heappop(self._events)
                action(*arguments)
        return self

    def ask(self, size):
        """One more group joins the line."""
        self._line.append(_Group(size, self._work(self.now).turns, self.now))
        self._largest = max(self._largest, size)

    def p99(self, since, until=math.inf):
        slowdowns = sorted(slowdown for at, slowdown in self.commands if since <= at < until)
        return slowdowns[len(slowdowns) * 99 // 100]

    def rate(self, since, until=math.inf):
        return sum(since <= at < until for at, _ in self.commands) / (min(until, self.now) - since)

    def _at(self, when, action, *arguments):
        heapq.heappush(self._events, (when, next(self._order), action, arguments))

    def _admit(self):
        while True:
            work = self._work(self.now)
            if not self._line:
                self.ask(work.group)
            group = self._line[0]
            if not (grants := self._ledger.take(_NEED, group.size, {})):
                return
            self._line.popleft()
            self.admitted.append((self.now, (group.size, self.now - group.asked)))
            group.grants = grants
            turns = max(1, round(group.turns * self._random.uniform(0.5, 1.5)))
            self._turn(group, grants, turns)

    def _turn(self, group, grants, turns):
        work = self._work(self.now)
        together = self._think(work)
        for grant in grants:
            group.busy += 1
            self._at(together if work.barrier else self._think(work), self._start, group, grant, turns)

    def _think(self, work):
        until = self.now + work.think * self._random.gammavariate(3, 1 / 3)
        return math.ceil(until / work.period) * work.period if self._random.random() < work.bunched else until

    def _start(self, group, grant, turns):
        work, node = self._work(self.now), self._nodes[grant.node]
        cpu = work.cpu * self._random.lognormvariate(-(work.tail**2) / 2, work.tail)
        node.advance(self.now)
        command = (self.now, cpu, work.sleep * self._random.expovariate(1), group, grant, turns)
        heapq.heappush(node.running, (node.served + cpu, next(self._order), *command))

    def _computed(self, node, began, cpu, sleep, group, grant, turns):
        lost = max(0.0, self.now - began - cpu) * self._random.lognormvariate(0, _UNFAIRNESS)
        self._at(self.now + sleep, self._ended, node, cpu + sleep, lost, group, grant, turns)

    def _ended(self, node, own, lost, group, grant, turns):
        self.commands.append((self.now, slowdown_of(own + lost, lost)))
        measured = lost * self._random.lognormvariate(0, _MEASURING_NOISE)
        node.seen.append((own + measured, measured))
        group.busy -= 1
        barrier = self._work(self.now).barrier
        if turns > 1 and not barrier:
            self._turn(group, [grant], turns - 1)
        elif turns > 1 and not group.busy:
            self._turn(group, group.grants, turns - 1)
        elif not group.busy:
            for held in group.grants:
                self._ledger.give_back(held)
            self._admit()

    def _tick(self):
        wanted = goals(self._config.auto_density, self._ledger.capacity, self._largest)
        for index, state in self._states.items():
            node = self._nodes[index]
            node.advance(self.now)
            reading = Reading(
                seconds=1.0,
                leased=max(node.leased, self._ledger.leased(node=index)),
                wanted=True,
                busy=node.used / node.cpus,
                slowdowns=tally(slowdown_of(*command) for command in node.seen),
                lost=sum(lost for _, lost in node.seen),
            )
            node.used, node.seen, node.leased = 0.0, [], self._ledger.leased(node=index)
            self._states[index] = step(state, reading, wanted[index])
        self._ledger.limits = {index: state.limit for index, state in self._states.items()}
        self.limits.append((self.now, self._ledger.density))
        self._admit()
        self._at(self.now + 1, self._tick)
