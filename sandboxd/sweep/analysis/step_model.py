"""What measured rollouts mean for a training step."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from sandboxd.sweep.analysis.statistics import Floats, mean_maximum
from sandboxd.sweep.plan import Training

# Turns drawn for one prediction. The slowest of a step needs many steps' worth, within a bound on memory.
_FEWEST_DRAWS, _MOST_DRAWS, _STEPS_DRAWN = 300_000, 6_000_000, 40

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


def predict_step(rounds: Floats, density: int, training: Training, pace: Pace | None = None) -> Step:
    """`rounds[r, i, t]` is the wall time of turn t of rollout i in round r, with its think time.

    Every rollout of a step starts at once, on as many hosts as that takes. Give `pace` for samples from a
    host that was kept full: at a barrier it empties, and its stragglers speed up.
    """
    turns = training.turns or rounds.shape[2]
    rollouts = training.batch_size * training.group_size
    hosts = math.ceil(rollouts / density)
    waited_for = training.group_size if training.trainer == "async" else rollouts
    spread_over = math.ceil(waited_for / density)
    draws = min(_MOST_DRAWS, max(_FEWEST_DRAWS, _STEPS_DRAWN * waited_for * turns))
    random = np.random.default_rng(0)

    def slowest(times: Floats) -> float:
        """Of a host's rollouts, and then of the hosts."""
        if pace is None or training.trainer == "async":
            return mean_maximum(times.max(axis=1), spread_over)
        stretches = np.diff(np.sort(times, axis=1), axis=1, prepend=0)
        still_running = np.arange(times.shape[1], 0, -1, dtype=np.float64)
        return mean_maximum(stretches @ pace(still_running), spread_over)

    sample = _draw_hosts(rounds, math.ceil(waited_for / spread_over), turns, draws, random)
    if training.trainer == "turn":
        seconds = sum(slowest(sample[:, :, turn]) for turn in range(turns))
    else:
        seconds = slowest(sample.sum(axis=2))
    mean_rollout = float(np.resize(rounds.mean(axis=(0, 1)), turns).sum())
    priced = training.host_price or training.gpu_price
    return Step(
        seconds=seconds,
        amplification=seconds / mean_rollout if mean_rollout else 1.0,
        steps_per_hour=3600 / max(seconds, 1e-9),
        hosts=hosts,
        host_seconds=hosts * seconds,
        cost=seconds / 3600 * (hosts * training.host_price + training.gpu_price) if priced else None,
    )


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
