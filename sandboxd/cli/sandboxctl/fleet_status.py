"""`sandboxctl status --fleet`."""

import click

from sandboxd.cli import output
from sandboxd.model.fleet import FleetStatus, Member
from sandboxd.model.text import printable


def print_fleet(fleet: FleetStatus) -> None:
    answered = [member.status for member in fleet.members if member.status]
    leased, density, queued = (
        sum(getattr(status, key) for status in answered) for key in ("leased", "density", "queued")
    )
    output.print_fields(
        [
            ("Nodes", f"{len(answered)} of {len(fleet.members)} up, as {fleet.node} sees them"),
            ("Sandboxes", f"{leased} leased of {density}, {queued} queued"),
        ]
    )
    click.echo()
    output.print_table(
        ["NODE", "STATE", "LEASED", "DENSITY", "QUEUED", "POOLED", "BACKEND", "VERSION", "IDS", "URL"],
        map(_row, fleet.members),
        right={"LEASED", "DENSITY", "QUEUED", "POOLED"},
    )
    problems = [
        (it.name or it.url, it.problem or (it.status and it.status.config_error)) for it in fleet.members
    ]
    if lines := [printable(f"{who}: {problem}") for who, problem in problems if problem]:
        click.echo("\n" + "\n".join(lines))


def _row(member: Member) -> tuple[object, ...]:
    ids = member.id_prefix and f"{member.id_prefix}-*"
    if (it := member.status) is None:
        return member.name, member.state, *(None,) * 6, ids, member.url
    load = it.leased, it.density, it.queued, sum(node.pooled for node in it.nodes)
    state = "draining" if it.draining else member.state
    return member.name, state, *load, it.backend, it.version, ids, member.url
