import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandboxd.sweep.analysis.cliff import Level, density_grid, find_cliff
from sandboxd.sweep.analysis.statistics import Estimate, percentiles
from tests.support.curves import GRID, SHAPES, TAILS, curve, search, within_a_step


def exact(p99s):
    return [Level(d, 10_000, *[Estimate(v, v, v)] * 3) for d, v in zip(GRID, p99s, strict=False)]


@pytest.mark.parametrize(
    ("p99s", "cliff"),
    [
        ([10], None),
        ([10, 30], 8),
        ([10, 10, 11, 14, 17, 40], 24),
        ([10, 10, 50, 10, 10], None),
        ([10, 10, 50, 10, 20, 20], 24),
        ([10, 12, 14, 16, 18, 20, 22, 24, 26, 28], 16),
        ([40, 10, 10, 10, 10, 10, 20, 20], 48),
    ],
)
def test_the_cliff_is_where_p99_goes_up_and_stays_up(p99s, cliff):
    assert find_cliff(exact(p99s), 1.5).density == cliff


def test_known_cliffs_are_found_within_a_step():
    curves = [curve(*case) for case in itertools.product(range(8), TAILS, SHAPES)]
    found = [within_a_step(find_cliff(levels, 1.5).density, cliff) for levels, cliff in curves]
    assert np.mean(found) >= 0.95


def test_flat_curves_get_no_cliff():
    curves = [curve(seed, tail, repeats=1 + seed % 3)[0] for seed in range(15) for tail in TAILS]
    assert np.mean([find_cliff(levels, 1.5).density is not None for levels in curves]) <= 0.05


def test_few_samples_at_low_densities_do_not_make_a_cliff():
    """The slowest of 5 is far below the p99 of 320, however flat the curve."""
    random, cliffs = np.random.default_rng(3), 0
    for _ in range(100):
        levels = []
        for density in (1, 2, 4, 8, 16, 32, 64):
            rounds = np.arange(5 * density) // density
            found = percentiles(1 + random.pareto(2.5, len(rounds)), rounds, rounds * 0, (50, 90, 99))
            levels.append(Level(density, len(rounds), *found))
        cliffs += find_cliff(levels, 1.5).density is not None
    assert cliffs <= 5


@pytest.mark.parametrize("cliff", range(1, 13))
def test_the_search_needs_at_most_half_of_the_grid(cliff):
    found, cells = search(exact([10] * cliff + [30] * (12 - cliff)))
    assert found == [*GRID, None][cliff]
    assert cells <= 6


@given(st.integers(1, 100), st.integers(1, 20_000))
def test_a_grid_rises_to_its_top_in_at_most_twelve_steps(lowest, highest):
    grid = density_grid(lowest, highest)
    assert grid == sorted(set(grid)) and grid[-1] == highest
    assert len(grid) <= 12
