import math
import time
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

import click
import msgspec

from benchmarks import BENCHMARKS
from benchmarks.frame import Bench, OutOfTime, Report
from sandboxd import Client
from sandboxd.cli import output
from sandboxd.host.facts import host_info
from sandboxd.model.status import HostInfo
from sandboxd.model.text import suggest
from sandboxd.version import __version__

_RESULT_VERSION = 1
_UNFINISHED = 75


@click.command(
    cls=output.Command,
    epilog=f"Names: {', '.join(BENCHMARKS)}.",
    examples="""
        make bench BENCH=blind-trial
        python -m benchmarks images --set base_mb 20 --set images 5
        python -m benchmarks --stop-after 5m blind-trial; python -m benchmarks --resume blind-trial
    """,
)
@click.argument("names", nargs=-1)
@click.option("--out", type=Path, default="results/benchmarks", show_default=True, help="For NAME.json.")
@click.option("--stop-after", type=output.DURATION, help=f"Begin no step after this, and exit {_UNFINISHED}.")
@click.option("--resume", is_flag=True, help="Keep the steps of an unfinished run.")
@click.option(
    "--set",
    "options",
    type=(str, click.IntRange(1)),
    multiple=True,
    metavar="NAME N",
    help="A size or a count.",
)
def benchmarks(
    names: Sequence[str],
    out: Path,
    stop_after: float | None,
    resume: bool,
    options: Sequence[tuple[str, int]],
) -> None:
    """Run the named benchmarks, or all, against SANDBOXD_URL. A missed target makes the exit status 1."""
    for name in names:
        if name not in BENCHMARKS:
            raise click.UsageError(f"no benchmark is called {name!r}; {suggest(name, BENCHMARKS)}")
    out.mkdir(parents=True, exist_ok=True)
    deadline = time.monotonic() + (math.inf if stop_after is None else stop_after)
    missed = False
    for name in names or BENCHMARKS:
        steps = out / f"{name}.steps.jsonl"
        if not resume:
            steps.unlink(missing_ok=True)
        module = import_module(f"benchmarks.{BENCHMARKS[name]}")
        with Client() as client, Bench(client, steps, deadline, dict(options)) as bench:
            try:
                report = module.run(bench)
            except OutOfTime:
                output.note(f"{name} is unfinished; go on with --resume")
                raise click.exceptions.Exit(_UNFINISHED) from None
            host = host_info() if getattr(module, "NATIVE", False) else client.status().host
        _print(name, host, report, bench.lost)
        if unused := dict(options).keys() - bench.used_options:
            output.note(f"{name} has no {', '.join(sorted(unused))}; it ran with {bench.used_options}")
        result = {
            "version": _RESULT_VERSION,
            "benchmark": name,
            "host": host,
            "sandboxd": __version__,
            "options": bench.used_options,
            "guests_lost": bench.lost,
            **msgspec.structs.asdict(report),
        }
        (out / f"{name}.json").write_bytes(msgspec.json.format(msgspec.json.encode(result)) + b"\n")
        steps.unlink(missing_ok=True)
        missed |= not all(target.met for target in report.targets)
    raise click.exceptions.Exit(int(missed))


def _print(name: str, host: HostInfo, report: Report, lost: int) -> None:
    click.echo(f"{name} on {host.hostname} ({host.virtualisation}, {host.cpus} CPUs, Linux {host.kernel})\n")
    for table in report.tables:
        click.echo(output.format_table(table.columns, table.rows, table.columns[1:]) + "\n")
    for target in report.targets:
        click.echo(f"{'met   ' if target.met else 'MISSED'}  {target.goal}: {target.measured}")
    click.echo(f"Guests lost and retried: {lost}\n")


if __name__ == "__main__":
    output.run(benchmarks, "benchmarks")
