"""From figures to advice: the density to use, what binds, and what to beware of."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Literal

from sandboxd.sweep.analysis.cliff import Cliff
from sandboxd.sweep.analysis.findings import Cell, ConfigFindings
from sandboxd.sweep.analysis.statistics import ENOUGH_FOR_P99
from sandboxd.sweep.plan import Training
from sandboxd.sweep.run_folder import Ceiling, Run


def recommend(cells: Sequence[Cell], cliff: Cliff, training: Training) -> tuple[int | None, str]:
    """The density and the reason. Nothing at or above a changed verdict or an error is ever chosen."""
    limits: list[float] = []
    if cliff.density:
        limits.append(max(cells[0].density, cliff.density * (1 - training.margin)))
        reasons = [f"the cliff is at {cliff.density}, and the margin is {training.margin:.0%}"]
    else:
        reasons = [f"there is no cliff from density {cells[0].density} to {cells[-1].density}"]
    if any(cell.density == cliff.rising and not cell.few_samples for cell in cells) and cliff.rising:
        limits.append(cliff.rising - 1)
        if cliff.rising != cliff.density:
            reasons.append(f"p99 is high from {cliff.rising}, but noise could explain that")
    if bad := next((cell for cell in cells if cell.changed_verdicts or cell.errors), None):
        limits.append(bad.density - 1)
        reasons.append(f"{'verdicts change' if bad.changed_verdicts else 'rollouts fail'} at {bad.density}")
    safe = [cell for cell in cells if all(cell.density <= limit for limit in limits)]
    if not safe:
        return None, "; ".join(reasons)
    # Any cost within the noise of the least will do, and then more density is more headroom for the batch.
    least = min(cell.cost_per_step or 0 for cell in safe)
    chosen = [cell for cell in safe if (cell.cost_per_step or 0) <= least * 1.02][-1]
    if chosen is not safe[-1]:
        reasons.append(f"{safe[-1].density} is safe too, but a step costs more there")
    cheapest = min(cells, key=lambda cell: cell.cost_per_step or 0)
    if not bad and (cheapest.cost_per_step or 0) < least * 0.9:
        reasons.append(f"a step costs less at {cheapest.density}, for those who can bear its longer tail")
    return chosen.density, "; ".join(reasons)


def binding(
    cells: Sequence[Cell], cliff: int | None, ceiling: Ceiling | None, host_memory: int | None
) -> tuple[Literal["cpu", "memory"] | None, str]:
    """`host_memory` is None for a bare CSV, and 0 where a sandbox's memory does not show its peak."""
    working = [cell.working_memory.private for cell in cells if cell.working_memory]
    if host_memory is None:
        return None, "the file does not say whether CPU or memory binds"
    fits = host_memory // max(working) if host_memory and any(working) else None
    if cliff:
        tail = next(cell for cell in cells if cell.density == cliff).tail_causes_ms
        usual = cells[0].tail_causes_ms
        if tail and max(tail, key=lambda cause: tail[cause] - usual.get(cause, 0)) == "page_fault":
            return "memory", "memory binds: page faults grow most at the cliff"
        if fits and fits * 0.8 <= cliff:
            return "memory", f"memory binds: the host has room for about {fits} working sandboxes"
        return "cpu", "CPU binds" + (f": memory would hold about {fits:,} working sandboxes" if fits else "")
    if ceiling and ceiling.density <= cells[-1].density * 2:
        if ceiling.bound_by in ("seats", "vcpus"):
            return "cpu", f"CPU binds: the host has {ceiling.bound_by} for {ceiling.density}"
        binds: Literal["memory"] | None = "memory" if ceiling.bound_by == "memory" else None
        return binds, f"{ceiling.bound_by} binds: the host admits {ceiling.density} of these guests"
    return None, "neither CPU nor memory binds in this range"


def caveats(configs: Mapping[str, ConfigFindings], run: Run | None, training: Training) -> Iterator[str]:
    def where(wrong: Callable[[Cell], object]) -> str:
        places = []
        for name, config in configs.items():
            if densities := [str(cell.density) for cell in config.cells if wrong(cell)]:
                places.append(", ".join(densities) + (f" of {name}" if len(configs) > 1 else ""))
        return "at density " + "; ".join(places) if places else ""

    for field, what in (
        ("changed_verdicts", "Verdicts that differ from those at the lowest density"),
        ("errors", "Rollouts that the infrastructure failed, ranked as the slowest"),
        ("timeouts", "Rollouts that timed out"),
        ("retries", "Sandboxes that were lost and run again, with the time counted"),
    ):
        if count := sum(getattr(cell, field) for config in configs.values() for cell in config.cells):
            yield f"{what}: {count}, {where(lambda cell: getattr(cell, field))}."  # noqa: B023
    if places := where(lambda cell: cell.few_samples):
        yield f"Under {ENOUGH_FOR_P99} samples {places}: p99 is the slowest one, and steps look too short."
    if places := where(lambda cell: cell.generator_bound):
        yield f"The load generator was the bottleneck {places}. Run labsweep on another machine."
    if run:
        yield from _run_caveats(run, training)


def _run_caveats(run: Run, training: Training) -> Iterator[str]:
    if not run.complete:
        yield "The sweep did not finish. `labsweep run --resume` goes on with it."
    if run.provenance.host.virtualisation == "emulated":
        yield "The host is emulated: these times say nothing about real hardware."
    if run.provenance.backend != "firecracker":
        yield f"The backend was {run.provenance.backend}, not microVMs."
    if run.plan.repeats == 1:
        yield "With one repeat, drift between cells cannot be told from an effect of density."
    if training.trainer == "turn" and run.plan.mode != "turn-barrier":
        yield "A barrier at each turn sends commands in bursts, which only `--mode turn-barrier` measures."
    for name, reason in run.refused.items():
        yield f"{name} was not run: {reason}."
    for name, ceiling in run.ceilings.items():
        if ceiling.density < max(run.plan.densities):
            yield f"{name} has a ceiling of {ceiling.density}: {ceiling.bound_by} ran out."
