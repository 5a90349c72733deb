"""Run a sweep against a daemon, cell by cell, saving each as it ends."""

import asyncio
import fcntl
import math
import os
import secrets
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Protocol

from sandboxd.client.aio import AsyncClient
from sandboxd.errors import ConfigError, Conflict, HostError, InvalidRequest, TemplateError
from sandboxd.sweep import run_folder
from sandboxd.sweep.analysis.analyze import analyze, mean_memory, peak_memory
from sandboxd.sweep.analysis.search import next_to_measure
from sandboxd.sweep.plan import Plan, PlannedCell, Training, Variant, is_governed
from sandboxd.sweep.run import schedule
from sandboxd.sweep.run.daemon_control import Control, provenance
from sandboxd.sweep.run.load_modes import Load
from sandboxd.sweep.run.rollout import Target
from sandboxd.sweep.run.workloads import lineup, workload_tasks
from sandboxd.sweep.run_folder import Ceiling, Pass, Provenance, Run
from sandboxd.sweep.tasks import Task

# In an open loop `density` is the mean number at once, so bursts need room above it.
_OPEN_HEADROOM = 4
_CALIBRATION_ROLLOUTS = 5
_HIGHEST_DENSITY = 100_000
_CALM_SECONDS, _LONGEST_SETTLING = 12.0, 120.0


class Progress(Protocol):
    def begin(self, title: str, rollouts_left: int) -> None:
        """A cell starts. `rollouts_left` are those of the whole sweep."""

    def tick(self) -> None:
        """A rollout has ended."""


def _nothing_to_run(refused: dict[str, str]) -> InvalidRequest:
    reasons = "; ".join(f"{name}: {reason}" for name, reason in refused.items())
    return InvalidRequest(f"the host can provide no config ({reasons})", "ask for others")


def new_run(plan: Plan, training: Training, host: Provenance) -> Run:
    refused, ceilings = schedule.seat_limits(plan, host)
    if len(refused) == len(plan.variants):
        raise _nothing_to_run(refused)
    return Run(
        id=secrets.token_hex(4),
        started_at=time.time(),
        plan=plan,
        training=training,
        provenance=host,
        refused=refused,
        ceilings=ceilings,
        rate=plan.rate,
        polled_memory=True,
    )


async def sweep(
    client: AsyncClient, folder: Path, run: Run, progress: Progress, *, force: bool = False
) -> None:
    """Runs what `run` still lacks."""
    if _identity(await provenance(client, run.plan.template)) != _identity(run.provenance):
        raise Conflict(f"{folder} was measured on another host or backend", "start anew, with another --out")
    control = Control(client, run.id, force=force)
    runner = _Runner(control, folder, run, progress)
    await control.refuse_if_busy()
    with _claimed(folder):
        run_folder.drop_unfinished_pass(folder, run)
        run_folder.save_run(folder, run)
        async with control.held():
            await (runner.search() if run.plan.auto else runner.cover())
        if not run.passes:
            raise _nothing_to_run(run.refused)
        run.complete = True
        run_folder.save_run(folder, run)


def _identity(found: Provenance) -> object:
    return found.host.hostname, found.backend, [node.cores for node in found.topology.usable()]


@contextmanager
def _claimed(folder: Path) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Conflict(f"another labsweep is writing to {folder}", "wait for it to end") from None
        yield
    finally:
        os.close(descriptor)


class _Runner:
    def __init__(self, control: Control, folder: Path, run: Run, progress: Progress) -> None:
        self._control = control
        self._folder = folder
        self._run = run
        self._plan = run.plan
        self._progress = progress
        self._tasks = workload_tasks(run.plan.workload)

    def _planned(self) -> list[PlannedCell]:
        return schedule.cells_to_run(self._plan, self._run.refused, self._run.ceilings)

    async def cover(self) -> None:
        # Planned anew each time, since a cell may find a ceiling.
        while cells := schedule.missing(self._planned(), self._run.passes):
            await self._measure(*cells[0], cells[1:])

    async def search(self) -> None:
        for variant in self._plan.variants:
            while variant.name not in self._run.refused and (wanted := await self._wanted(variant)):
                density, samples = wanted
                repeat = sum((one.config, one.density) == (variant.name, density) for one in self._run.passes)
                later = self._planned()[len(self._run.passes) + 1 :]
                await self._measure(variant, density, repeat, later, samples)

    async def _wanted(self, variant: Variant) -> tuple[int, int | None] | None:
        """The next density, and the samples to take there if they are not the plan's."""
        ceiling = self._run.ceilings.get(variant.name)
        most = ceiling.density if ceiling else _HIGHEST_DENSITY
        grid = schedule.densities_under(self._plan, ceiling)
        measured = [one.density for one in self._run.passes if one.config == variant.name]
        others = {one.density for one in self._run.passes if one.limit is None} & set(grid)
        following = is_governed(variant.settings) and bool(others)  # it has no cliff to find
        begun = sorted(others if following else {grid[0], *measured})
        if unfinished := [d for d in begun if measured.count(d) < self._plan.repeats and d <= most]:
            return unfinished[0], None
        if following:
            return None
        training = self._run.training
        found = (await asyncio.to_thread(analyze, self._folder, training)).configs[variant.name]
        if density := next_to_measure(found, grid, most if self._plan.open_ended else grid[-1], training):
            return density, None
        if (choice := found.choice(training.aim)) and choice.samples_needed and choice.density <= most:
            return choice.density, choice.samples_needed - found.at(choice.density).samples
        return None

    async def _measure(
        self,
        variant: Variant,
        density: int,
        repeat: int,
        later: list[PlannedCell],
        samples: int | None = None,
    ) -> None:
        plan, control = self._plan, self._control
        rounds = math.ceil(samples / density) if samples else plan.rounds_at(density)
        tasks = lineup(plan, self._tasks, repeat, rounds * density if samples else None)
        title = f"{variant.name}, density {density}" + (
            f", repeat {repeat + 1}" if repeat or plan.repeats > 1 else ""
        )
        self._progress.begin(
            title, (plan.warmup + rounds) * density + sum(plan.rollouts_at(cell[1]) for cell in later)
        )
        cap = min(_HIGHEST_DENSITY, density * _OPEN_HEADROOM + 8) if plan.mode == "open" else density
        try:
            template = await control.shape({"density": cap, **variant.settings}, plan.template)
        except (ConfigError, HostError, TemplateError) as error:
            if len(plan.variants) == 1 or any(one.config == variant.name for one in self._run.passes):
                raise
            self._run.refused[variant.name] = error.message
            return
        named = sorted({name for task in tasks if (name := task.image or task.template)})
        template = min([template, *await control.build(named)], key=lambda info: info.ceiling)
        if template.ceiling < density:
            self._found_ceiling(variant, Ceiling(density=template.ceiling, bound_by=template.ceiling_by))
            return
        await control.settle(plan.template)
        label = f"{self._run.id}-{len(self._run.passes) + 1}"
        labels = {**control.labels, "labsweep.cell": label}
        governed = is_governed(variant.settings)
        target = Target(
            control.client, plan.template, labels, plan.workload.timeout, governed, not self._run.keeps_pages
        )
        rate = await self._rate(target) * density if plan.mode == "open" else 0.0
        if governed:
            await self._let_settle(replace(target, labels=control.labels), tasks, density, rate)
        started_at = time.time()
        load = Load(target, tasks, density, plan.warmup, rounds, self._progress.tick)
        outcome = await load.offer(plan.mode, rate, plan.seed + repeat)
        await control.confirm()
        rollouts = outcome.rollouts
        done = Pass(
            config=variant.name,
            density=density,
            repeat=repeat,
            label=label,
            started_at=started_at,
            seconds=outcome.seconds,
            finished=sum(not rollout.error for rollout in rollouts[plan.warmup * density :]),
            generator_cpu=outcome.generator_cpu,
            generator_lag=outcome.generator_lag,
            idle=mean_memory([rollout.idle for rollout in rollouts]),
            working=peak_memory([rollout.working for rollout in rollouts]),
            limit=(await control.client.status()).density if governed else None,
            first_error=next((str(rollout.error) for rollout in rollouts if rollout.error), None),
        )
        cell = {"config": variant.name, "density": density, "repeat": repeat}
        rows = (
            {**cell, "round": load.round_of(index), **rollout.row()} for index, rollout in enumerate(rollouts)
        )
        run_folder.add_pass(self._folder, self._run, done, rows)

    async def _let_settle(self, target: Target, tasks: Sequence[Task], density: int, rate: float) -> None:
        """Offer the load, unmeasured, until the daemon's limit holds still."""
        began = changed = time.monotonic()
        limit = (await target.client.status()).density
        while time.monotonic() < min(changed + _CALM_SECONDS, began + _LONGEST_SETTLING):
            await Load(target, tasks, density, 0, 2, lambda: None).offer(self._plan.mode, rate)
            status = await target.client.status()
            if status.density != limit:
                limit, changed = status.density, time.monotonic()
            elif limit >= density:
                break
        await self._control.settle(self._plan.template)

    def _found_ceiling(self, variant: Variant, ceiling: Ceiling) -> None:
        if ceiling.density:
            self._run.ceilings[variant.name] = ceiling
        else:
            self._run.refused[variant.name] = f"the host admits no such guest, for lack of {ceiling.bound_by}"
        run_folder.save_run(self._folder, self._run)

    async def _rate(self, target: Target) -> float:
        """By Little's law, the rate at which a host that kept up would hold one rollout at a time."""
        if self._run.rate is None:
            tasks = lineup(self._plan, self._tasks, 0)
            alone = await Load(target, tasks, 1, 1, _CALIBRATION_ROLLOUTS, lambda: None).offer("closed")
            self._run.rate = 1 / fmean(sum(rollout.walls) for rollout in alone.rollouts[1:])
        return self._run.rate
