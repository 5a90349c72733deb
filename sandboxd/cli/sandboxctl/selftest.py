"""`sandboxctl selftest`."""

import os
import sys
from pathlib import Path

import click
import msgspec

from sandboxd.cli import output
from sandboxd.client.sync import Client
from sandboxd.config import DEFAULT_PATH, load_config, parse_config
from sandboxd.errors import HostError, InvalidRequest
from sandboxd.model.text import printable


@output.command(
    examples="""
        sudo sandboxctl selftest
        sudo sandboxctl selftest --out /tmp/report.json
    """,
)
@click.option("--config", "path", type=Path, help=f"Default: {DEFAULT_PATH}, if it exists.")
@click.option("--out", type=Path, default="sandboxd-selftest.json", show_default=True, help="The report.")
def selftest(path: Path | None, out: Path) -> None:
    """Try real sandboxes on this idle host, and write a report that holds no secret.

    It runs a sandbox on each NUMA node, a fork, a network policy, a fair time-out and a delay that the probes
    must name, and times cycles beside bare Firecracker. The exit status is 1 if a check fails.
    """
    if os.geteuid():
        raise HostError("selftest needs root, on the daemon's own host", "run it there with sudo")
    if out.is_dir() or not os.access(out.parent, os.W_OK):
        raise InvalidRequest(f"cannot write the report to {out}", "give --out a file in a folder that exists")
    from sandboxd.selftest import run

    def show(check: run.Check) -> None:
        click.echo(f"{check.outcome:8} {check.name:15} {printable(check.found)}")

    config = load_config(path or DEFAULT_PATH) if path or DEFAULT_PATH.exists() else parse_config({})
    with Client(f"unix://{config.socket}", retry_for=0, local=True) as client:
        report = run.selftest(client, config, show)
    out.write_bytes(msgspec.json.format(msgspec.json.encode(report)) + b"\n")
    output.note(f"the report is in {out}")
    sys.exit(any(check.outcome == "failed" for check in report.checks))
