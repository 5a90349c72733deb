"""What labsweep's commands share: the trainer's options, and how findings are printed."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any, get_args

import click
from msgspec.structs import replace

from sandboxd.cli import output
from sandboxd.errors import InvalidRequest
from sandboxd.model.text import printable
from sandboxd.sweep.analysis.findings import Findings
from sandboxd.sweep.plan import Objective, Trainer, Training
from sandboxd.sweep.report import wording


def number(least: float, most: float) -> output.Parsed:
    def parse(text: str) -> float:
        with suppress(ValueError):
            return float(text)
        return math.nan

    return output.within("number", parse, least, most, f"is not a number from {least:g} to {most:g}")


def whole(least: int, most: int) -> output.Parsed:
    def parse(text: str | int) -> float:
        return int(text) if str(text).strip().isdecimal() else math.nan

    return output.within("n", parse, least, most, f"is not a whole number from {least} to {most}")


_TRAINING: dict[str, tuple[Any, str]] = {
    "trainer": (
        click.Choice(get_args(Trainer)),
        "What a step waits for: all, all at each turn, or each group.",
    ),
    "batch_size": (whole(1, 1 << 16), "Prompts in a step."),
    "group_size": (whole(1, 1 << 12), "Rollouts for each prompt."),
    "turns": (whole(1, 1000), "Turns in a rollout.  [default: as measured]"),
    "host_price": (number(0, 1e9), "Price of one sandbox host for an hour."),
    "gpu_price": (number(0, 1e9), "Price of all the waiting GPUs for an hour."),
    "hosts": (
        whole(1, 1 << 20),
        "Sandbox hosts; rollouts then run in waves.  [default: enough for one wave]",
    ),
    "objective": (
        click.Choice(get_args(Objective)),
        "The least cost per step, the shortest step, or staying below the cliff.  "
        "[default: cost with prices, else tail]",
    ),
    "cliff_factor": (number(1, 1000), "The cliff is where p99 stays this many times its low-density level."),
    "margin": (number(0, 0.9), "For tail: the share of the cliff's density to stay below it."),
}


def _training_option(name: str, kind: Any, text: str) -> Any:
    """It defaults to None, so that a run's own value holds unless one is given."""
    default = getattr(Training(), name)
    shown = f"{text}  [default: {default}]" if default else text
    return click.option(f"--{name.replace('_', '-')}", type=kind, help=shown)


training_options = output.together(*(_training_option(name, *rest) for name, rest in _TRAINING.items()))
_DECIMAL = "The CSV's decimal mark, where its numbers leave that in doubt."
analysis_options = output.together(
    training_options, click.option("--decimal", type=click.Choice(["point", "comma"]), help=_DECIMAL)
)


def training_from(options: Mapping[str, Any], base: Training | None = None) -> Training:
    return replace(base or Training(), **{key: options[key] for key in _TRAINING if options[key] is not None})


def require_numpy() -> None:
    if not find_spec("numpy"):
        raise InvalidRequest(
            "this command needs numpy", "run `apt install python3-numpy`, or `pip install 'sandboxd[sweep]'`"
        )


def findings_at(path: Path, options: Mapping[str, Any], training: Training | None = None) -> Findings:
    require_numpy()
    from sandboxd.sweep.analysis.analyze import analyze, run_at

    run = run_at(path)
    decimal = {"point": ".", "comma": ","}.get(options.get("decimal", ""))
    return analyze(path, training or training_from(options, run.training if run else None), decimal)


def _print_rows(rows: Sequence[Mapping[str, str]]) -> None:
    headings = [heading.upper() for heading in rows[0]]
    output.print_table(headings, [list(row.values()) for row in rows], right=headings[:-1])


def print_findings(findings: Findings) -> None:
    for name, text in wording.setting(findings):
        click.echo(printable(f"{name}: {text}"))
    for name, config in findings.configs.items():
        click.echo(f"\n{printable(name)}: {config.reason}")
        _print_rows(wording.table(config, findings.training))
        if config.choices:
            click.echo()
            _print_rows(wording.choices_table(config, findings.training))
    click.echo()
    for line in (
        *(f"Caveat: {caveat}" for caveat in findings.caveats),
        f"{wording.headline(findings)}.",
        *wording.explanation(findings),
    ):
        click.echo(printable(line))
    if findings.recommended_config:
        click.echo(printable(f"To use it: sudo {wording.apply_command(findings)}"))
