"""A bound on the commands that compute at once on each node, so that a burst takes turns, group by group.

Every wait and every hold is bounded, so commands that wait for each other cannot deadlock here.
"""

import asyncio
import math
import time
from collections import Counter, deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from sandboxd.config import schema
from sandboxd.trace.accounting import VMM_CPU
from sandboxd.trace.observer import Watch

# While any wait, the holders are looked at this often.
_LOOK = 0.03
# A holder that wanted a CPU for less of that time is asleep.
_AWAKE = 0.1


def demand_of(watch: Watch) -> float:
    """A sandbox's seconds so far on CPUs and, where that is known, in run queues."""
    if watch.tracked:
        return sum(watch.tracked.read(time.monotonic_ns())[:VMM_CPU]) / 1e9
    stats = watch.stats.read()
    if stats.ran is None:
        return watch.tree().ran
    return stats.ran + (stats.waited or 0.0)


@dataclass(eq=False)
class Ticket:
    """`demand` reads `demand_of` its sandbox."""

    node: int
    group: str
    demand: Callable[[], float]
    asked: float = field(default_factory=time.monotonic)
    waited: float = 0.0
    passed: float = 0.0
    looked: tuple[float, float] | None = None
    turn: asyncio.Event = field(default_factory=asyncio.Event)


@dataclass
class _Lane:
    seats: int = 1
    holders: set[Ticket] = field(default_factory=set)
    waiting: dict[str, deque[Ticket]] = field(default_factory=dict)
    looking: bool = False


class Gate:
    def __init__(self, counters: Counter[str]) -> None:
        self.rule = schema.Gate()
        self._counters = counters
        self._lanes: dict[int, _Lane] = {}
        #: Each group with a ticket out, on any node: when its first was asked for, and those it has.
        self._groups: dict[str, tuple[float, set[Ticket]]] = {}

    def follow(self, rule: schema.Gate, cpus: Mapping[int, float]) -> None:
        self.rule = rule
        for node, count in cpus.items():
            lane = self._lanes.setdefault(node, _Lane())
            lane.seats = math.ceil(count * rule.per_cpu)
            self._serve(lane)

    def waiting(self, node: int) -> int:
        return sum(map(len, self._lanes[node].waiting.values())) if node in self._lanes else 0

    async def enter(self, ticket: Ticket) -> None:
        """Unless this is cancelled, `leave` must follow."""
        lane = self._lanes.setdefault(ticket.node, _Lane())
        self._groups.setdefault(ticket.group, (ticket.asked, set()))[1].add(ticket)
        lane.waiting.setdefault(ticket.group, deque()).append(ticket)
        self._serve(lane)
        if ticket.turn.is_set():
            return
        self._counters["commands_gated"] += 1
        loop = asyncio.get_running_loop()
        if not lane.looking:
            lane.looking = True
            loop.call_soon(self._look, lane)
        timer = loop.call_later(self.rule.max_wait, self._let_through, lane, ticket)
        try:
            await ticket.turn.wait()
        except asyncio.CancelledError:
            self.leave(ticket)
            raise
        finally:
            timer.cancel()
        ticket.waited = time.monotonic() - ticket.asked

    def leave(self, ticket: Ticket) -> None:
        """Safe to repeat."""
        lane = self._lanes[ticket.node]
        self._let_through(lane, ticket)
        if ticket in lane.holders:
            lane.holders.remove(ticket)
            tickets = self._groups[ticket.group][1]
            tickets.remove(ticket)
            if not tickets:
                del self._groups[ticket.group]
            self._serve(lane)

    def _serve(self, lane: _Lane) -> None:
        while lane.waiting and (len(lane.holders) < lane.seats or not self.rule.enabled):
            oldest = min(lane.waiting, key=lambda group: self._groups[group][0])
            self._let_through(lane, lane.waiting[oldest][0])

    def _let_through(self, lane: _Lane, ticket: Ticket) -> None:
        if ticket.turn.is_set():
            return
        lane.waiting[ticket.group].remove(ticket)
        if not lane.waiting[ticket.group]:
            del lane.waiting[ticket.group]
        lane.holders.add(ticket)
        ticket.passed = time.monotonic()
        ticket.turn.set()

    def _look(self, lane: _Lane) -> None:
        """A command that sleeps gives up its seat for good, and so does one that would outlast any wait."""
        now = time.monotonic()
        for ticket in list(lane.holders) if lane.waiting else ():
            before, ticket.looked = ticket.looked, (now, ticket.demand())
            asleep = before and ticket.looked[1] - before[1] < _AWAKE * (now - before[0])
            if asleep or now - ticket.passed > self.rule.max_wait:
                self.leave(ticket)
        lane.looking = bool(lane.waiting)
        if lane.looking:
            asyncio.get_running_loop().call_later(_LOOK, self._look, lane)
