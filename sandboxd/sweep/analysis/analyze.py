"""Analyse a run's folder or a samples CSV."""

import math
from collections import Counter
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from statistics import fmean

import numpy as np

from sandboxd.errors import InvalidRequest
from sandboxd.model.sandbox import MemoryUse
from sandboxd.sweep import columns, run_folder
from sandboxd.sweep.analysis import advice, choices
from sandboxd.sweep.analysis.cells import Measured
from sandboxd.sweep.analysis.cliff import Level, find_cliff
from sandboxd.sweep.analysis.findings import Cell, ConfigFindings, Findings, OnHosts, best_config
from sandboxd.sweep.analysis.samples import read_samples
from sandboxd.sweep.analysis.statistics import ENOUGH_FOR_P99, Estimate, Floats, doubt_factor
from sandboxd.sweep.analysis.step_model import Pace, Predict, on_fewer_hosts, predict_step, steps_of_parts
from sandboxd.sweep.plan import LETTERS, Training, is_governed
from sandboxd.sweep.run_folder import Pass, Run

# Past these, labsweep's one thread delayed the rollouts that it was timing.
_GENERATOR_CPU = 0.8
_GENERATOR_LAG_SHARE, _GENERATOR_LAG_FLOOR = 0.25, 0.01
_NAMED_TASKS = 5


def run_at(path: Path) -> Run | None:
    """The run that `path` is the folder of. None for a CSV, or a folder with nothing but one."""
    bare = not (path / run_folder.MANIFEST).exists() and (path / run_folder.SAMPLES).exists()
    return run_folder.load_run(path) if path.is_dir() and not bare else None


def analyze(path: Path, training: Training, decimal: str | None = None) -> Findings:
    run = run_at(path)
    if run and not run.passes:
        raise InvalidRequest(f"{path} has no finished cell", f"go on with `labsweep run --resume {path}`")
    samples = read_samples(path / run_folder.SAMPLES if path.is_dir() else path, decimal)
    by_config: dict[str, list[Measured]] = {}
    for (name, density), rows in samples.cells.items():
        by_config.setdefault(name, []).append(Measured(density, rows, samples.texts))
    order = [variant.name for variant in run.plan.variants] if run else sorted(by_config)
    names = [name for name in dict.fromkeys([*order, *by_config]) if name in by_config]
    configs = {name: _config(name, by_config[name], run, training) for name in names}
    return Findings(
        source=str(path),
        recommended_config=best_config(configs, training.aim),
        caveats=list(advice.caveats(configs, run, training)),
        configs=configs,
        training=training,
        saved_training=run.training if run else Training(),
        saw_peaks=bool(run and run.saw_peaks),
        plan=run.plan if run else None,
        provenance=run.provenance if run else None,
    )


def _config(name: str, measured: Sequence[Measured], run: Run | None, training: Training) -> ConfigFindings:
    levels = [cell.level() for cell in measured]
    cliff = find_cliff(levels, training.cliff_factor)
    kept_full = run is not None and run.plan.mode in ("closed", "open")
    means = {cell.density: float(cell.durations().mean()) for cell in measured}
    usual: dict[str, str] = {}
    cells = []
    for cell, level in zip(measured, levels, strict=True):
        passes = (
            [done for done in run.passes if (done.config, done.density) == (name, cell.density)]
            if run
            else []
        )
        pace = _pace(means, cell.density, cell.tail_think()) if run else None
        predict = partial(predict_step, density=cell.density, pace=pace, kept_full=kept_full)
        cells.append(_cell(cell, level, passes, usual, training, predict))
    picks = choices.choose(cells, cliff, training)
    pick = next((pick for pick in picks if pick.objective == training.aim), None)
    density = pick.density if pick and not pick.samples_needed else None
    reason = choices.reason(cells, cliff, training, pick)
    ceiling = run.ceilings.get(name) if run else None
    host_memory = run.provenance.host.memory if run and run.saw_peaks else 0
    binds, why = advice.binding(cells, cliff.density, ceiling, host_memory if run else None)
    known = {variant.name: variant.settings for variant in run.plan.variants} if run else {}
    if is_governed(known.get(name, {})):
        density, picks, binds, why = None, [], None, "each density here is the load that it was offered"
        reason = f"the daemon chose a limit of {cells[-1].limit} under a load of {cells[-1].density}"
    return ConfigFindings(
        cliff_density=cliff.density,
        rising_density=cliff.rising,
        recommended_density=density,
        reason=reason,
        choices=picks,
        contended=advice.contention(cells, run.provenance.usable_cpus if run else 1),
        binds=binds,
        binds_reason=why,
        threshold_ms=_ms(cliff.threshold),
        ceiling=ceiling,
        settings=known.get(name, {"placement": LETTERS[name]} if name in LETTERS else {}),
        cells=cells,
    )


def _pace(means: dict[int, float], density: int, think: float) -> Pace:
    """Linear between measured densities, as on a saturated host. The share `think` never speeds up."""

    def pace(running: Floats) -> Floats:
        shares: Floats = np.interp(running, list(means), list(means.values())) / max(means[density], 1e-12)
        return think + (1 - think) * np.minimum(1.0, shares)

    return pace


def _changed(verdicts: Counter[tuple[str, str]], usual: dict[str, str]) -> Counter[str]:
    """By task. `usual` gains the commonest verdict of each task that no lower density ran."""
    changed: Counter[str] = Counter()
    for (task, verdict), count in verdicts.most_common():
        if not verdict.startswith(columns.ERROR) and usual.setdefault(task, verdict) != verdict:
            changed[task] += count
    return changed


def _cell(
    cell: Measured,
    level: Level,
    passes: Sequence[Pass],
    usual: dict[str, str],
    training: Training,
    predict: Predict,
) -> Cell:
    group, rounds = cell.by_round(training.group_size)
    step = predict(rounds, training=training, effort=1.0)
    repeats = int(cell.numbering()[1].max()) + 1
    parts = steps_of_parts(predict, rounds, repeats, training)
    verdicts = cell.verdicts()
    changed = _changed(verdicts, usual)
    seconds = sum(done.seconds for done in passes)
    # Without the clock, Little's law gives the rate of a host that is kept full.
    rate = (
        sum(done.finished for done in passes) / seconds
        if seconds
        else cell.density / max(cell.mean_wall(), 1e-9)
    )
    tolerable_lag = max(_GENERATOR_LAG_FLOOR, _GENERATOR_LAG_SHARE * level.p50.value)
    limits = [done.limit for done in passes if done.limit]
    return Cell(
        density=cell.density,
        samples=level.samples,
        p50_ms=_ms(level.p50.value),
        p50_interval_ms=_interval(level.p50),
        p99_ms=_ms(level.p99.value),
        p99_interval_ms=_interval(level.p99),
        mean_ms=_ms(float(cell.durations().mean())),
        group_ms=_ms(group),
        rollouts_per_hour=round(rate * 3600, 1),
        errors=len(cell.failed),
        timeouts=sum(count for (_, verdict), count in verdicts.items() if "timeout" in verdict),
        retries=int(cell.column("retries").sum()),
        changed_verdicts=changed.total(),
        changed_tasks=[task for task, _ in changed.most_common(_NAMED_TASKS)],
        few_samples=level.samples < ENOUGH_FOR_P99,
        generator_bound=any(
            p.generator_cpu > _GENERATOR_CPU or p.generator_lag > tolerable_lag for p in passes
        ),
        step_seconds=step.seconds,
        step_doubt=doubt_factor(parts),
        step_seconds_by_repeat=parts if len(parts) == repeats > 2 else [],
        amplification=step.amplification,
        steps_per_hour=step.steps_per_hour,
        hosts=step.hosts,
        host_seconds_per_step=step.host_seconds,
        cost_per_step=step.cost,
        on_other_hosts=[
            OnHosts(hosts=other.hosts, step_seconds=other.seconds, cost_per_step=other.cost)
            for other in on_fewer_hosts(predict, rounds, cell.density, training)
        ],
        cpu_wait=cell.cpu_wait(),
        tail_causes_ms={cause: _ms(seconds) for cause, seconds in cell.tail_causes().items()},
        idle_memory=mean_memory([done.idle for done in passes]),
        working_memory=peak_memory([done.working for done in passes]),
        limit=round(fmean(limits)) if limits else None,
    )


def mean_memory(uses: Sequence[MemoryUse | None]) -> MemoryUse | None:
    if known := [use for use in uses if use]:
        return MemoryUse(
            pss=round(fmean(u.pss for u in known)), private=round(fmean(u.private for u in known))
        )
    return None


def peak_memory(uses: Sequence[MemoryUse | None]) -> MemoryUse | None:
    return max(filter(None, uses), key=lambda use: use.private, default=None)


def _ms(seconds: float) -> float:
    return round(seconds * 1000, 6)


def _interval(estimate: Estimate) -> tuple[float, float | None]:
    return _ms(estimate.low), _ms(estimate.high) if math.isfinite(estimate.high) else None
