"""`labsweep run`."""

import asyncio
import os
import re
import shlex
import signal
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, get_args

import click
from click.core import ParameterSource
from msgspec.structs import replace

from sandboxd.cli import output
from sandboxd.cli.labsweep.trainer_options import (
    findings_at,
    number,
    print_findings,
    require_numpy,
    training_from,
    training_options,
    whole,
)
from sandboxd.config.values import duration_or_never
from sandboxd.errors import DaemonUnavailable, InvalidRequest
from sandboxd.model.template import MAX_VCPUS, Recipe, check_template
from sandboxd.model.units import format_duration
from sandboxd.sweep import run_folder
from sandboxd.sweep.plan import AXES, Mode, Plan, Training, Workload, variants
from sandboxd.sweep.report.page import write_report
from sandboxd.sweep.run import schedule, workloads
from sandboxd.sweep.run_folder import Provenance, Run
from sandboxd.sweep.tasks import Task

_DEFAULT = Plan(variants=(), densities=())
_FREE_ON_RESUME = {"resume", "force", "as_json", "dry_run", "turn_time", *Training.__struct_fields__} - {
    "turns"
}


def several(kind: output.Parsed) -> output.Parsed:
    def parse(text: str) -> list[Any]:
        if not (words := [word.strip() for word in re.split("[,;]", text) if word.strip()]):
            raise ValueError("the list is empty")
        return list(dict.fromkeys(kind.convert(word, None, None) for word in words))

    return output.Parsed(f"{kind.name},...", parse)


def _park_after(text: str) -> float | str:
    return duration_or_never(text) or "never"


def _option(name: str, kind: Any, text: str, default: object = None) -> Callable[[output.T], output.T]:
    return output.together(click.option(name, type=kind, default=default, show_default=True, help=text))


@output.command(
    examples="""
    labsweep run --densities 8,16,32,64
    labsweep run --auto --tasks episodes.jsonl --think 2s --host-price 11 --gpu-price 98
    labsweep run --densities 24,48,96 --configs shared,B,E --memory 256M,1G --dry-run
    labsweep run --densities 16,32,64,128 --configs shared,auto --think 2s
    labsweep run --resume results/mine
    """,
)
@_option("--densities", several(whole(1, 100_000)), "Sandboxes at once. Without it, --auto is implied.")
@click.option(
    "--auto",
    is_flag=True,
    help="Search for the cliff and the objective's best, among --densities if they are given.",
)
@_option(
    "--configs",
    several(output.Parsed("name", str)),
    "Placements, A to F, or auto for the daemon's own choice of density.  [default: its placement]",
)
@_option("--vcpus", several(whole(1, MAX_VCPUS)), "vCPUs of a guest.")
@_option("--memory", several(output.SIZE), "Memory of a guest.")
@_option("--cpu-quota", several(number(0, 1024)), "CPUs of run time for a sandbox; 0 is no quota.")
@_option("--pool", several(whole(0, 4096)), "Clones kept ready on each node.")
@_option("--refill", several(whole(1, 1024)), "Restores at once on each node.")
@_option("--halt-poll-ns", several(whole(0, 10_000_000)), "KVM's halt polling.")
@_option("--park-after", several(output.Parsed("duration", _park_after)), 'Idle time, or "never".')
@_option(
    "--template", str, f"What the sandboxes start as.  [default: as each task names, or {_DEFAULT.template}]"
)
@_option("--workload", click.Choice(workloads.BUILT_IN), "A built-in workload.  [default: compute]")
@_option("--tasks", click.Path(), "JSON Lines: HumanEval's form, commands, or recorded episodes.")
@_option("--iterations", whole(1, 10**12), "Of compute and chase.", _DEFAULT.workload.iterations)
@_option("--working-set", output.SIZE, "Of chase and agent.", "16MiB")
@_option("--think", output.DURATION, "Mean idle time before each turn.  [default: none, or as recorded]")
@_option("--timeout", output.DURATION, "For each command whose task names none.", "60s")
@_option("--mode", click.Choice(get_args(Mode)), "How load is offered.", _DEFAULT.mode)
@_option(
    "--rate", number(1e-6, 1e6), "Open loop: rollouts a second per unit of density.  [default: measured]"
)
@_option("--samples", whole(1, 10**7), "Fewest rollouts in each repeat of a cell.", _DEFAULT.samples)
@_option("--rounds", whole(1, 10**6), "Fewest rounds, each of DENSITY rollouts.", _DEFAULT.rounds)
@_option("--warmup", whole(0, 1000), "Rounds before those.", _DEFAULT.warmup)
@_option("--repeats", whole(1, 1000), "Of each cell.", _DEFAULT.repeats)
@_option("--seed", whole(0, 2**53), "For the order of cells and tasks.", _DEFAULT.seed)
@training_options
@click.option(
    "-o", "--out", type=click.Path(path_type=Path), help="The run's folder.  [default: results/TIME]"
)
@_option("--resume", click.Path(path_type=Path), "Go on with the interrupted run in this folder.")
@click.option("--force", is_flag=True, help="Run even though the daemon has live leases.")
@click.option("--dry-run", is_flag=True, help="Print the cells and their likely time, and run nothing.")
@_option("--turn-time", output.DURATION, "For --dry-run: a turn's time on an idle host.  [default: a guess]")
@output.json_option
def run(**options: Any) -> None:
    """Measure rollouts at several densities, and recommend one.

    Options that take a list are axes: every combination is a config of its own.
    """
    require_numpy()
    folder = options["resume"] or options["out"] or Path("results", time.strftime("%Y%m%d-%H%M%S"))
    try:
        asyncio.run(_run(folder, options))
    except (KeyboardInterrupt, asyncio.CancelledError, DaemonUnavailable) as error:
        if not (folder / run_folder.MANIFEST).exists():
            raise
        hint = f"go on with `labsweep run --resume {shlex.quote(str(folder))}`"
        if isinstance(error, DaemonUnavailable):
            raise DaemonUnavailable(error.message, hint) from None
        output.note(f"interrupted; {hint}")
        raise click.Abort from None
    if not options["dry_run"]:
        _conclude(folder, options)


async def _run(folder: Path, options: Mapping[str, Any]) -> None:
    from sandboxd.cli.progress import ProgressBar
    from sandboxd.client.aio import AsyncClient
    from sandboxd.sweep.run.daemon_control import provenance
    from sandboxd.sweep.run.runner import new_run, sweep

    if task := asyncio.current_task():
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
    async with AsyncClient(local=True) as client:
        if options["resume"]:
            current = _resumed(folder)
        else:
            workload = _workload(options)
            options = {**options, **_templates(options, workloads.workload_tasks(workload))}
            try:
                host = await provenance(client, options["template"])
            except DaemonUnavailable as error:
                if not options["dry_run"]:
                    raise
                output.note(f"{error.message}, so this machine's CPUs stand in for the host's")
                _print_cells(_plan(options, workload, None), None, options)
                return
            current = new_run(_plan(options, workload, host), training_from(options), host)
            current = current if options["dry_run"] else _same_run_in(folder, current)
        if options["dry_run"]:
            _print_cells(current.plan, current, options)
            return
        current.training = training_from(options, current.training)
        for name, reason in current.refused.items():
            output.note(f"{name} will not be run: {reason}")
        with ProgressBar() as progress:
            await sweep(client, folder, current, progress, force=options["force"])


def _resumed(folder: Path) -> Run:
    context = click.get_current_context()
    for name in context.params.keys() - _FREE_ON_RESUME:
        if context.get_parameter_source(name) is ParameterSource.COMMANDLINE:
            raise click.UsageError(f"--resume keeps the run's plan, so leave out --{name.replace('_', '-')}")
    return run_folder.load_run(folder)


def _same_run_in(folder: Path, fresh: Run) -> Run:
    """The same command goes on where it stopped."""
    if not ((folder / run_folder.MANIFEST).exists() or (folder / run_folder.SAMPLES).exists()):
        return fresh
    if (folder / run_folder.MANIFEST).exists():
        found = run_folder.load_run(folder)
        if replace(found.plan, open_ended=fresh.plan.open_ended) == fresh.plan:
            output.note(f"{folder} holds this sweep already, so only what it lacks is run")
            return replace(found, plan=fresh.plan)
    raise InvalidRequest(f"{folder} holds another sweep", "choose another --out")


def _workload(options: Mapping[str, Any]) -> Workload:
    if options["tasks"] and options["workload"]:
        raise click.UsageError("give --tasks or --workload, not both")
    if options["rate"] and options["mode"] != "open":
        raise click.UsageError("--rate needs --mode open")
    if not options["timeout"]:
        raise click.UsageError("--timeout cannot be 0")
    for memory in options["memory"] or ():
        check_template(options["template"] or _DEFAULT.template, Recipe(rootfs="", memory=memory))
    fields = {key: options[key] for key in ("turns", "iterations", "working_set", "think", "timeout")}
    kind = "tasks" if options["tasks"] else options["workload"] or "compute"
    return workloads.with_digest(Workload(kind=kind, path=options["tasks"], **fields))


def _templates(options: Mapping[str, Any], tasks: Sequence[Task]) -> dict[str, Any]:
    """The plan's template is that of the tasks which name none, or else the commonest."""
    given = options["template"]
    names = Counter(given or task.template or _DEFAULT.template for task in tasks if not task.image)
    usual = given or (
        _DEFAULT.template if _DEFAULT.template in names or not names else max(names, key=names.__getitem__)
    )
    if (len(names) > 1 or any(task.image for task in tasks)) and (
        axis := next((axis for axis, key in AXES.items() if options[axis] and "{template}" in key), None)
    ):
        raise click.UsageError(f"--{axis} changes one template, and the tasks name others; leave it out")
    return {"template": usual, "own_templates": len(names) > 1}


def _plan(options: Mapping[str, Any], workload: Workload, host: Provenance | None) -> Plan:
    from sandboxd.sweep.analysis.cliff import density_grid

    cpus = host.usable_cpus if host else os.cpu_count() or 1
    # Sandboxes that mostly wait for the model pack far more densely.
    idle = workload.think or any(t.think for task in workloads.workload_tasks(workload) for t in task.turns)
    densities = options["densities"] or density_grid(max(1, cpus // 8), cpus * (64 if idle else 16))
    usual = str(host.settings["placement"]) if host else "shared"
    if options["park_after"] and host and host.backend != "firecracker":
        raise click.UsageError(f"the {host.backend} backend parks nothing; leave out --park-after")
    axes = {axis: options[axis] for axis in AXES if options[axis]}
    return Plan(
        workload=workload,
        variants=tuple(variants(options["configs"] or [usual], axes, options["template"], usual)),
        densities=tuple(sorted(densities)),
        auto=options["auto"] or not options["densities"],
        open_ended=not options["densities"],
        own_templates=options["own_templates"],
        **{
            key: options[key]
            for key in ("template", "mode", "rate", "samples", "rounds", "warmup", "repeats", "seed")
        },
    )


def _print_cells(plan: Plan, current: Run | None, options: Mapping[str, Any]) -> None:
    refused, ceilings = (current.refused, current.ceilings) if current else ({}, {})
    cpus = current.provenance.usable_cpus if current else os.cpu_count() or 1
    emulated = current and current.provenance.host.virtualisation == "emulated"
    turn_time = options["turn_time"] or (1.5 if emulated else 0.1)
    tasks = workloads.workload_tasks(plan.workload)
    cells = schedule.missing(
        schedule.cells_to_run(plan, refused, ceilings), current.passes if current else []
    )
    times = {d: schedule.likely_seconds(plan, tasks, d, cpus, turn_time) for d in {cell[1] for cell in cells}}
    total = sum(times[density] for _, density, _ in cells)
    rows = [
        (v.name, density, repeat + 1, plan.rollouts_at(density), times[density])
        for v, density, repeat in cells
    ]
    if options["as_json"]:
        listed = [
            dict(zip(("config", "density", "repeat", "rollouts", "seconds"), row, strict=True))
            for row in rows
        ]
        output.print_json(
            {"plan": plan, "cells": listed, "refused": refused, "ceilings": ceilings, "seconds": total}
        )
        return
    headings = ("CONFIG", "DENSITY", "REPEAT", "ROLLOUTS", "TIME")
    output.print_table(headings, [(*row[:-1], format_duration(row[-1])) for row in rows], right=headings[1:])
    for name, reason in refused.items():
        click.echo(f"{name} is refused: {reason}.")
    for name, ceiling in ceilings.items():
        click.echo(f"{name} has a ceiling of {ceiling.density}.")
    if plan.auto:
        click.echo(f"That is one likely path of a search among {', '.join(map(str, plan.densities))}.")
    click.echo(f"About {format_duration(total)}, if a turn takes {format_duration(turn_time)} (--turn-time).")


def _conclude(folder: Path, options: Mapping[str, Any]) -> None:
    findings = findings_at(folder, options)
    write_report(folder / run_folder.REPORT, [findings])
    output.show(findings, options["as_json"], print_findings)
    if not options["as_json"]:
        click.echo(f"Report: {(folder / run_folder.REPORT).resolve()}")
