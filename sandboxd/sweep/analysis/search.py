"""Where `--auto` measures next."""

import math
from collections.abc import Sequence

from sandboxd.sweep.analysis.choices import sound
from sandboxd.sweep.analysis.cliff import next_density
from sandboxd.sweep.analysis.findings import ConfigFindings, badness
from sandboxd.sweep.plan import Training

# Past the grid, density grows by this factor for as long as each step up gains this much.
_GROWTH, _WORTHWHILE_GAIN = 1.5, 0.02
# Noise and part-filled hosts make small dips. A higher density must be this much worse to end the climb.
_CLEARLY_WORSE = 1.25


def next_to_measure(found: ConfigFindings, grid: Sequence[int], most: int, training: Training) -> int | None:
    """First the cliff, and then the objective's best, which may lie past `grid`, up to `most`."""
    measured = [cell.density for cell in found.cells]
    bad = [found.cliff_density, *measured[len(sound(found.cells)) :]]
    too_high = next((density for density in grid if density in bad), None)
    in_doubt = len(grid) > 1 and bool(found.rising_density and not found.cliff_density)
    if density := next_density(grid, measured, too_high, in_doubt):
        return density
    if training.aim == "tail" or not (choice := found.choice(training.aim)):
        return None
    best, place = choice.density, measured.index(choice.density)
    below, above = [0, *measured][place], [*measured, math.inf][place + 1]
    # A host is never given more than its share of the step.
    share = math.ceil(training.rollouts / (training.hosts or 1))
    for low, high in ((best, above if best < share else best), (below, best)):
        if between := [density for density in grid if low < density < high]:
            return between[len(between) // 2]
    top, open_ended = found.cells[-1], most > grid[-1]
    if len(sound(found.cells)) == len(measured):
        if (
            training.hosts
            and open_ended
            and share not in measured
            and best < share <= min(most, 2 * top.density)
        ):
            return share  # the lowest density that needs a single wave
        if top.density < share and (higher := [density for density in grid if density > top.density]):
            worse, least = (badness(cell, training.aim)[0] for cell in (top, found.at(best)))
            if worse < _CLEARLY_WORSE * least:
                return higher[0]
    if best != measured[-1] or best >= min(most, share):
        return None
    now, before = (badness(found.at(density), training.aim)[0] for density in (best, below or best))
    gaining = not below or now < before * (1 - _WORTHWHILE_GAIN)
    return min(most, share, math.ceil(best * _GROWTH)) if gaining else None
