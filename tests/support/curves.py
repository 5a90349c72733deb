"""Seeded latency curves whose cliff is known."""

import numpy as np

from sandboxd.sweep.analysis.cliff import Cliff, Level, find_cliff, next_density
from sandboxd.sweep.analysis.statistics import percentiles

GRID = [4, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256]
TAILS = ("lognormal", "pareto", "spikes", "slow rounds")
SHAPES = ("jump", "queue", "tail only")


def _rollouts(random, tail, rounds, density):
    times = random.lognormal(0, 0.5 if tail == "lognormal" else 0.1, (rounds, density))
    if tail == "pareto":
        times *= 1 + random.pareto(2.5, times.shape)
    elif tail == "spikes":
        times *= np.where(random.random(times.shape) < 0.004, random.uniform(2, 30, times.shape), 1)
    elif tail == "slow rounds":
        times *= np.where(random.random((rounds, 1)) < 0.005, 3, random.lognormal(0, 0.1, (rounds, 1)))
    return times


def curve(seed, tail, shape=None, repeats=3):
    """The levels of a sweep with about 450 samples a cell, and the index of its cliff. No shape is flat."""
    random = np.random.default_rng([seed, TAILS.index(tail)])
    cliff = int(random.integers(3, len(GRID) - 1))
    levels = []
    for index, density in enumerate(GRID):
        rounds = max(3, -(-450 // repeats // density))
        times = _rollouts(random, tail, repeats * rounds, density)
        times *= random.lognormal(0, 0.07, repeats).repeat(rounds)[:, None]
        if shape == "jump" and index >= cliff:
            times *= 2.5
        elif shape == "queue":
            times *= max(1, 1.8 * density / GRID[cliff])
        elif shape == "tail only" and index >= cliff:
            times *= np.where(random.random(times.shape) < 0.08, 10, 1)
        numbers = np.arange(times.size) // density
        found = percentiles(times.ravel(), numbers, numbers // rounds, (50, 90, 99))
        levels.append(Level(density, times.size, *found))
    return levels, cliff if shape else None


def within_a_step(density, index):
    return density is not None and abs(GRID.index(density) - index) <= 1


def search(levels):
    """What `--auto` finds, and from how many cells."""
    seen, cliff = {}, Cliff(None, None, 0)
    while density := next_density(GRID, seen, cliff.density, bool(cliff.rising and not cliff.density)):
        seen[density] = levels[GRID.index(density)]
        cliff = find_cliff([seen[key] for key in sorted(seen)], 1.5)
    return cliff.density, len(seen)
