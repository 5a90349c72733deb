"""`sandboxctl network` and `forward`."""

import time

import click

from sandboxd.cli import output
from sandboxd.cli.sandboxctl.shared import POLICY, connect, id_argument

_PORT = click.IntRange(1, 65535)


@output.command(
    examples="""
        sandboxctl network $id internet
        sandboxctl network $id 192.0.2.7:443,198.51.100.0/24,dns
        sandboxctl network $id none
    """,
)
@id_argument
@click.argument("policy", type=POLICY)
def network(sandbox_id: str, policy: str | list[str]) -> None:
    """Change what a sandbox may reach.

    POLICY is none, internet, or a list of ADDRESS[/PREFIX][:PORT[-PORT]] and dns, with commas.
    """
    connect().get(sandbox_id).set_network(policy)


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
