"""`sandboxctl network`, `network-log` and `forward`."""

import time

import click

from sandboxd.cli import output
from sandboxd.cli.sandboxctl.shared import POLICY, connect, id_argument
from sandboxd.model.network import NetworkLog

_PORT = click.IntRange(1, 65535)


@output.command(
    examples="""
        sandboxctl network $id internet
        sandboxctl network $id 192.0.2.7:443,198.51.100.0/24,dns
        sandboxctl network $id 'example.com:443,*.example.com:443'
        sandboxctl network $id none
    """,
)
@id_argument
@click.argument("policy", type=POLICY)
def network(sandbox_id: str, policy: str | list[str]) -> None:
    """Change what a sandbox may reach.

    POLICY is none, internet, or a list with commas of dns, ADDRESS[/PREFIX], NAME and *.NAME.
    An address or a name may end in :PORT[-PORT].
    """
    connect().get(sandbox_id).set_network(policy)


@output.command("network-log", examples="sandboxctl network-log $id")
@id_argument
@output.json_option
def network_log(sandbox_id: str, as_json: bool) -> None:
    """List what a sandbox has tried to reach."""
    output.show(connect().get(sandbox_id).network_log(), as_json, _print_log)


def _print_log(log: NetworkLog) -> None:
    rows = [
        (
            each.host,
            each.port,
            each.protocol,
            "yes" if each.allowed else "no",
            each.count,
            each.reason or None,
        )
        for each in log.attempts
    ]
    output.print_table(["HOST", "PORT", "PROTOCOL", "ALLOWED", "COUNT", "REASON"], rows, ["PORT", "COUNT"])
    if log.truncated:
        output.note("the log is full, so later attempts may be missing")


@output.command(examples="sandboxctl forward $id 8000 --local-port 8080")
@id_argument
@click.argument("port", type=_PORT)
@click.option("--local-port", type=_PORT, help="Default: any free one.")
def forward(sandbox_id: str, port: int, local_port: int | None) -> None:
    """Lead a local TCP port to one in a sandbox, until Ctrl-C.

    It prints the local address.
    """
    sandbox = connect().get(sandbox_id)
    with sandbox.forward(port, local_port=local_port or 0) as tunnel:
        click.echo(f"{tunnel.host}:{tunnel.port}")
        while True:
            time.sleep(1)
            if tunnel.error:
                output.note(tunnel.error)
                tunnel.error = None
                sandbox.refresh()
