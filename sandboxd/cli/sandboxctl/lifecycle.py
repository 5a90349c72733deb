"""`sandboxctl create`, `ls`, `inspect`, `renew` and `rm`."""

import sys
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from datetime import datetime

import click
from msgspec.structs import asdict

from sandboxd.cli import output
from sandboxd.cli.sandboxctl import shared
from sandboxd.cli.sandboxctl.progress import showing_build
from sandboxd.cli.sandboxctl.shared import Pairs, connect
from sandboxd.errors import InvalidRequest, NotFound, SandboxPaused
from sandboxd.model.sandbox import SandboxInfo
from sandboxd.model.units import format_duration, format_size


@output.command(
    examples="""
        id=$(sandboxctl create --ttl 1h)
        sandboxctl create --template python --count 8 --label run=r1
    """,
)
@shared.template_option
@shared.image_option
@shared.size_options
@click.option("--count", type=click.IntRange(min=1), metavar="N", help="Lease a group: all N or none.")
@click.option("--ttl", type=shared.TTL, help="How long the lease lasts. Default: leases.ttl.")
@shared.label_option
@click.option("-e", "--env", type=output.PAIR, multiple=True, help="Set a variable for every command.")
@shared.network_option
@click.option("--checkpoint", metavar="NAME", help="Start from this checkpoint, in place of the template.")
@click.option("--group", "key", metavar="KEY", help="In a fleet, go to the node of the others with this key.")
@shared.wait_option
@click.option("--json", "as_json", is_flag=True, help="Print JSON: an object, or with --count a list.")
def create(
    template: str,
    image: str | None,
    vcpus: int | None,
    memory: int | None,
    disk: int | None,
    count: int | None,
    ttl: float | None,
    labels: Pairs,
    env: Pairs,
    network: str | list[str] | None,
    checkpoint: str | None,
    key: str | None,
    wait: float | None,
    as_json: bool,
) -> None:
    """Lease a sandbox and print its id.

    It lasts until `rm`, or until its lease runs out. `renew` extends the lease.
    """
    client = connect()
    with showing_build(client, None if checkpoint else image or template):
        group = client.create_group(
            template,
            count or 1,
            ttl=ttl,
            labels=dict(labels),
            env=dict(env),
            timeout=wait,
            network=network,
            checkpoint=checkpoint,
            image=image,
            group=key,
            vcpus=vcpus,
            memory=memory,
            disk=disk,
        )
    infos = [sandbox.info for sandbox in group]
    output.show(infos if count else infos[0], as_json, lambda _: _print_ids(info.id for info in infos))


@output.command(
    examples="""
        sandboxctl ls --label run=r1
        sandboxctl ls --json | jq -r '.[].template'
    """,
)
@shared.filter_option
@click.option("-q", "--quiet", is_flag=True, help="Print only the ids.")
@output.json_option
def ls(labels: Pairs, quiet: bool, as_json: bool) -> None:
    """List the leased sandboxes."""
    infos = [sandbox.info for sandbox in connect().list(output.selector(labels))]
    infos.sort(key=lambda info: info.created_at)
    now = time.time()
    if as_json:
        output.print_json(infos)
    elif quiet:
        _print_ids(info.id for info in infos)
    else:
        output.print_table(
            ["ID", "TEMPLATE", "NODE", "AGE", "EXPIRES", "LABELS"],
            [
                (
                    i.id,
                    i.template,
                    i.node,
                    _span(now - i.created_at),
                    _time_left(i, now),
                    _pairs(i.labels),
                )
                for i in infos
            ],
        )


@output.command(
    examples="""
        sandboxctl inspect $id
        sandboxctl inspect $id --json | jq .stages
    """,
)
@shared.id_argument
@output.json_option
def inspect(sandbox_id: str, as_json: bool) -> None:
    """Show a sandbox's lease, placement, create time, memory and running commands."""
    client = connect()
    box = client.get(sandbox_id)
    info, used, commands = box.info, None, None
    # It may be paused or have just ended, and a daemon of the first release lists no commands.
    with suppress(SandboxPaused, NotFound, InvalidRequest):
        used = client.memory(sandbox_id)
        commands = box.commands()
    if as_json:
        return output.print_json({**asdict(info), "memory_use": used, "commands": commands})
    end = info.kept_until if info.state == "paused" else info.expires_at
    fields: list[tuple[str, object]] = [
        ("Id", info.id),
        ("Template", info.template),
        ("Backend", info.backend),
        ("State", info.state),
        ("Network", info.network if isinstance(info.network, str) else ",".join(info.network)),
        ("Forked from", info.parent),
        ("Labels", _pairs(info.labels)),
        ("Created", _moment(info.created_at)),
        ("Expires", f"{_moment(end)} (in {_span(end - time.time())})" if end else "never"),
        ("vCPUs", info.vcpus),
        ("Memory", format_size(info.memory)),
    ]
    if info.state != "paused":
        running = [
            f"{it.program} for {format_duration(it.running_for)} (id {it.id})" for it in commands or ()
        ]
        fields += [
            (
                "Memory used",
                used and f"{format_size(used.pss)} of the host's, {format_size(used.private)} private",
            ),
            ("Parked", format_size(used.parked) if used and used.parked else None),
            ("Node", info.node),
            ("Slot", info.slot),
            ("Process", f"{info.pid}, uid {info.uid}"),
            ("Cgroup", info.cgroup),
            ("Pool", "hit" if info.pool_hit else "miss"),
            ("Stages", ", ".join(f"{name} {format_duration(took)}" for name, took in info.stages.items())),
            *(("Running", line) for line in running or ["unknown" if commands is None else "nothing"]),
        ]
    return output.print_fields(fields)


def _time_left(info: SandboxInfo, now: float) -> str:
    if info.state != "paused":
        return _span(info.expires_at - now)
    return f"paused,{_span(info.kept_until - now)}" if info.kept_until else "paused"


@output.command(
    examples="""
        sandboxctl renew $id --ttl 2h
        sandboxctl renew $(sandboxctl ls -q --label run=r1)
    """,
)
@click.argument("ids", metavar="ID...", nargs=-1, required=True)
@click.option("--ttl", type=shared.TTL, help="From now. Default: the lease's last ttl.")
def renew(ids: tuple[str, ...], ttl: float | None) -> None:
    """Extend leases."""
    client = connect()
    if len(_for_each(ids, lambda sandbox_id: client.get(sandbox_id).renew(ttl))) < len(set(ids)):
        sys.exit(1)


@output.command(
    examples="""
        sandboxctl rm $id
        sandboxctl rm --label run=r1
    """,
)
@click.argument("ids", metavar="[ID]...", nargs=-1)
@shared.filter_option
@output.json_option
def rm(ids: tuple[str, ...], labels: Pairs, as_json: bool) -> None:
    """Destroy sandboxes, by id or by label, and print their ids."""
    if bool(ids) == bool(labels):
        raise click.UsageError("give either ids or --label")
    client = connect()
    destroyed = client.destroy_all(output.selector(labels)) if labels else _for_each(ids, client.destroy)
    output.show(destroyed, as_json, _print_ids)
    if len(destroyed) < len(set(ids)):
        sys.exit(1)


def _for_each(ids: Iterable[str], act: Callable[[str], None]) -> list[str]:
    """Returns those that were found. One that is gone does not keep the rest from their turn."""
    done = []
    for sandbox_id in dict.fromkeys(ids):
        try:
            act(sandbox_id)
            done.append(sandbox_id)
        except NotFound as error:
            output.note(str(error) if sandbox_id in error.message else f"{sandbox_id}: {error}")
    return done


def _print_ids(ids: Iterable[str]) -> None:
    click.echo("".join(f"{sandbox_id}\n" for sandbox_id in ids), nl=False)


def _pairs(labels: Mapping[str, str]) -> str:
    return ",".join(f"{key}={value}" for key, value in sorted(labels.items()))


def _span(seconds: float) -> str:
    """One word, so that awk can count columns."""
    return format_duration(round(seconds)).replace(" ", "") if seconds >= 1 else "0s"


def _moment(unix_time: float) -> str:
    return datetime.fromtimestamp(unix_time).astimezone().isoformat(" ", "seconds")
