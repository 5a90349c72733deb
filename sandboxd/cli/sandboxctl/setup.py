"""`sandboxctl setup`."""

import os
from pathlib import Path

import click

from sandboxd.cli import output
from sandboxd.cli.sandboxctl.setup_steps import Setup
from sandboxd.config import DEFAULT_PATH
from sandboxd.host.install.releases import parse_sha256, parse_version
from sandboxd.model.text import printable


@output.command(
    examples="""
        sudo sandboxctl setup
        sudo sandboxctl setup --from ./firecracker-v1.12.1-x86_64.tgz
        sudo sandboxctl setup --from https://mirror.example/firecracker --no-start
    """,
)
@click.option(
    "--from",
    "places",
    metavar="PLACE",
    multiple=True,
    help="A file, folder or mirror's URL to fetch from, in place of upstream. Repeatable.",
)
@click.option(
    "--firecracker",
    "version",
    type=output.Parsed("version", parse_version),
    help="Install this release, even over another.",
)
@click.option(
    "--sha256", type=output.Parsed("hex", parse_sha256), help="The checksum of Firecracker's archive."
)
@click.option(
    "--python",
    metavar="IMAGE|TAR",
    help="The python template's root files. Default: sandboxd-guest's, else the image python:3.11-slim.",
)
@click.option("--config", "path", type=Path, default=DEFAULT_PATH, show_default=True, help="The config file.")
@click.option("--prefix", type=Path, default="/usr/local", show_default=True, help="Where files go.")
@click.option("--no-start", is_flag=True, help="Only install, as for a machine image. It needs no KVM.")
@output.json_option
def setup(
    places: tuple[str, ...],
    version: str | None,
    sha256: str | None,
    python: str | None,
    path: Path,
    prefix: Path,
    no_start: bool,
    as_json: bool,
) -> None:
    """Take this host to a first sandbox.

    It installs what is missing of Firecracker, a guest kernel and the python template, starts sandboxd and
    runs a sandbox. Downloads are checked by SHA-256. It is safe to repeat, and ends no leased sandbox.
    """
    # The daemon's group must be able to run what root installs.
    os.umask(0o022)
    work, done = Setup(Path(os.path.abspath(path)), Path(os.path.abspath(prefix)), places), []
    for step in work.steps(version, sha256, python, start=not no_start):
        done.append(step)
        if not as_json:
            click.echo(f"{step.what:13} {printable(step.outcome)}")
    if as_json:
        output.print_json(done)
