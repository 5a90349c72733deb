"""`density = "auto"`: each second, hand every node's controller its reading and apply the limits."""

import asyncio
import math
import time
from dataclasses import replace

from sandboxd.config import Config
from sandboxd.config.schema import AutoDensity
from sandboxd.engine.admission.ledger import Capacity
from sandboxd.engine.admission.queue import Admission
from sandboxd.engine.density.contention import Contention
from sandboxd.engine.density.controller import Goal, Reading, State, bounded, slowdown_of, step, tally
from sandboxd.host import journal
from sandboxd.host.pressure import Usage
from sandboxd.model.status import NodeLimit
from sandboxd.model.topology import Topology

_PERIOD = 1.0
_CPUS_PER_FLOOR = 4
# The floor stays up for a group this long after it last had to wait.
_GROUP_REMEMBERED = 600.0


def _shares(total: float, capacity: Capacity) -> dict[int, int]:
    """`total`, rounded up, divided among the nodes by their CPUs."""
    left, cpus, shares = math.ceil(total), sum(room.cpus for room in capacity.nodes.values()), {}
    for node, room in capacity.nodes.items():
        shares[node] = math.ceil(left * room.cpus / cpus)
        left, cpus = left - shares[node], cpus - room.cpus
    return shares


def goals(rule: AutoDensity, capacity: Capacity, largest_group: int) -> dict[int, Goal]:
    cpus = sum(room.cpus for room in capacity.nodes.values())
    unreserved = max(0.01, 1 - sum(capacity.reserves.values()))
    floor = max(rule.floor or cpus / _CPUS_PER_FLOOR, largest_group / unreserved)
    floors, ceilings = _shares(min(floor, capacity.density), capacity), _shares(capacity.density, capacity)
    # A node that admitted nothing would never learn that it has room again.
    return {
        node: Goal(rule.slowdown, room.cpus, max(1, floors[node]), max(1, ceilings[node]))
        for node, room in capacity.nodes.items()
    }


def starting_limits(rule: AutoDensity, capacity: Capacity) -> dict[int, int]:
    """Without a sweep's word, what would meet the target even if every sandbox computed all the time."""
    cpus = sum(room.cpus for room in capacity.nodes.values())
    return _shares(rule.start or int(cpus * rule.slowdown), capacity)


class Governor:
    def __init__(self, admission: Admission, contention: Contention, topology: Topology) -> None:
        self._admission = admission
        self._contention = contention
        self._cpus = {node.id: node.cpus for node in topology.usable()}
        self._rule = AutoDensity()
        self._states: dict[int, State] = {}
        self._changes: dict[int, tuple[int, float]] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._largest, self._largest_at = 0, 0.0
        self._waited = False
        admission.must_wait.add(self._make_room)

    def follow(self, config: Config, capacity: Capacity) -> None:
        """What has been learnt outlasts a reload, unless that names another start."""
        before, self._rule = self._rule, config.auto_density
        # First, so that no waiter is admitted under one setting's ceiling without the other's limits.
        self._admission.ledger.capacity = capacity
        if config.density != "auto":
            self.stop()
            return
        if self._states and before.start == self._rule.start:
            self._apply(self._bounded(self._states))
            return
        self.stop()
        self._contention.on = True
        starts = starting_limits(self._rule, capacity)
        self._apply(self._bounded({node: State(limit) for node, limit in starts.items()}))
        self._schedule(Usage.read())

    def stop(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer, self._states, self._contention.on = None, {}, False
            self._admission.ledger.limits = {}

    def describe(self, node: int) -> NodeLimit | None:
        if not (state := self._states.get(node)):
            return None
        goal, (changes, changed_at) = self._goals()[node], self._changes[node]
        return NodeLimit(
            limit=state.limit,
            floor=goal.floor,
            ceiling=goal.ceiling,
            target=goal.slowdown,
            slowdown=state.slowdown,
            reason=state.reason,
            changed_at=changed_at,
            changes=changes,
        )

    def _goals(self) -> dict[int, Goal]:
        return goals(self._rule, self._admission.ledger.capacity, self._largest)

    def _bounded(self, states: dict[int, State]) -> dict[int, State]:
        return {node: bounded(states[node], goal) for node, goal in self._goals().items()}

    def _make_room(self, count: int) -> None:
        if not self._states:
            return
        self._waited = True
        if count >= self._largest:
            self._largest, self._largest_at = count, time.monotonic()
            states = self._bounded(self._states)
            for node, state in states.items():
                if state.limit != self._states[node].limit:
                    states[node] = replace(state, reason=f"a group of {count} must fit")
            self._apply(states)

    def _schedule(self, before: Usage) -> None:
        self._timer = asyncio.get_running_loop().call_later(_PERIOD, self._tick, before)

    def _tick(self, before: Usage) -> None:
        usage = Usage.read()
        self._schedule(usage)
        admission, losses = self._admission, self._contention.collect()
        if usage.at - self._largest_at > _GROUP_REMEMBERED:
            self._largest, self._largest_at = admission.largest_waiting(), usage.at
        wanted = admission.held_by_density() if admission.queued else self._waited
        self._waited, states = False, {}
        for node, goal in self._goals().items():
            own = losses.get(node, ())
            reading = Reading(
                seconds=usage.at - before.at,
                leased=max([admission.ledger.leased(node=node), *(loss.leased for loss in own)]),
                wanted=wanted,
                busy=usage.busy_since(before, self._cpus[node]),
                slowdowns=tally(slowdown_of(loss.duration, loss.lost) for loss in own),
                lost=sum(loss.lost for loss in own),
                memory_stall=(usage.memory_stall - before.memory_stall) / (usage.at - before.at),
                memory_spare=usage.memory_spare,
            )
            states[node] = step(self._states[node], reading, goal)
        self._apply(states)

    def _apply(self, states: dict[int, State]) -> None:
        earlier, self._states = self._states, states
        for node, state in states.items():
            was = earlier[node].limit if node in earlier else None
            if state.limit != was:
                self._changes[node] = self._changes.get(node, (0, 0.0))[0] + 1, time.time()
                message = f"node {node} admits {state.limit}" + (f", not {was}" if was else "")
                journal.log(
                    "info", "density", f"{message}: {state.reason}", node=node, limit=state.limit, was=was
                )
        self._admission.set_limits({node: state.limit for node, state in states.items()})
