"""Find the density from which the tail stays high, and choose where to measure next."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from statistics import fmean, median, median_low

from sandboxd.sweep.analysis.statistics import Estimate

# Any more, and a slow rise would lift the level that it is measured against.
_BASELINE_CELLS = 5
# Whole cells run fast or slow by about this factor, which their own samples cannot show.
_DRIFT = 1.04
_UNSEEN_TAIL = math.log(3)
GRID_SIZE = 12


@dataclass(frozen=True)
class Level:
    """The latencies at one density."""

    density: int
    samples: int
    p50: Estimate
    p90: Estimate
    p99: Estimate

    def at(self, percent: int) -> Estimate:
        return {50: self.p50, 90: self.p90, 99: self.p99}[percent]


@dataclass(frozen=True)
class Cliff:
    """`threshold` is the p99 to stay under. From `rising` it is exceeded, though perhaps by chance."""

    density: int | None
    rising: int | None
    threshold: float


def find_cliff(levels: Sequence[Level], factor: float) -> Cliff:
    """`levels` rise in density."""
    base = _baseline(levels)
    threshold = factor * median_low(level.p99.value for level in base)
    start = len(levels)
    while start > 1 and levels[start - 1].p99.value > threshold:
        start -= 1
    high = levels[start:]
    rising = high[0].density if high else None
    # The stretch as a whole must be beyond doubt. It then begins at the first density that is likely in it.
    if not any(_evidence(high[i:], base, factor) >= 1 for i in range(len(high))):
        return Cliff(None, rising, threshold)
    first = next((level for level in high if _evidence([level], base, factor) >= 0.5), high[-1])
    return Cliff(first.density, rising, threshold)


def _baseline(levels: Sequence[Level]) -> list[Level]:
    """The lowest density, and those of the next few that are no slower."""
    base = [levels[0]]
    for level in levels[1 : min(_BASELINE_CELLS, (len(levels) + 1) // 2)]:
        if _evidence([level], base, _DRIFT) < 1:
            base.append(level)
    return base


def _evidence(levels: Sequence[Level], base: Sequence[Level], factor: float) -> float:
    """How far `levels` are above `factor` times the baseline, where 1 is the reach of noise.

    A p99 is noisy, so a rise that also shows lower in the distribution counts as evidence for it.
    """
    scores = []
    for percent in (50, 90, 99):
        own = [level.at(percent) for level in levels]
        usual = median_low(_log(level.at(percent).value) for level in base)
        rise = fmean(_log(estimate.value) for estimate in own) - usual - math.log(factor)
        downward = math.hypot(*(_log(e.value * _DRIFT) - _log(e.low) for e in own)) / len(own)
        scores.append(rise / max(1e-9, math.hypot(downward, _upward_doubt(base, percent))))
    return max(scores)


def _upward_doubt(base: Sequence[Level], percent: int) -> float:
    """How much higher the baseline could really be, as a logarithm."""
    estimates = [level.at(percent) for level in base]
    if math.isfinite(doubt := median(_log(e.high) - _log(e.value) for e in estimates)):
        # Four cells or more seldom all fall short, so the highest of them is a bound as well.
        values = [_log(estimate.value) for estimate in estimates]
        scatter = max(values) - median_low(values) if len(base) >= 4 else math.inf
        return min(doubt / math.sqrt(len(base)), scatter)
    # Too few samples for a bound. Allow for a long tail, by the chance that they have not reached it.
    spread = max(_log(level.p99.value) - _log(level.p50.low) for level in base)
    unreached = float((percent / 100) ** (median(level.samples for level in base) / 2))
    return (spread + _UNSEEN_TAIL * unreached) * unreached


def _log(seconds: float) -> float:
    return math.log(max(seconds, 1e-12))


def density_grid(lowest: int, highest: int) -> list[int]:
    """Up to twelve densities in equal ratios, where whole numbers allow."""
    grid = [min(lowest, highest)]
    while grid[-1] < highest:
        step = (highest / grid[-1]) ** (1 / (GRID_SIZE - len(grid)))
        grid.append(max(grid[-1] + 1, round(grid[-1] * step)))
    return grid


def next_density(
    grid: Sequence[int], measured: Collection[int], too_high: int | None, in_doubt: bool
) -> int | None:
    """Bisect between the last good density and `too_high`. None once they are neighbours.

    Where a rise is `in_doubt`, one cheap cell more at the bottom firms up the level that it is judged by.
    """
    if grid[0] not in measured:
        return grid[0]
    # Noise can move the cliff from look to look, and chasing it gains less than a step.
    if len(measured) >= math.ceil(math.log2(len(grid))) + 2:
        return None
    if in_doubt and grid[1] not in measured:
        return grid[1]
    top = len(grid) if too_high is None else grid.index(too_high)
    bottom = max((i for i in range(top) if grid[i] in measured), default=top)
    return grid[(bottom + top) // 2] if top - bottom > 1 else None
