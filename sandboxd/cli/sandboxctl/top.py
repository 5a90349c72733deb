"""`sandboxctl top`."""

import shutil
import sys
import time
from collections import Counter
from collections.abc import Sequence
from statistics import fmean

import click

from sandboxd.cli import output
from sandboxd.cli.sandboxctl.shared import Pairs, connect, filter_option, views, views_option
from sandboxd.cli.sandboxctl.status import limit_table, load_line
from sandboxd.model.diagnosis import Activity, SandboxActivity
from sandboxd.model.status import Status
from sandboxd.model.text import printable

_COLUMNS = {
    "GUEST": "guest",
    "QUEUE": "run_queue",
    "THROTTLE": "throttled",
    "FAULT": "page_fault",
    "EXIT": "kvm_exit",
    "IO": "device_io",
    "WAKE": "wake",
    "MEM": "memory_pressure",
    "IDLE": "guest_idle",
}
_CLEAR_SCREEN = "\x1b[H\x1b[2J"


@output.command(
    examples="""
        sandboxctl top
        sandboxctl top --label run=r1 --interval 5s
        sandboxctl top --json | jq '.sandboxes[].shares.run_queue'
    """,
)
@click.option("--interval", "-i", type=output.DURATION, default="1s", show_default=True, help="Of each view.")
@views_option
@filter_option
@output.json_option
def top(interval: float, count: int | None, labels: Pairs, as_json: bool) -> None:
    """Show live where each node's and sandbox's time goes.

    Figures are shares of the interval. A node's are the mean of its sandboxes'. `-` was not measured.
    """
    if not 0.01 <= interval <= 3600:
        raise click.BadParameter("it must be from 10ms to 1h", param_hint="--interval")
    client = connect()
    for number in views(count, as_json):
        activity = client.activity(interval)
        activity.sandboxes = [box for box in activity.sandboxes if set(labels) <= box.labels.items()]
        activity.sandboxes.sort(key=_order)
        if as_json:
            output.print_json(activity)
            continue
        lines = view(client.status(), activity).splitlines()
        if sys.stdout.isatty():
            width, height = shutil.get_terminal_size()
            click.echo(_CLEAR_SCREEN + "\n".join(line[:width] for line in lines[: height - 1]))
        else:
            click.echo("\n" * bool(number) + "\n".join(lines))


def _order(box: SandboxActivity) -> tuple[float, float, str]:
    """Those that wait most come first, then the busiest."""
    waiting = box.shares.get("run_queue", 0.0) + box.shares.get("throttled", 0.0)
    return -round(waiting, 2), round(box.shares.get("guest_idle", 0.0), 2), box.id


def _shares(boxes: Sequence[SandboxActivity]) -> list[str | None]:
    known = ([box.shares[cause] for box in boxes if cause in box.shares] for cause in _COLUMNS.values())
    return [f"{fmean(shares):.0%}" if shares else None for shares in known]


def _culprit(boxes: Sequence[SandboxActivity]) -> str | None:
    waits: Counter[str] = Counter()
    for box in boxes:
        if box.culprit:
            waits[box.culprit] += round(1000 * box.shares["run_queue"])
    return max(waits, key=waits.__getitem__, default=None)


def view(status: Status, activity: Activity) -> str:
    probes = status.probes.state + (f" ({status.probes.reason})" if status.probes.reason else "")
    heading = f"{time.strftime('%H:%M:%S')}  {status.host.hostname}: {load_line(status)}, probes {probes}"
    nodes = []
    for node in status.nodes:
        boxes = [box for box in activity.sandboxes if box.node == node.id]
        nodes.append((node.id, node.leased, node.pooled, *_shares(boxes), _culprit(boxes)))
    sandboxes = [
        (box.id, box.template, box.node, box.commands, *_shares([box]), box.culprit)
        for box in activity.sandboxes
    ]
    tables = (
        output.format_table([*columns, *_COLUMNS, "WAITS FOR"], rows, _COLUMNS)
        for columns, rows in (
            (["NODE", "LEASED", "POOLED"], nodes),
            (["SANDBOX", "TEMPLATE", "NODE", "CMDS"], sandboxes),
        )
    )
    return "\n\n".join(filter(None, (printable(heading), limit_table(status), *tables)))
