"""Find the density from which the tail stays high, and choose where to measure next."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from statistics import median

from sandboxd.sweep.statistics import Estimate

# Any more, and a slow rise would lift the level that it is measured against.
_BASELINE_CELLS = 3
# Whole cells run fast or slow by about this factor, which their own samples cannot show.
_DRIFT = 1.08
GRID_SIZE = 12


@dataclass(frozen=True)
class Level:
    """The latencies at one density."""

    density: int
    samples: int
    p50: Estimate
    p90: Estimate
    p99: Estimate


@dataclass(frozen=True)
class Cliff:
    """`threshold` is the p99 to stay under. From `rising` it is exceeded, though perhaps by chance."""

    density: int | None
    rising: int | None
    threshold: float


def find_cliff(levels: Sequence[Level], factor: float) -> Cliff:
    """`levels` rise in density."""
    base = _baseline(levels)
    threshold = factor * median(level.p99.value for level in base)
    start = len(levels)
    while start > len(base) and levels[start - 1].p99.value > threshold:
        start -= 1
    high = levels[start:]
    scores = [_evidence(level, base, factor) for level in high]
    # The stretch as a whole must be beyond doubt. It then begins at the first density that is likely in it.
    sure = any(sum(scores[i:]) / math.sqrt(len(scores) - i) >= 1 for i in range(len(scores)))
    first = next((level.density for level, score in zip(high, scores, strict=True) if score >= 0.5), None)
    if sure and first is None:
        first = high[-1].density
    return Cliff(first if sure else None, high[0].density if high else None, threshold)


def _baseline(levels: Sequence[Level]) -> list[Level]:
    """The lowest density, and the next ones for as long as they are no slower."""
    base = [levels[0]]
    for level in levels[1 : min(_BASELINE_CELLS, len(levels) // 2)]:
        if _evidence(level, base, 1.0) >= 1:
            break
        base.append(level)
    return base


def _evidence(level: Level, base: Sequence[Level], factor: float) -> float:
    """How far `level` is above `factor` times the baseline, where 1 is the reach of noise.

    A p99 is noisy, so a rise that also shows lower in the distribution counts as evidence for it.
    """
    scores = []
    for name, percent in (("p50", 50), ("p90", 90), ("p99", 99)):
        own: Estimate = getattr(level, name)
        usual = median(_log(getattr(cell, name).value) for cell in base)
        doubt = median(_upward_doubt(cell, getattr(cell, name), percent) for cell in base)
        noise = math.hypot(_log(own.value) - _log(own.low), doubt / math.sqrt(len(base)), math.log(_DRIFT))
        scores.append((_log(own.value) - usual - math.log(factor)) / noise)
    return max(scores)


def _upward_doubt(level: Level, estimate: Estimate, percent: int) -> float:
    if math.isfinite(estimate.high):
        return _log(estimate.high) - _log(estimate.value)
    # Too few samples for a bound: allow the tail's own spread again, by the chance that it lies beyond them.
    spread = _log(level.p99.value) - _log(level.p50.low)
    return spread * float((percent / 100) ** (level.samples / 2))


def _log(seconds: float) -> float:
    return math.log(max(seconds, 1e-12))


def density_grid(lowest: int, highest: int) -> list[int]:
    """Up to twelve densities in equal ratios, where whole numbers allow."""
    grid = [min(lowest, highest)]
    while grid[-1] < highest:
        step = (highest / grid[-1]) ** (1 / (GRID_SIZE - len(grid)))
        grid.append(max(grid[-1] + 1, round(grid[-1] * step)))
    return grid


def next_density(grid: Sequence[int], measured: Collection[int], too_high: int | None) -> int | None:
    """Bisect between the last good density and `too_high`. None once they are neighbours."""
    if grid[0] not in measured:
        return grid[0]
    top = len(grid) if too_high is None else grid.index(too_high)
    bottom = max((i for i in range(top) if grid[i] in measured), default=top)
    return grid[(bottom + top) // 2] if top - bottom > 1 else None
