"""From figures to advice: what binds, and what to beware of."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Literal

from sandboxd.model.command import MEMORY_CAUSES
from sandboxd.sweep.analysis.findings import Cell, ConfigFindings
from sandboxd.sweep.analysis.statistics import ENOUGH_FOR_P99
from sandboxd.sweep.plan import Training
from sandboxd.sweep.run_folder import Ceiling, Run

# A lowest density is contended if this share of its time is spent waiting for a CPU.
_CONTENDED_WAIT = 0.2
# Where waits were not measured: if p50 grows as this power of density. On a saturated host it is 1.
_CONTENDED_GROWTH = 0.3


def contention(cells: Sequence[Cell], cpus: int) -> str | None:
    """Why the lowest density seems contended, if it does. The host has at least `cpus`."""
    lowest = cells[0]
    if lowest.cpu_wait is not None:
        waiting = f"rollouts wait for a CPU for {lowest.cpu_wait:.0%} of their time"
        return waiting if lowest.cpu_wait >= _CONTENDED_WAIT else None
    higher = next((cell for cell in cells if cell.density >= 1.5 * lowest.density), cells[-1])
    growth = max(1.15, (higher.density / lowest.density) ** _CONTENDED_GROWTH)
    if lowest.density > cpus and higher.p50_interval_ms[0] > growth * lowest.p50_ms > 0:
        return f"p50 is {higher.p50_ms / lowest.p50_ms:.1f} times as long by density {higher.density}"
    return None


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
        grown = max(tail, key=lambda cause: tail[cause] - usual.get(cause, 0), default="")
        if grown == "page_fault":
            return "memory", "memory binds: page faults grow most at the cliff"
        if grown in MEMORY_CAUSES:
            return "memory", f"memory binds: {grown} grows most at the cliff"
        # Parked sandboxes hold little, so more fit than their peaks suggest.
        if fits and fits * 0.8 <= cliff and not tail.get("wake"):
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
    for name, config in configs.items():
        if flaky := [task for task in config.cells[0].changed_tasks if task]:
            yield (
                f"Verdicts vary even at the lowest density{f' of {name}' * (len(configs) > 1)}, most often "
                f"those of {', '.join(map(repr, flaky))}. If those are flaky, sweep without them."
            )
        if config.contended and not config.governed:
            lowest = config.cells[0].density
            fix = "Measure lower ones too" if lowest > 1 else "Look for other work on the host"
            yield (
                f"The lowest density{f' of {name}' * (len(configs) > 1)}, {lowest}, is already contended: "
                f"{config.contended}. The cliff and the best density may lie lower than they seem. {fix}."
            )
        if (cell := config.recommended()) and cell.samples < training.waited_for:
            yield (
                f"A step waits for {training.waited_for:,} rollouts, and {name} has {cell.samples:,} "
                f"samples at density {cell.density}. A straggler too rare for those would make steps longer."
            )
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
    if not run.saw_peaks and any(done.working for done in run.passes):
        yield "Memory was read after the commands had ended, so it is below its peak."
    if run.plan.repeats == 1:
        yield "With one repeat, drift between cells cannot be told from an effect of density."
    if training.trainer == "turn" and run.plan.mode != "turn-barrier":
        yield "A barrier at each turn sends commands in bursts, which only `--mode turn-barrier` measures."
    for name, reason in run.refused.items():
        yield f"{name} was not run: {reason}."
    for name, ceiling in run.ceilings.items():
        if ceiling.density < max(run.plan.densities):
            yield f"{name} has a ceiling of {ceiling.density}: {ceiling.bound_by} ran out."
