"""`sandboxctl fork`, `pause`, `resume` and `checkpoint`."""

from datetime import datetime

import click

from sandboxd.cli import output
from sandboxd.cli.sandboxctl import shared
from sandboxd.cli.sandboxctl.shared import Pairs, connect
from sandboxd.model.units import format_size


@output.command(examples="sandboxctl fork $id --count 4 --label turn=3")
@shared.id_argument
@click.option("--count", type=click.IntRange(min=1), default=1, metavar="N", help="Copies: all N or none.")
@shared.ttl_option
@shared.label_option
@shared.wait_option
@output.json_option
def fork(
    sandbox_id: str, count: int, ttl: float | None, labels: Pairs, wait: float | None, as_json: bool
) -> None:
    """Copy a running sandbox, and print the copies' ids.

    They go on from its memory, processes and disk.
    """
    children = connect().get(sandbox_id).fork(count, ttl=ttl, labels=dict(labels), timeout=wait)
    infos = [child.info for child in children]
    output.show(infos, as_json, lambda _: click.echo("\n".join(info.id for info in infos)))


@output.command(examples="sandboxctl pause $id")
@shared.id_argument
@click.option("--no-memory", is_flag=True, help="Keep only the files.")
@shared.keep_option
def pause(sandbox_id: str, no_memory: bool, keep_for: float | None) -> None:
    """Put a sandbox on disk, and free its CPU and memory.

    It stays there, through restarts and reboots, until `resume` or `rm`.
    """
    connect().get(sandbox_id).pause(memory=not no_memory, keep_for=keep_for)


@output.command(examples="sandboxctl resume $id --ttl 1h")
@shared.id_argument
@shared.ttl_option
@shared.network_option
@shared.wait_option
def resume(sandbox_id: str, ttl: float | None, network: str | list[str] | None, wait: float | None) -> None:
    """Bring a paused sandbox back."""
    connect().get(sandbox_id).resume(ttl=ttl, timeout=wait, network=network)


@output.group(
    examples="""
        sandboxctl checkpoint create $id installed
        sandboxctl create --checkpoint installed
    """,
)
def checkpoint() -> None:
    """Store a sandbox's state under a name, to create from."""


@checkpoint.command(examples="sandboxctl checkpoint create $id installed")
@shared.id_argument
@click.argument("name")
@click.option("--no-memory", is_flag=True, help="Keep only the files.")
@shared.keep_option
@output.json_option
def create(sandbox_id: str, name: str, no_memory: bool, keep_for: float | None, as_json: bool) -> None:
    """Store a sandbox's memory, processes and disk. It runs on."""
    info = connect().get(sandbox_id).checkpoint(name, memory=not no_memory, keep_for=keep_for)
    if as_json:
        output.print_json(info)


@checkpoint.command(examples="sandboxctl checkpoint ls")
@output.json_option
def ls(as_json: bool) -> None:
    """List the checkpoints."""
    infos = connect().checkpoints()
    if as_json:
        return output.print_json(infos)
    rows = [
        (
            info.name,
            info.template,
            _date(info.created_at),
            format_size(info.size),
            info.problem,
            _date(info.kept_until) if info.kept_until else None,
        )
        for info in infos
    ]
    return output.print_table(["NAME", "TEMPLATE", "CREATED", "SIZE", "PROBLEM", "EXPIRES"], rows)


def _date(unix_time: float) -> str:
    return datetime.fromtimestamp(unix_time).isoformat("T", "seconds")


@checkpoint.command(examples="sandboxctl checkpoint rm installed")
@click.argument("name")
def rm(name: str) -> None:
    """Remove a checkpoint. Sandboxes that came from it run on."""
    connect().remove_checkpoint(name)
