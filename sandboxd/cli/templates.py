"""`sandboxctl template`."""

import os
import sys
import time
from collections.abc import Iterator
from typing import Any, BinaryIO

import click
from msgspec.structs import replace

from sandboxd.cli import output
from sandboxd.cli.sandboxctl import connect
from sandboxd.cli.sandboxes import Pairs
from sandboxd.client import calls
from sandboxd.client.handles import CHUNK
from sandboxd.client.sync import Client
from sandboxd.model.template import Recipe, TemplateInfo, check_template
from sandboxd.model.units import format_size

_POLL = 0.1


@click.group(
    cls=output.Group,
    examples="""
        sandboxctl template ls
        sandboxctl template build big --from python --memory 2G
    """,
)
def template() -> None:
    """Build, list and remove templates."""


@template.command(
    examples="""
        sandboxctl template build big --from python --vcpus 2 --memory 2G
        sandboxctl template build app --rootfs app.tar --warmup 'python3 -c "import numpy"'
        docker export $container | sandboxctl template build app --rootfs - --workdir /app
    """
)
@click.argument("name")
@click.option("--rootfs", type=click.File("rb"), metavar="TAR", help="The root files. `-` is stdin.")
@click.option("--from", "base", metavar="TEMPLATE", help="Start from this template's files and settings.")
@click.option("--vcpus", type=int, metavar="N", help="Default: 1.")
@click.option("--memory", type=output.SIZE, help="Default: 256MiB.")
@click.option("--disk", type=output.SIZE, help="Room for what a sandbox writes. Default: 2GiB.")
@click.option("--warmup", metavar="LINE", help="A shell line that runs once, before the snapshot.")
@click.option("--prefault", metavar="LINE", help="A shell line that each clone runs before it is pooled.")
@click.option("-e", "--env", type=output.PAIR, multiple=True, help="Set a variable. Repeatable.")
@click.option("-w", "--workdir", metavar="DIR", help="Default: /workspace.")
@click.option("-u", "--user", metavar="USER[:GROUP]", help="Who runs commands. Default: root.")
@click.option("--pool", type=int, metavar="N", help="Clones kept ready on each node. Default: pool.size.")
@click.option("--reserve", type=float, default=0.0, metavar="SHARE", help="Of the host, 0 to 1. Default: 0.")
@click.option("--no-wait", is_flag=True, help="Return once the build has begun.")
@output.json_option
def build(
    name: str,
    rootfs: BinaryIO | None,
    base: str | None,
    env: Pairs,
    no_wait: bool,
    as_json: bool,
    **settings: Any,
) -> None:
    """Make or replace a template.

    An older one of that name serves until the new one is ready, and its leases are left alone.
    """
    if (rootfs is None) == (base is None):
        raise click.UsageError("give either --rootfs or --from")
    client = connect()
    recipe = Recipe(rootfs="") if base is None else client.template(base).recipe
    given = {key: value for key, value in settings.items() if value is not None}
    given |= {key: None for key in ("warmup", "prefault") if given.get(key) == ""}
    recipe = replace(recipe, env=recipe.env | dict(env), **given)
    check_template(name, recipe)  # before a long upload
    if rootfs:
        recipe = replace(recipe, rootfs=client.upload_root(_with_progress(rootfs)))
    info = client.build_template(name, recipe, wait=False)
    if not no_wait:
        info = _follow(client, info)
    if as_json:
        output.print_json(info)
    else:
        print_templates([info])


def _with_progress(archive: BinaryIO) -> Iterator[bytes]:
    chunks = iter(lambda: archive.read(CHUNK), b"")
    size = os.fstat(archive.fileno()).st_size
    label = f"uploading {format_size(size) if size else 'the root files'}"
    with click.progressbar(chunks, -(-size // CHUNK) or None, label, file=sys.stderr) as bar:
        yield from bar


def _follow(client: Client, info: TemplateInfo) -> TemplateInfo:
    began = time.monotonic()
    shown = None
    while not calls.built(info):
        if info.detail and info.detail != shown:
            output.note(f"[{time.monotonic() - began:.1f} s] {info.detail}")
            shown = info.detail
        time.sleep(_POLL)
        info = client.template(info.name)
    return info


@template.command(
    examples="""
        sandboxctl template ls
        sandboxctl template ls --json | jq '.[].recipe'
    """
)
@output.json_option
def ls(as_json: bool) -> None:
    """List the templates."""
    templates = connect().templates()
    if as_json:
        output.print_json(templates)
    else:
        print_templates(templates)


@template.command(examples="sandboxctl template rm big")
@click.argument("names", metavar="NAME...", nargs=-1, required=True)
def rm(names: tuple[str, ...]) -> None:
    """Remove templates."""
    client = connect()
    for name in dict.fromkeys(names):
        client.remove_template(name)


def print_templates(templates: list[TemplateInfo]) -> None:
    output.print_table(
        ["TEMPLATE", "STATE", "VCPUS", "MEMORY", "DISK", "POOL", "LEASED", "SOURCE", "DETAIL"],
        [
            (
                info.name,
                info.state,
                info.recipe.vcpus,
                format_size(info.recipe.memory).replace(" ", ""),
                format_size(info.recipe.disk).replace(" ", ""),
                f"{info.pooled}/{info.pool_target}",
                f"{info.leased}/{info.ceiling}",
                info.source,
                info.error or info.detail,
            )
            for info in templates
        ],
    )
