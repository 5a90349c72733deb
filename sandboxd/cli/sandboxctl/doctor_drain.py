"""`sandboxctl doctor` and `drain`."""

import math
import sys
import time
from pathlib import Path

import click

from sandboxd.cli import output
from sandboxd.cli.sandboxctl.shared import connect
from sandboxd.client.sync import Client
from sandboxd.config import DEFAULT_PATH, load_config, parse_config
from sandboxd.errors import Conflict, SandboxdError
from sandboxd.host.install.doctor import Finding, examine, examine_probes, mend
from sandboxd.model.text import printable


@output.command(
    examples="""
        sudo sandboxctl doctor
        sudo sandboxctl doctor --fix
    """,
)
@click.option("--config", "path", type=Path, help=f"Default: {DEFAULT_PATH}, if it exists.")
@click.option(
    "--fix", is_flag=True, help="Set the sysctl and sysfs values that it advises, until the next boot."
)
@output.json_option
def doctor(path: Path | None, fix: bool, as_json: bool) -> None:
    """Check whether this machine can run sandboxd, and run it well.

    Without --fix it changes nothing. The exit status is 1 if sandboxes cannot run.
    """
    config = load_config(path or DEFAULT_PATH) if path or DEFAULT_PATH.exists() else parse_config({})
    for finding in examine(config) if fix else ():
        if finding.setting:
            mend(finding)
            output.note(f"done: {finding.fix}")
    findings = examine(config)
    if config.backend == "firecracker":
        findings.append(_probes(f"unix://{config.socket}"))
    if as_json:
        output.print_json(findings)
    else:
        width = max(len(finding.check) for finding in findings)
        for finding in findings:
            click.echo(f"{finding.level:8} {finding.check:{width}}  {printable(finding.found)}")
            for name, text in (("effect", finding.effect), ("fix", finding.fix)):
                if text:
                    click.echo(f"{'':{width + 11}}{name}: {printable(text)}")
    sys.exit(any(finding.level == "failure" for finding in findings))


def _probes(url: str) -> Finding:
    """A daemon that has tried to load them knows best."""
    try:
        with Client(url, retry_for=0) as client:
            probes = client.status().probes
    except SandboxdError:
        return examine_probes()
    if probes.state in ("on", "starting"):
        return Finding("probes", "ok", probes.state)
    if probes.state == "off":
        fix = "set trace.probes = true"
    else:
        fix = examine_probes().fix or "see `journalctl -u sandboxd EVENT=probes_failed`"
    return Finding("probes", "warning", probes.reason or probes.state, "`timing` and `why` are partial", fix)


@output.command(
    examples="""
        sandboxctl drain --timeout 1h && sudo reboot
        sandboxctl drain --undo
    """,
)
@click.option(
    "--timeout", type=output.DURATION, help="Fail if leases still live after this. It stays drained."
)
@click.option("--undo", is_flag=True, help="Admit sandboxes again.")
def drain(timeout: float | None, undo: bool) -> None:
    """Refuse new sandboxes, and wait for the leased ones to end.

    Creates fail with HostOverloaded until `--undo`, `systemctl stop sandboxd` or a reboot.
    """
    client, shown = connect(), 0
    status = client.drain(not undo)
    deadline = time.monotonic() + (math.inf if timeout is None else timeout)
    while status.draining and (busy := sum(node.leased for node in status.nodes)):
        if time.monotonic() >= deadline:
            raise Conflict(
                f"{busy} sandboxes are still leased", "wait longer, or end them with `sandboxctl rm`"
            )
        if busy != shown:
            output.note(f"waiting for {(shown := busy)} sandboxes")
        time.sleep(0.5)
        status = client.status()
    if not (undo or status.draining):
        raise Conflict("someone undid the drain")
