"""`sandboxctl status` and `topology`."""

import time
from collections import Counter

import click

from sandboxd.cli import output
from sandboxd.cli.sandboxctl.fleet_status import backlog_clause, print_fleet
from sandboxd.cli.sandboxctl.shared import connect
from sandboxd.cli.sandboxctl.templates import print_templates
from sandboxd.model.status import Status
from sandboxd.model.topology import Node, Topology
from sandboxd.model.units import format_cpu_list, format_duration, format_size

_MISHAPS = ("worker_restarts", "lost_for_memory", "park_failures")


@output.command(
    examples="""
        sandboxctl status
        sandboxctl status --json | jq .counters
        sandboxctl status --fleet
    """,
)
@click.option("--fleet", is_flag=True, help="Show every node of the fleet, a line each.")
@output.json_option
def status(fleet: bool, as_json: bool) -> None:
    """Show the daemon, its load and its templates."""
    if fleet:
        output.show(connect().fleet_status(), as_json, print_fleet)
    else:
        output.show(connect().status(), as_json, _print_status)


def _print_status(state: Status) -> None:
    output.print_fields(_summary(state))
    click.echo()
    output.print_table(
        ["NODE", "CPUS", "LEASED", "POOLED", "SLOTS"],
        [(node.id, node.cpus, node.leased, node.pooled, node.slots) for node in state.nodes],
    )
    if limits := limit_table(state):
        click.echo(f"\n{limits}")
    click.echo()
    print_templates(state.templates)
    if state.pools:
        click.echo()
        output.print_table(
            ["POOL", "VCPUS", "MEMORY", "DISK", "POOLED"],
            [
                (
                    it.template or "(blank)",
                    it.vcpus,
                    *map(format_size, (it.memory, it.disk)),
                    f"{it.pooled}/{it.pool_target}",
                )
                for it in state.pools
            ],
        )


def load_line(state: Status) -> str:
    auto = " (auto)" if any(node.auto for node in state.nodes) else ""
    gated = sum(node.gated for node in state.nodes)
    gate = f", {gated} commands at the gate" if gated else ""
    waiting = f"{state.queued} queued{gate}{backlog_clause([state])}"
    workers = f", on {state.workers} workers" if state.workers > 1 else ""
    parked = f", {state.parked} of them parked" if state.parked else ""
    short = ", short of memory" if state.short_of_memory else ""
    return f"{state.leased} leased of {state.density}{auto}{parked}, {waiting}{short}{workers}"


def limit_table(state: Status) -> str:
    """Empty unless the density is "auto"."""
    rows = [
        (
            node.id,
            auto.limit,
            f"{auto.floor}-{auto.ceiling}",
            auto.slowdown and f"{auto.slowdown:.2f}",
            f"{format_duration(max(1, round(time.time() - auto.changed_at)))} ago: {auto.reason}",
        )
        for node in state.nodes
        if (auto := node.auto)
    ]
    return output.format_table(["NODE", "LIMIT", "RANGE", "SLOWDOWN", "LAST CHANGE"], rows) if rows else ""


def _summary(state: Status) -> list[tuple[str, str]]:
    host, probes = state.host, state.probes
    shares = ", which shares the host's kernel" if state.backend == "bubblewrap" else ""
    fields = [
        ("Daemon", f"sandboxd {state.version}, up {format_duration(max(time.time() - state.started_at, 0))}"),
        ("Backend", f"{state.backend} {state.backend_version}{shares}"),
        *(("Unenforced", what) for what in state.unenforced),
        ("Host", f"{host.hostname} ({host.virtualisation}), Linux {host.kernel}"),
        ("Hardware", f"{host.cpus} CPUs of {host.cpu_model}, {format_size(host.memory)}"),
        ("Sandboxes", load_line(state)),
        ("Mishaps", ", ".join(f"{n} {name}" for name in _MISHAPS if (n := state.counters.get(name)))),
        ("Cache", f"{format_size(state.cache_used)} of {format_size(state.cache_size)}"),
        ("Placement", state.placement),
        ("Probes", f"{probes.state}: {probes.reason}" if probes.reason else probes.state),
        ("Overrides", state.overridden_by and f"held by {state.overridden_by}"),
        ("Draining", state.draining and "new sandboxes are refused"),
        ("Config error", state.config_error),
    ]
    return [(name, value) for name, value in fields if value]


@output.command(
    examples="""
        sandboxctl topology
        sandboxctl topology --json | jq '.nodes[0].cores'
    """,
)
@output.json_option
def topology(as_json: bool) -> None:
    """Show the host's NUMA nodes, cores and caches."""
    output.show(connect().topology(), as_json, _print_topology)


def _print_topology(host: Topology) -> None:
    output.print_table(
        ["NODE", "CPUS", "CORES", "THREADS/CORE", "RESERVED", "MEMORY"],
        [_node_row(host, node) for node in host.nodes],
    )
    if caches := Counter((cache.level, cache.size, len(cache.cpus)) for cache in host.caches):
        click.echo()
        output.print_table(
            ["CACHE", "COUNT", "CPUS/CACHE", "SIZE"],
            [(f"L{level}", count, cpus, format_size(size)) for (level, size, cpus), count in caches.items()],
        )
    if host.offline:
        click.echo(f"\nOffline CPUs: {format_cpu_list(host.offline)}")


def _node_row(host: Topology, node: Node) -> tuple[object, ...]:
    return (
        node.id,
        format_cpu_list(node.cpus),
        len(node.cores),
        max(map(len, node.cores), default=None),
        format_cpu_list(node.cpus.intersection(host.reserved)),
        format_size(node.memory) if node.memory else f"none, uses node {node.memory_node}",
    )
