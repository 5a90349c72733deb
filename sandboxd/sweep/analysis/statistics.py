"""Percentiles with intervals, and the expected slowest of a group.

Samples of one round share their luck, and so do the rounds of one repeat. Both functions allow for that.
"""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]

_Z95 = 1.96
# Student's t for 95%, from two values up.
_T95 = (12.71, 4.30, 3.18, 2.78, 2.57, 2.45, 2.36)
#: With fewer, the nearest-rank p99 is the slowest sample.
ENOUGH_FOR_P99 = 100


@dataclass(frozen=True)
class Estimate:
    """A percentile and its 95% interval. `high` is infinite where the samples are too few to bound it."""

    value: float
    low: float
    high: float


def rank(count: int, percent: int) -> int:
    """The nearest rank, from 1."""
    return max(1, -(-count * percent // 100))


def percentiles(values: Floats, rounds: Ints, repeats: Ints, percents: tuple[int, ...]) -> list[Estimate]:
    """`rounds` and `repeats` number each sample's round and repeat, from 0.

    The interval holds the values that the right share of samples could plausibly exceed. That count is
    binomial at best, and varies more where slow samples bunch in a few rounds or repeats.
    """
    order = np.argsort(values)[::-1]
    falling, count = values[order], len(values)
    clusters = [(ids[order], np.bincount(ids) / count) for ids in (rounds, repeats) if ids.any()]

    def bunching(slowest: int) -> float:
        """The variance of the number of samples that are as slow as the `slowest` first."""
        variance = 0.0
        for ids, shares in clusters:
            surplus = np.bincount(ids[:slowest], minlength=len(shares)) - slowest * shares
            variance = max(variance, float(surplus @ surplus) * len(shares) / (len(shares) - 1))
        return variance

    def estimate(percent: int) -> Estimate:
        at = count - rank(count, percent)
        expected = count * (1 - percent / 100)
        binomial = expected * percent / 100

        def too_many(slowest: int) -> bool:
            return slowest - 0.5 - expected >= _Z95 * math.sqrt(max(binomial, bunching(slowest)))

        # Doubling first keeps the search near the percentile, where each look is cheap.
        reach = max(1, math.ceil(_Z95 * math.sqrt(binomial)))
        while at + reach < count and not too_many(at + reach):
            reach *= 2
        low = bisect_left(range(count), True, at, min(at + reach, count - 1), key=lambda i: too_many(i + 1))
        high = min(at, math.floor(expected - _Z95 * math.sqrt(max(binomial, bunching(at)))))
        return Estimate(
            float(falling[at]), float(falling[low]), float(falling[high]) if high >= 0 else math.inf
        )

    return [estimate(percent) for percent in percents]


def doubt_factor(values: Sequence[float]) -> float | None:
    """The factor, either way, of the 95% interval of their geometric mean. None for a single value."""
    if len(values) < 2:
        return None
    error = np.std(np.log(values), ddof=1) / math.sqrt(len(values))
    return math.exp(_T95[min(len(values) - 2, len(_T95) - 1)] * error)


def round_table(values: Floats, rounds: Ints) -> Ints:
    """Indexes of the samples, a row for each round, rising by value.

    A round of an odd size is stretched or thinned to the usual one, and keeps its slowest sample.
    """
    order = np.argsort(values)
    # A stable sort of small integers is a radix sort, and several times quicker than lexsort.
    keys = rounds[order].astype(np.min_scalar_type(int(rounds.max())))
    order = order[np.argsort(keys, kind="stable")]
    sizes = np.bincount(rounds)
    width = int(np.sort(sizes)[len(sizes) // 2])
    within = (np.arange(1, width + 1) * sizes[:, None] - 1) // width
    table: Ints = order[(np.cumsum(sizes) - sizes)[:, None] + within]
    return table


def mean_slowest(table: Floats, group: int) -> float:
    """The exact mean of the slowest of `group` samples, from a table whose rows are rising rounds.

    A group comes from one round. One that is larger takes whole rounds, and the rest from one more.
    """
    rows, width = table.shape
    whole, rest = divmod(group, width)
    # The chance that all of `rest` draws from a row fall within its first j columns.
    columns = np.arange(width, 0, -1)
    within = np.append(1.0, np.cumprod(np.clip((columns - rest) / columns, 0, 1)))[::-1]
    if not whole:
        return float(table.mean(axis=0) @ np.diff(within))
    if not rest:
        return mean_maximum(table[:, -1], whole)
    order = np.argsort(table, axis=None)
    column = order % width
    below = (np.cumsum(column == width - 1) / rows) ** whole * np.cumsum(np.diff(within)[column]) / rows
    return float(table.ravel()[order] @ np.diff(below, prepend=0))


def mean_maximum(values: Floats, draws: int) -> float:
    """The exact mean of the largest of `draws` independent draws from `values`."""
    below = (np.arange(len(values) + 1) / len(values)) ** draws
    return float(np.sort(values) @ np.diff(below))
