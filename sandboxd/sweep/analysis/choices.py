"""The density that each objective picks, and why."""

import math
from collections.abc import Sequence
from itertools import takewhile

from sandboxd.sweep.analysis.cliff import Cliff
from sandboxd.sweep.analysis.findings import Cell, Choice, Saving, badness
from sandboxd.sweep.analysis.statistics import ENOUGH_FOR_P99, doubt_factor
from sandboxd.sweep.plan import Objective, Training


def sound(cells: Sequence[Cell]) -> list[Cell]:
    """Those below the first changed verdict or error. No other is ever chosen."""
    return list(takewhile(lambda cell: not (cell.changed_verdicts or cell.errors), cells))


def choose(cells: Sequence[Cell], cliff: Cliff, training: Training) -> list[Choice]:
    if not (good := sound(cells)):
        return []
    tail = _below_the_cliff(good, cliff, training)
    picks: dict[Objective, Cell] = {
        "cost": min(good, key=lambda cell: badness(cell, "cost")),
        "time": min(good, key=lambda cell: badness(cell, "time")),
        "tail": tail,
    }
    choices = []
    for objective, cell in picks.items():
        # Few samples make a step look short. So they can rule a density out, but cannot prove it best.
        needed = ENOUGH_FOR_P99 if cell.few_samples else 0
        choices.append(choice := Choice(objective=objective, density=cell.density, samples_needed=needed))
        if cell is not tail and tail.outlay:
            doubt = _joint_doubt(cell, tail)
            choice.cost_saving = _saving(cell.outlay / tail.outlay, doubt)
            choice.time_saving = _saving(cell.step_seconds / tail.step_seconds, doubt)
    return choices


def _below_the_cliff(good: Sequence[Cell], cliff: Cliff, training: Training) -> Cell:
    limit = cliff.density * (1 - training.margin) if cliff.density else math.inf
    if cliff.rising and _trusted_rise(good, cliff):
        limit = min(limit, cliff.rising - 1)
    safe = [cell for cell in good if cell.density <= limit] or good[:1]
    # Any cost within the noise of the least will do, and then more density is more headroom for the batch.
    least = min(cell.cost_per_step or 0 for cell in safe)
    return [cell for cell in safe if (cell.cost_per_step or 0) <= least * 1.02][-1]


def _trusted_rise(cells: Sequence[Cell], cliff: Cliff) -> bool:
    return any(cell.density == cliff.rising and not cell.few_samples for cell in cells)


def _joint_doubt(one: Cell, other: Cell) -> float | None:
    """Of the ratio of two cells' steps. A repeat gives both the same tasks, whose luck then cancels."""
    if len(one.step_seconds_by_repeat) == len(other.step_seconds_by_repeat) > 0:
        pairs = zip(one.step_seconds_by_repeat, other.step_seconds_by_repeat, strict=True)
        return doubt_factor([mine / theirs for mine, theirs in pairs])
    if one.step_doubt and other.step_doubt:
        return math.exp(math.hypot(math.log(one.step_doubt), math.log(other.step_doubt)))
    return None


def _saving(ratio: float, doubt: float | None) -> Saving:
    return Saving(share=1 - ratio, interval=(1 - ratio * doubt, 1 - ratio / doubt) if doubt else None)


def reason(cells: Sequence[Cell], cliff: Cliff, training: Training, choice: Choice | None) -> str:
    good, reasons = sound(cells), []
    if choice:
        chosen = next(cell for cell in cells if cell.density == choice.density)
        if choice.samples_needed:
            needed = choice.samples_needed
            return (
                f"density {chosen.density} looks best, but it has only {chosen.samples} of the {needed} "
                f"samples needed; measure again with --samples {needed}, or with --auto"
            )
        if choice.objective != "tail":
            reasons += _merits(chosen, good, cells[-1], training)
        if not cliff.density:
            reasons.append(f"there is no cliff from density {cells[0].density} to {cells[-1].density}")
        elif choice.objective == "tail":
            reasons.append(f"the cliff is at {cliff.density}, and the margin is {training.margin:.0%}")
        else:
            counted = ", and the longer tail is counted in the step" * (chosen.density >= cliff.density)
            reasons.append(f"the cliff is at {cliff.density}{counted}")
        if choice.objective == "tail":
            if cliff.rising != cliff.density and _trusted_rise(cells, cliff):
                reasons.append(f"p99 is high from {cliff.rising}, but noise could explain that")
            cheapest = min(good, key=lambda cell: cell.outlay)
            if training.priced and cheapest.outlay < chosen.outlay * 0.9:
                reasons.append(f"a step costs less at {cheapest.density}, which --objective cost chooses")
    if bad := next(iter(cells[len(good) :]), None):
        reasons.append(f"{'verdicts change' if bad.changed_verdicts else 'rollouts fail'} at {bad.density}")
    return "; ".join(reasons)


def _merits(chosen: Cell, good: Sequence[Cell], last: Cell, training: Training) -> list[str]:
    aim = training.aim
    best = "is shortest" if aim == "time" else "costs least" if training.priced else "takes least host time"
    merits = [f"a step {best} at {chosen.density}"]
    rivals = [
        str(cell.density)
        for cell in good
        if cell is not chosen
        and badness(cell, aim)[0] <= badness(chosen, aim)[0] * (_joint_doubt(cell, chosen) or 1)
    ]
    if rivals:
        merits[0] += f", though noise could put {' or '.join(rivals)} ahead"
    nearly = [cell for cell in good if cell.step_seconds <= 1.02 * chosen.step_seconds]
    if aim == "time" and (thrifty := min(nearly, key=lambda cell: cell.outlay)).hosts < chosen.hosts:
        merits.append(
            f"at {thrifty.density} it is under 2% longer, on {thrifty.hosts} hosts, not {chosen.hosts}"
        )
    if chosen is last and chosen.density < training.rollouts / (training.hosts or 1):
        onward = "--auto without --densities searches on"
        merits.append(f"that is the last density measured, so a higher one may be better ({onward})")
    return merits
