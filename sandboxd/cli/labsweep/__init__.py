"""The `labsweep` command."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from sandboxd.cli import output
from sandboxd.cli.labsweep.record import record
from sandboxd.cli.labsweep.run import run
from sandboxd.cli.labsweep.trainer_options import analysis_options, findings_at, print_findings
from sandboxd.client.sync import Client
from sandboxd.config import load_config
from sandboxd.errors import ConfigError, DaemonUnavailable, InvalidRequest
from sandboxd.sweep import run_folder
from sandboxd.sweep.report import dropin
from sandboxd.sweep.report.page import write_report
from sandboxd.version import __version__

PATH = click.Path(path_type=Path)


@output.group(
    "labsweep",
    examples="""
    labsweep run --auto --tasks tasks.jsonl --out results/mine
    labsweep analyze results/mine --host-price 11 --gpu-price 98
    sudo labsweep apply results/mine --host-price 11 --gpu-price 98
    """,
)
@click.version_option(__version__, prog_name="labsweep")
def labsweep() -> None:
    """Find the density at which a training step costs least, and where a host's tail latency breaks.

    It reaches the daemon at its local socket, or through SANDBOXD_URL and SANDBOXD_TOKEN (the admin token).
    """


labsweep.add_command(run)
labsweep.add_command(record)


@labsweep.command(
    examples="""
    labsweep analyze results/mine --batch-size 128 --group-size 16 --trainer turn
    labsweep analyze results/mine --host-price 11 --gpu-price 98 --hosts 16
    labsweep analyze samples.csv --group-size 8 --json
    """
)
@click.argument("path", type=PATH)
@analysis_options
@output.json_option
def analyze(path: Path, as_json: bool, **options: Any) -> None:
    """Print the cliff, the cost per step and the recommended density.

    PATH is a run's folder, or a CSV with the columns config, density, round and duration_us.
    """
    output.show(findings_at(path, options), as_json, print_findings)


@labsweep.command(
    examples="""
    labsweep report results/mine --host-price 11 --gpu-price 98
    labsweep report results/m8i results/m8a --out hosts.html
    """
)
@click.argument("paths", type=PATH, nargs=-1, required=True)
@click.option("-o", "--out", type=PATH, help="The file to write.  [default: beside the samples]")
@analysis_options
@output.json_option
def report(paths: Sequence[Path], out: Path | None, as_json: bool, **options: Any) -> None:
    """Write one HTML file that works offline. Several PATHS are shown side by side."""
    first = findings_at(paths[0], options)
    found = [first, *(findings_at(path, options, first.training) for path in paths[1:])]
    beside = paths[0] / run_folder.REPORT if paths[0].is_dir() else paths[0].with_suffix(".html")
    out = out or (beside if len(paths) == 1 else Path(run_folder.REPORT))
    out = out / run_folder.REPORT if out.is_dir() else out
    inputs = [
        file for path in paths for file in (path, path / run_folder.SAMPLES, path / run_folder.MANIFEST)
    ]
    if out.resolve() in map(Path.resolve, inputs):
        raise InvalidRequest(f"the report would replace {out}", "choose another --out")
    write_report(out, found)
    output.show({"report": out}, as_json, lambda _: click.echo(out))


@labsweep.command(
    examples="""
    sudo labsweep apply results/mine
    sudo labsweep apply results/mine --auto
    labsweep apply results/mine --print > conf.d/50-labsweep.toml
    labsweep apply results/mine --helm > density.yaml
    """
)
@click.argument("path", type=PATH)
@click.option("--use", metavar="CONFIG", help="One of the configs compared.  [default: the recommended one]")
@click.option(
    "--auto/--fixed",
    default=None,
    help='Start density = "auto" from the recommendation, or fix it there.  [default: as the config has it]',
)
@click.option("--print", "only_print", is_flag=True, help="Print the drop-in, and change nothing.")
@click.option("--helm", is_flag=True, help="Print values for the Helm chart, and change nothing.")
@click.option(
    "--config",
    type=PATH,
    default="/etc/sandboxd/sandboxd.toml",
    show_default=True,
    help="The daemon's config file. The drop-in goes in conf.d beside it.",
)
@click.option("--no-reload", is_flag=True, help="Write the drop-in, and leave the daemon as it is.")
@analysis_options
@output.json_option
def apply(
    path: Path,
    use: str | None,
    auto: bool | None,
    only_print: bool,
    helm: bool,
    config: Path,
    no_reload: bool,
    as_json: bool,
    **options: Any,
) -> None:
    """Write the recommendation as a config drop-in, and have the daemon reload. No sandbox is lost."""
    findings = findings_at(path, options)
    settings = dropin.recommended_settings(findings, use)
    density = settings["auto_density.start"] = settings["density"]
    if auto or (auto is None and _is_auto(config)):
        settings["density"] = "auto"
    text = (dropin.helm_values if helm else dropin.drop_in)(findings, settings)
    only_print |= helm
    for caveat in findings.caveats:
        output.note(caveat)
    if findings.training.aim == "tail" and not findings.training.objective:
        output.note(
            "with no prices this stays below the cliff; --host-price and --gpu-price give the least cost"
        )
    elif findings.training.aim != "tail" and settings["density"] == "auto":
        output.note(f'density = "auto" guards the tail, so it may leave {density}; --fixed holds it there')
    if not (only_print or config.exists()):
        raise InvalidRequest(
            f"there is no {config}", "run this on the daemon's host, or use --config or --print"
        )
    written, reloaded = None, False
    if not only_print:
        with dropin.installed(config, text, settings) as written:
            reloaded = not no_reload and _reload(settings["density"])
    if as_json:
        form = "yaml" if helm else "toml"
        output.print_json({"settings": settings, "path": written, "reloaded": reloaded, form: text})
    elif only_print:
        sys.stdout.write(text)
    else:
        state = "the daemon has taken it" if reloaded else "`systemctl reload sandboxd` puts it to use"
        what = f'"auto", starting at {density},' if settings["density"] == "auto" else density
        click.echo(f"Wrote density {what} to {written}, for the objective {findings.training.aim}; {state}.")


def _is_auto(config: Path) -> bool:
    try:
        return load_config(config).density == "auto"
    except ConfigError:  # --print needs none, and otherwise the error comes later
        return False


def _reload(density: object) -> bool:
    try:
        with Client() as client:
            status = client.reload()
    except DaemonUnavailable as error:
        output.note(error.message)
        return False
    if status.settings["density"] != density and not status.overridden_by:
        raise InvalidRequest(
            f"the daemon kept density {status.density}",
            "check that --config and SANDBOXD_URL name the same daemon, or use --no-reload",
        )
    return True


def main() -> None:
    output.run(labsweep)
