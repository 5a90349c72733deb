"""What measured rollouts mean for a training step."""

import heapq
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from msgspec.structs import replace

from sandboxd.sweep.analysis.statistics import Floats, mean_maximum
from sandboxd.sweep.plan import Training

# Turns drawn for one prediction. The slowest of a step needs many steps' worth, within a bound on memory.
_FEWEST_DRAWS, _MOST_DRAWS, _STEPS_DRAWN = 300_000, 6_000_000, 40
# Later waves only add their mean time. The second bound is on the turns drawn for one host.
_WAVES_PLAYED, _TURNS_PLAYED = 32, 200_000
_MOST_PARTS = 8

#: The mean time of a rollout with this many at once, as a share of that at the measured density.
Pace = Callable[[Floats], Floats]


@dataclass(frozen=True)
class Step:
    """`amplification` is the step's time over the mean rollout's. `cost` is None without a price."""

    seconds: float
    amplification: float
    steps_per_hour: float
    hosts: int
    host_seconds: float
    cost: float | None


def predict_step(
    rounds: Floats,
    density: int,
    training: Training,
    pace: Pace | None = None,
    *,
    kept_full: bool = True,
    effort: float = 1.0,
) -> Step:
    """`rounds[r, i, t]` is the wall time of turn t of rollout i in round r, with its think time.

    With `pace`, a host that runs fewer than `density` is quicker. If the samples are from a host that was
    `kept_full`, that holds for stragglers too, as the host empties. `effort` scales the number of draws.
    """
    turns = training.turns or rounds.shape[2]
    hosts = training.hosts or math.ceil(training.rollouts / density)
    draws = min(_MOST_DRAWS, max(_FEWEST_DRAWS, _STEPS_DRAWN * training.waited_for * turns))
    mean_rollout = float(np.resize(rounds.mean(axis=(0, 1)), turns).sum())
    model = _Model(
        rounds, turns, int(draws * effort), None if training.trainer == "async" else pace, kept_full
    )
    waves = training.rollouts / (hosts * density)
    if training.trainer == "async":
        # No group waits for another, so too few hosts only limit the rate.
        group = model.wave(training.group_size, math.ceil(training.group_size / density))
        seconds = max(group, waves * mean_rollout)
    elif waves > 1 and pace and kept_full and training.trainer == "sync":
        seconds = model.queued(math.ceil(training.rollouts / hosts), density, hosts, mean_rollout)
    else:
        whole, rest = divmod(training.rollouts, hosts * density)
        seconds = sum(
            count * model.wave(size, min(hosts, size), each_turn=training.trainer == "turn")
            for count, size in ((whole, hosts * density), (1, rest))
            if count and size
        )
    hourly = hosts * training.host_price + training.gpu_price
    return Step(
        seconds=seconds,
        amplification=seconds / mean_rollout if mean_rollout else 1.0,
        steps_per_hour=3600 / max(seconds, 1e-9),
        hosts=hosts,
        host_seconds=hosts * seconds,
        cost=seconds / 3600 * hourly if training.priced else None,
    )


class Predict(Protocol):
    """`predict_step` for one cell."""

    def __call__(self, rounds: Floats, *, training: Training, effort: float) -> Step: ...


def steps_of_parts(predict: Predict, rounds: Floats, repeats: int, training: Training) -> list[float]:
    """The step's time by each repeat alone, or with under three repeats, by stretches of rounds."""
    count = min(repeats if repeats > 2 else len(rounds), len(rounds), _MOST_PARTS)
    parts = np.array_split(rounds, count)
    return [max(1e-9, predict(part, training=training, effort=0.3 / count).seconds) for part in parts]


def on_fewer_hosts(predict: Predict, rounds: Floats, density: int, training: Training) -> list[Step]:
    """The step on enough hosts for one wave, on half of those, and so on down to a sixteenth."""
    enough = math.ceil(training.rollouts / density)
    counts = sorted({math.ceil(enough / 2**halvings) for halvings in range(5)} - {training.hosts or enough})
    return [predict(rounds, training=replace(training, hosts=count), effort=0.1) for count in counts]


@dataclass(frozen=True)
class _Model:
    """Simulated hosts, whose rollouts are drawn from the measured rounds."""

    rounds: Floats
    turns: int
    draws: int
    pace: Pace | None
    kept_full: bool

    def wave(self, rollouts: int, hosts: int, *, each_turn: bool = False) -> float:
        """They all start at once, spread evenly."""
        sample = self._draw(math.ceil(rollouts / hosts))
        if each_turn:
            return sum(self._slowest(sample[:, :, turn], hosts) for turn in range(self.turns))
        return self._slowest(sample.sum(axis=2), hosts)

    def queued(self, each: int, density: int, hosts: int, mean_rollout: float) -> float:
        """A host gets `each` rollouts, and starts the next whenever one ends, as admission does."""
        played = max(2, min(_WAVES_PLAYED, _TURNS_PLAYED // (density * self.turns)))
        skipped = max(0, each // density - played)
        ends = []
        for walls in self._draw(each - skipped * density).sum(axis=2).tolist():
            running = sorted(walls[:density])
            for wall in walls[density:]:
                heapq.heapreplace(running, running[0] + wall)
            ends.append(running)
        return skipped * mean_rollout + self._slowest(np.array(ends), hosts)

    def _slowest(self, ends: Floats, hosts: int) -> float:
        """Of a host's rollouts, and then of the hosts."""
        if self.pace is None:
            return mean_maximum(ends.max(axis=1), hosts)
        if not self.kept_full:
            return mean_maximum(ends.max(axis=1) * self.pace(np.array([ends.shape[1]], np.float64)), hosts)
        stretches = np.diff(np.sort(ends, axis=1), axis=1, prepend=0)
        still_running = np.arange(ends.shape[1], 0, -1, dtype=np.float64)
        return mean_maximum(stretches @ self.pace(still_running), hosts)

    def _draw(self, rollouts: int) -> Floats:
        return _draw_hosts(self.rounds, rollouts, self.turns, self.draws, np.random.default_rng(0))


def _draw_hosts(rounds: Floats, rollouts: int, turns: int, draws: int, random: np.random.Generator) -> Floats:
    """`[host, rollout, turn]`. A host takes one round where that is wide and long enough, else several."""
    count, width, measured_turns = rounds.shape
    hosts = max(16, draws // (rollouts * turns))
    if hosts > count:
        hosts -= hosts % count  # every round equally often

    def block(taken: int, length: int) -> Floats:
        rows = random.permutation(hosts) % count if hosts >= count else random.choice(count, hosts, False)
        if taken * 16 < width:  # shuffling so wide a round costs much, and a repeat is rare
            columns = random.integers(width, size=(hosts, taken), dtype=np.int32)
        else:
            columns = random.permuted(np.tile(np.arange(width, dtype=np.int32), (hosts, 1)), axis=1)
        drawn: Floats = rounds[rows[:, None], columns[:, :taken], :length]
        return drawn

    def parts(total: int, size: int) -> list[int]:
        return [min(size, total - start) for start in range(0, total, size)]

    return np.concatenate(
        [
            np.concatenate([block(taken, length) for length in parts(turns, measured_turns)], axis=2)
            for taken in parts(rollouts, width)
        ],
        axis=1,
    )
