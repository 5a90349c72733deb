"""How many sandboxes one NUMA node should admit: a pure function of what its commands have lost lately.

Each command's slowdown implies a density at which it would just have met the target. The limit is the
density at which 99 in 100 would have. docs/density.md gives the rules.
"""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

# A shorter command is judged as if it took this long, since one time slice would multiply it.
_SHORTEST = 0.05
_BINS_PER_E = 25
_TAIL, _ENOUGH_FOR_P99 = 0.01, 200
# The history is this long, or longer while it has too few commands or too few turns of each sandbox.
_SECONDS_KEPT, _COMMANDS_KEPT, _TURNS_KEPT, _READINGS_KEPT = 60.0, 1000, 8, 240
# The commands and seconds that a rise needs: far from the target, near it, and once it has been missed.
_SEARCHING, _NEARING, _SETTLED = (12, 2.0), (12, 5.0), (150, 20.0)
# A change aims this far from no slowdown to the target, so that noise does not undo it at once.
_AIM = 0.9
# With waiting creates and too few commands to judge by for this long, the limit rises a little.
_PATIENCE, _BLIND_RISE = 10.0, 1.25
_BUSY = 0.8
# Some sandboxes never take a turn.
_LONGEST_WAIT = 120.0
_FULL = 0.96
_LARGEST_RISE = 2.0
# Under this limit, one sandbox more is a larger step than the estimate ever dares.
_COARSE = 4
_DEAD_BAND = 0.02
# The workload has changed when a sandbox's need of CPU differs by this factor for this long.
_SHIFT, _SHIFT_SECONDS = 2.0, 5.0
_MEMORY_HOLD, _MEMORY_CUT, _MEMORY_STEP, _MEMORY_SPARE = 0.02, 0.1, 0.9, 0.05


@dataclass(frozen=True, slots=True)
class Goal:
    slowdown: float
    cpus: int
    floor: int
    ceiling: int


@dataclass(frozen=True)
class Reading:
    """One node, over `seconds`."""

    seconds: float
    #: The most that any of its commands ran beside.
    leased: float
    #: Whether a create waited for the limit.
    wanted: bool
    #: The share of the node's CPU time that was in use, by anything.
    busy: float
    #: The commands' slowdowns, from `tally`, and the seconds that they lost in all.
    slowdowns: tuple[tuple[float, int], ...] = ()
    lost: float = 0.0
    #: The share of the time in which something waited for memory, and the share of memory available.
    memory_stall: float = 0.0
    memory_spare: float = 1.0

    @cached_property
    def commands(self) -> int:
        return sum(count for _, count in self.slowdowns)


@dataclass(frozen=True, slots=True)
class State:
    limit: int
    #: Why the limit last changed.
    reason: str = "the starting point"
    #: The p99 of the history, where it has any command.
    slowdown: float | None = None
    #: Since the last rise or change of workload.
    history: tuple[Reading, ...] = ()
    #: The target has been missed under this workload, so a rise needs more evidence.
    wary: bool = False


def slowdown_of(duration: float, lost: float) -> float:
    """Sleeping and computing are the command's own time, however long they take."""
    return 1 + lost / max(duration - lost, _SHORTEST)


def tally(slowdowns: Iterable[float]) -> tuple[tuple[float, int], ...]:
    """Each slowdown to within 2%, and its count."""
    bins = Counter(round(math.log(slowdown) * _BINS_PER_E) for slowdown in slowdowns)
    return tuple((math.exp(index / _BINS_PER_E), count) for index, count in bins.items())


def bounded(state: State, goal: Goal) -> State:
    if state.limit < goal.floor:
        return replace(state, limit=goal.floor, reason=f"the floor is {goal.floor}")
    if state.limit > max(goal.ceiling, goal.floor):
        return replace(state, limit=max(goal.ceiling, goal.floor), reason=f"the ceiling is {goal.ceiling}")
    return state


def step(state: State, reading: Reading, goal: Goal) -> State:
    state = _remember(bounded(state, goal), reading, goal)
    wish = _cut(state, reading, goal) or _rise(state, reading, goal) or state
    limit = max(goal.floor, min(goal.ceiling, wish.limit))
    return state if limit == state.limit else replace(wish, limit=limit)


def _remember(state: State, reading: Reading, goal: Goal) -> State:
    kept = max(_COMMANDS_KEPT, _TURNS_KEPT * reading.leased)
    history = _newest((*state.history[-_READINGS_KEPT:], reading), kept, _SECONDS_KEPT)
    # Two turns of each sandbox, or the lull at a barrier would pass for a new workload.
    enough = max(_SEARCHING[0], 2 * reading.leased)
    recent = _newest(history, enough, _SHIFT_SECONDS)
    earlier, wary = history[: -len(recent)], state.wary
    if _seconds(earlier) >= _SHIFT_SECONDS and _commands(earlier) >= enough / 2:
        before, now = _need(earlier, goal), _need(recent, goal)
        if now * _SHIFT < before:  # the start of `recent` may still be of the old one
            history, wary = recent[len(recent) // 2 :], False
        elif now > before * _SHIFT:
            history = recent
    worst = sorted(((-slowdown, count) for one in history for slowdown, count in one.slowdowns))
    return replace(
        state, history=history, wary=wary, slowdown=-_first_percentile(worst, 1) if worst else None
    )


def _cut(state: State, reading: Reading, goal: Goal) -> State | None:
    """Cuts start from what was leased, not from the limit, so they do not pile up while long leases end."""
    if reading.memory_stall > _MEMORY_CUT and reading.leased:
        limit = min(state.limit, int(reading.leased * _MEMORY_STEP))
        reason = f"tasks waited for memory {reading.memory_stall:.0%} of the time"
        return replace(state, limit=limit, reason=reason, wary=True)
    if (state.slowdown or 1.0) <= goal.slowdown:
        return None
    # One unlucky command is no reason.
    safe = _safe_density(state.history, goal.cpus, 1 + (goal.slowdown - 1) * _AIM, least=2)
    if safe >= state.limit * (1 - _DEAD_BAND):
        return state
    # Rounding must not leave a small node over its target.
    return replace(state, limit=min(round(safe), state.limit - 1), reason=_measured(state, goal), wary=True)


def _rise(state: State, reading: Reading, goal: Goal) -> State | None:
    if not reading.wanted or reading.memory_stall > _MEMORY_HOLD or reading.memory_spare < _MEMORY_SPARE:
        return None
    history, limit, slowdown = state.history, state.limit, state.slowdown or 1.0
    commands, seconds = _commands(history), _seconds(history)
    far = slowdown - 1 < (goal.slowdown - 1) / 3
    if _stalled(state) or (far and commands < _SEARCHING[0] and seconds >= _PATIENCE and _idle(history)):
        return State(math.ceil(limit * _BLIND_RISE), "creates wait, and the CPUs have time to spare")
    enough, long_enough = _SETTLED if state.wary else _SEARCHING if far else _NEARING
    # New sandboxes may think before their first command, so each should have had its turn.
    needed = _SEARCHING[0] if seconds >= _LONGEST_WAIT else max(enough, reading.leased)
    if commands < needed or seconds < long_enough:
        return None
    # The worst of a few commands is well short of their p99.
    target = 1 + (goal.slowdown - 1) * _AIM * min(1.0, math.log(commands) / math.log(_ENOUGH_FOR_P99))
    # A large node shows nothing until it is full, and then each sandbox more joins the run queue.
    need = max(_need(history, goal), _need(_newest(history, 0, seconds / 3), goal), 1e-6)
    full = _FULL * goal.cpus / need + goal.cpus * (goal.slowdown - 1) / 4
    safe = min(_safe_density(history, goal.cpus, target, least=1), full)
    if far:  # what is leased may stay under the limit for good, as the next group does not fit
        safe = max(safe + max(0.0, limit - reading.leased), limit + 1)
    elif limit < _COARSE and not state.wary and _idle(history):
        safe = max(safe, limit + (slowdown * math.sqrt(1 + 1 / limit) <= goal.slowdown))
    rise = round(min(safe, limit * _LARGEST_RISE))
    if rise <= limit * (1 + (0 if far else _DEAD_BAND)):
        return None
    # Far from the target, the past would only hold the search back. Near it, bursts must be remembered.
    kept = history if state.wary and not far else ()
    return replace(state, limit=rise, reason=_measured(state, goal), history=kept)


def _measured(state: State, goal: Goal) -> str:
    return f"commands' p99 slowdown is {state.slowdown:.2f}, and the target {goal.slowdown:g}"


def _stalled(state: State) -> bool:
    """The leased sandboxes may be at a barrier, waiting for the very creates that the limit holds back."""
    patience = _SECONDS_KEPT if state.wary else _PATIENCE
    lately = _newest(state.history, 0, patience)
    waiting = all(one.wanted and not one.commands for one in lately)
    return waiting and _seconds(lately) >= patience and _idle(lately)


def _safe_density(history: Sequence[Reading], cpus: int, target: float, least: int) -> float:
    """The density at which all but a hundredth of the commands, or `least` less one, would meet `target`.

    The gain is how far density must move to change the slowdown by a given share. On a saturated node
    that is the share of sandboxes that are runnable. With CPU to spare, queueing theory adds -ln(busy).
    """
    busy = max(0.01, _busy(history))
    implied = []
    for one in history:
        leased = max(1.0, one.leased)
        gain = min(1.0, (cpus * busy + one.lost / one.seconds) / leased - math.log(busy))
        implied += [(leased * (1 + gain * (target / slow - 1)), count) for slow, count in one.slowdowns]
    return _first_percentile(sorted(implied), least)


def _first_percentile(counted: Sequence[tuple[float, int]], least: int) -> float:
    rank = max(least, int(_TAIL * sum(count for _, count in counted)) + 1)
    for value, count in counted:
        if (rank := rank - count) <= 0:
            return value
    return math.inf


def _newest(history: tuple[Reading, ...], commands: float, seconds: float) -> tuple[Reading, ...]:
    """The shortest end of the history that has this much of both."""
    for index in reversed(range(len(history))):
        commands, seconds = commands - history[index].commands, seconds - history[index].seconds
        if commands <= 0 and seconds <= 0:
            return history[index:]
    return history


def _commands(history: Sequence[Reading]) -> int:
    return sum(one.commands for one in history)


def _seconds(history: Sequence[Reading]) -> float:
    return sum(one.seconds for one in history)


def _busy(history: Sequence[Reading]) -> float:
    return min(1.0, sum(one.busy * one.seconds for one in history) / _seconds(history))


def _idle(history: Sequence[Reading]) -> bool:
    return _busy(history) < _BUSY


def _need(history: Sequence[Reading], goal: Goal) -> float:
    """The share of a CPU that one sandbox would use on an idle host."""
    leased = sum(one.leased * one.seconds for one in history)
    free = max(leased - sum(one.lost for one in history), 0.05 * leased, 1e-9)
    return goal.cpus * _busy(history) * _seconds(history) / free
