"""What sandboxctl's commands share: their client, and the options that several take."""

import itertools
import sys
from collections.abc import Iterable

import click

from sandboxd.cli import output
from sandboxd.client.sync import Client
from sandboxd.model.sandbox import MAX_VCPUS, MIN_DISK, MIN_MEMORY
from sandboxd.model.units import TIB, format_size, parse_duration, parse_size

Pairs = tuple[tuple[str, str], ...]


def duration_type(least: float, days: int) -> output.Parsed:
    """The API checks the range too, but speaks of its own fields."""
    refusal = f"is not possible; give {least:g}s to {days}d"
    return output.within("duration", parse_duration, least, days * 86400, refusal)


def _size_type(least: int) -> output.Parsed:
    refusal = f"is not possible; give {format_size(least)} to 8 TiB, with the unit, like 512M"
    return output.within("size", parse_size, least, 8 * TIB, refusal)


TTL = duration_type(0.001, 366)
POLICY = output.Parsed("policy", lambda text: text if text in ("none", "internet") else text.split(","))
id_argument = click.argument("sandbox_id", metavar="ID")
ttl_option = click.option("--ttl", type=TTL, help="How long the lease lasts.")
keep_option = click.option("--keep-for", type=TTL, help="Delete it after this long.")
image_option = click.option(
    "--image", metavar="REF", help="In place of a template, where the host allows its registry."
)
size_options = output.together(
    click.option("--vcpus", type=click.IntRange(1, MAX_VCPUS), help="Default: the template's."),
    click.option("--memory", type=_size_type(MIN_MEMORY), help="Default: the template's."),
    click.option(
        "--disk", type=_size_type(MIN_DISK), help="Room for what it writes. Default: the template's."
    ),
)
network_option = click.option(
    "--network", type=POLICY, help="none (the default), internet, or a list like pypi.org,192.0.2.7:443."
)
template_option = click.option(
    "-t", "--template", metavar="NAME", default="python", show_default=True, help="What it starts as."
)
label_option = click.option(
    "-l", "--label", "labels", type=output.PAIR, multiple=True, help="Label the sandbox. Repeatable."
)
filter_option = click.option(
    "-l", "--label", "labels", type=output.PAIR, multiple=True, help="Only with this label. Repeatable."
)
wait_option = click.option(
    "--wait",
    type=duration_type(0, 1),
    help="How long to wait for room on a full host. Default: timeouts.create.",
)
process_options = output.together(
    click.option("-e", "--env", type=output.PAIR, multiple=True, help="Set a variable. Repeatable."),
    click.option("-w", "--workdir", metavar="DIR", help="Default: the template's."),
    click.option("-u", "--user", metavar="USER[:GROUP]", help="Default: the template's."),
)
views_option = click.option(
    "--count", "-n", type=click.IntRange(1), help="Views to show. Default: on a terminal no end, else one."
)


def views(count: int | None, as_json: bool) -> Iterable[int]:
    return itertools.count() if sys.stdout.isatty() and not (count or as_json) else range(count or 1)


def connect() -> Client:
    """A client of the daemon that `--url` and `--token` name. It is closed when the command ends."""
    context = click.get_current_context()
    options = context.find_root().params
    return context.with_resource(Client(options["url"], options["token"]))
