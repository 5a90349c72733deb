"""`sandboxctl status --fleet`."""

from collections.abc import Sequence

import click

from sandboxd.cli import output
from sandboxd.model.fleet import FleetStatus, Member
from sandboxd.model.status import Status
from sandboxd.model.text import printable
from sandboxd.model.units import format_duration


def backlog_clause(hosts: Sequence[Status]) -> str:
    if not (waiting := sum(host.backlog for host in hosts)):
        return ""
    longest = format_duration(max(host.backlog_seconds for host in hosts))
    return f", {waiting} in /run_code's backlog (up to {longest})"


def print_fleet(fleet: FleetStatus) -> None:
    answered = [member.status for member in fleet.members if member.status]
    leased, density, queued = (
        sum(getattr(status, key) for status in answered) for key in ("leased", "density", "queued")
    )
    output.print_fields(
        [
            ("Nodes", f"{len(answered)} of {len(fleet.members)} up, as {fleet.node} sees them"),
            ("Sandboxes", f"{leased} leased of {density}, {queued} queued{backlog_clause(answered)}"),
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
