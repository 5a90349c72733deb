"""Which cells a host can run, and how long they will take."""

import math
from collections.abc import Sequence
from statistics import fmean

from sandboxd.errors import ConfigError
from sandboxd.host.placement import plan_placement, seat_ceiling
from sandboxd.sweep.plan import AXES, Plan, PlannedCell, placement_named
from sandboxd.sweep.run_folder import Ceiling, Pass, Provenance
from sandboxd.sweep.tasks import Task

# Filling the pool and waiting out the last rollouts cost about this many more rounds.
_OVERHEAD_ROUNDS = 2


def seat_limits(plan: Plan, host: Provenance) -> tuple[dict[str, str], dict[str, Ceiling]]:
    """Why each refused config is refused, and the ceilings of those that seat only so many."""
    refused, ceilings = {}, {}
    for variant in plan.variants:
        vcpus = int(variant.settings.get(AXES["vcpus"].format(template=plan.template), host.vcpus))
        try:
            seats = seat_ceiling(
                plan_placement(host.topology, placement_named(str(variant.settings["placement"]))), vcpus
            )
        except ConfigError as error:
            refused[variant.name] = error.message
            continue
        if seats == 0:
            refused[variant.name] = f"no node has seats for {vcpus} vCPUs"
        elif seats:
            ceilings[variant.name] = Ceiling(density=seats, bound_by="seats")
    return refused, ceilings


def densities_under(plan: Plan, ceiling: Ceiling | None) -> list[int]:
    """A search also tries the ceiling itself, and so does a sweep that has nothing below it."""
    if ceiling is None or ceiling.density >= plan.densities[-1]:
        return list(plan.densities)
    fitting = {density for density in plan.densities if density <= ceiling.density}
    return sorted(fitting | {ceiling.density} if plan.auto or not fitting else fitting)


def cells_to_run(plan: Plan, refused: dict[str, str], ceilings: dict[str, Ceiling]) -> list[PlannedCell]:
    """In the order of running. For a search, a likely path."""
    wanted = {
        variant.name: densities_under(plan, ceilings.get(variant.name))
        for variant in plan.variants
        if variant.name not in refused
    }
    if plan.auto:
        wanted = {name: _likely_path(grid) for name, grid in wanted.items()}
    return plan.in_order(
        [(variant, density) for variant in plan.variants for density in wanted.get(variant.name, ())]
    )


def missing(cells: Sequence[PlannedCell], passes: Sequence[Pass]) -> list[PlannedCell]:
    done = {(one.config, one.density, one.repeat) for one in passes}
    return [cell for cell in cells if (cell[0].name, *cell[1:]) not in done]


def _likely_path(grid: Sequence[int]) -> list[int]:
    looks = math.ceil(math.log2(len(grid)))
    return [grid[0], *grid[max(1, (len(grid) - looks + 1) // 2) :][:looks]]


def likely_seconds(plan: Plan, tasks: Sequence[Task], density: int, cpus: int, turn_seconds: float) -> float:
    """Of one repeat of a cell, if each turn needs `turn_seconds` of a CPU."""
    turns = fmean(len(task.turns) for task in tasks)
    recorded = fmean(sum(turn.think for turn in task.turns) for task in tasks)
    think = recorded if plan.workload.think is None else plan.workload.think * turns
    work = turns * turn_seconds
    return (plan.warmup + plan.rounds_at(density) + _OVERHEAD_ROUNDS) * max(
        work + think, work * density / cpus
    )
