"""`sandboxd-pod`: the container image's entry point."""

import signal
import sys
from typing import Any

import click

from sandboxd.cli import output
from sandboxd.errors import HostError
from sandboxd.host.install import releases
from sandboxd.pod import node
from sandboxd.pod.holds import set_hold
from sandboxd.pod.kube import Kube
from sandboxd.pod.supervisor import Release, supervise
from sandboxd.pod.uninstall import CLEANED, clean_every_node


@output.group("sandboxd-pod", examples="helm install sandboxd packaging/helm/sandboxd")
def pod() -> None:
    """Run sandboxd on a Kubernetes node. The Helm chart gives it its arguments and mounts."""


def _node_options(function: Any) -> Any:
    for flag, variable, text in (
        ("--runtime-dir", "NODE_RUNTIME_DIR", "The node's path for what is mounted at /run/sandboxd."),
        ("--store", "NODE_STORE", "The node's path for what is mounted at /var/lib/sandboxd."),
        ("--name", "NODE_NAME", "The node's name."),
    ):
        function = click.option(flag, envvar=variable, show_envvar=True, required=True, help=text)(function)
    return function


@pod.command()
@_node_options
@click.option(
    "--firecracker",
    "version",
    type=output.Parsed("version", releases.parse_version),
    default=releases.DEFAULT_FIRECRACKER,
    help="The release to fetch, once for each node.",
)
@click.option("--from", "places", metavar="PLACE", multiple=True, help="A mirror, in place of upstream.")
@click.option("--sha256", type=output.Parsed("hex", releases.parse_sha256), help="Its archive's checksum.")
@click.option("--hold-for", type=output.DURATION, help="Hold off autoscalers until this long after a lease.")
def run(version: str, places: list[str], sha256: str | None, hold_for: float | None, **where: str) -> None:
    """Start the holder on the node if need be, and serve. Sandboxes outlive it."""
    sys.exit(supervise(node.Node(**where), Release(version, places, sha256), hold_for))


@pod.command()
@_node_options
def clean(**where: str) -> None:
    """End the node's sandboxes, delete all that was put on it, and wait to be stopped."""
    node.clean(node.Node(**where))
    try:
        set_hold(Kube(), where["name"], False)
    except HostError as error:
        output.note(f"its annotations for autoscalers stay: {error}")
    output.note("the node is clean")
    CLEANED.touch()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    signal.pause()


@pod.command()
@click.argument("daemon_set")
@click.option("--timeout", type=output.DURATION, default="4m", help="Fail if a node is not clean by then.")
def uninstall(daemon_set: str, timeout: float) -> None:
    """Have every pod of DAEMON_SET clean its node."""
    clean_every_node(Kube(), daemon_set, timeout)


def main() -> None:
    output.run(pod)
