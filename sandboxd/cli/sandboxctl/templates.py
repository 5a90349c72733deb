"""`sandboxctl template`."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import click
from msgspec.structs import replace

from sandboxd.cli import output
from sandboxd.cli.sandboxctl import dockerfile
from sandboxd.cli.sandboxctl.presets import PRESETS
from sandboxd.cli.sandboxctl.progress import follow_build
from sandboxd.cli.sandboxctl.shared import POLICY, connect
from sandboxd.cli.sandboxctl.template_list import read_template_list
from sandboxd.client.calls import CHUNK
from sandboxd.client.sync import Client
from sandboxd.client.uploads import is_local
from sandboxd.errors import TemplateError
from sandboxd.model.template import Recipe, TemplateInfo, check_template
from sandboxd.model.units import format_size


@output.group(
    examples="""
        sandboxctl template ls
        sandboxctl template build app --image python:3.12 --memory 2G
        sandboxctl template import images.txt
    """,
)
def template() -> None:
    """Build, import, list and remove templates."""


_recipe_options = output.together(
    click.option("--vcpus", type=int, metavar="N", help="Default: 1."),
    click.option("--memory", type=output.SIZE, help="Default: 256MiB."),
    click.option("--disk", type=output.SIZE, help="Room for what a sandbox writes. Default: 2GiB."),
    click.option(
        "--setup",
        metavar="LINE",
        multiple=True,
        help="A shell line, as root, whose changes to files are kept. Repeatable.",
    ),
    click.option("--setup-network", type=POLICY, help="What --setup may reach, as --network in `create`."),
    click.option("--warmup", metavar="LINE", help="A shell line that runs once, before the snapshot."),
    click.option("--prefault", metavar="LINE", help="A shell line that each clone runs while it is pooled."),
    click.option("-e", "--env", type=output.PAIR, multiple=True, help="Set a variable. Repeatable."),
    click.option("-w", "--workdir", metavar="DIR", help="Default: the image's, else /workspace."),
    click.option("-u", "--user", metavar="USER[:GROUP]", help="Default: the image's, else root."),
)


def _given(settings: dict[str, Any]) -> dict[str, Any]:
    """The options as a recipe's fields."""
    given = {key: value for key, value in settings.items() if value is not None}
    given |= {key: None for key in ("warmup", "prefault") if given.get(key) == ""}
    return given | {"env": dict(given["env"]), "setup": list(given["setup"])}


def _recipe_of(client: Client, base: str) -> Recipe:
    info = client.template(base)
    if info.state == "failed":
        output.note(f"the last build of {base!r} failed, and --from takes that recipe with all its steps")
    return info.recipe


def _laid_over(recipe: Recipe, fields: dict[str, Any]) -> Recipe:
    added = {"env": recipe.env | fields.get("env", {}), "setup": recipe.setup + fields.get("setup", [])}
    return replace(recipe, **fields | added)


@template.command(
    examples="""
        sandboxctl template build app --image python:3.12 --setup 'pip install six' --setup-network internet
        sandboxctl template build app --dockerfile . --build-arg VERSION=2 --setup-network internet
        sandboxctl template build app --image oci:layout:v1
        docker save app:v1 -o app.tar && sandboxctl template build app --image app.tar
        sandboxctl template build big --from python --vcpus 2 --memory 2G
        sandboxctl template build run-code --preset run-code
        docker export $container | sandboxctl template build app --rootfs - --workdir /app
    """
)
@click.argument("name")
@click.option("--image", metavar="REF", help="In a registry; or an OCI layout or `docker save` archive here.")
@click.option("--rootfs", type=click.File("rb"), metavar="TAR", help="The root files. `-` is stdin.")
@dockerfile.options
@click.option("--from", "base", metavar="TEMPLATE", help="Start from this template's files and settings.")
@click.option(
    "--preset", type=click.Choice(list(PRESETS)), help="Ready-made set-up, by default --from python."
)
@_recipe_options
@click.option("--pool", type=int, metavar="N", help="Clones kept ready on each node. Default: pool.size.")
@click.option("--reserve", type=float, default=0.0, metavar="SHARE", help="Of the host, 0 to 1. Default: 0.")
@click.option("--no-wait", is_flag=True, help="Return once the build has begun.")
@output.json_option
def build(
    name: str,
    image: str | None,
    rootfs: BinaryIO | None,
    base: str | None,
    preset: str | None,
    no_wait: bool,
    as_json: bool,
    **settings: Any,
) -> None:
    """Make or replace a template.

    An older one of that name serves until the new one is ready, and its leases are left alone.
    """
    steps = dockerfile.DockerfileBuild.take(settings)
    if preset and not (image or rootfs or steps):
        base = base or "python"
    if sum(map(bool, (image, rootfs, steps, base))) != 1:
        raise click.UsageError("give one of --image, --rootfs, --dockerfile and --from")
    client, given = connect(), _given(settings)
    recipe = _recipe_of(client, base) if base else Recipe()
    if steps:
        check_template(name, replace(recipe, **given))  # before a long build
        recipe = steps.run(client, given)
    recipe = _laid_over(_laid_over(recipe, PRESETS[preset] if preset else {}), given)
    check_template(name, recipe)  # before a long upload
    if image:
        recipe = replace(recipe, image=_upload(client, image) if is_local(image) else image)
    if rootfs:
        chunks = iter(lambda: rootfs.read(CHUNK), b"")
        digest = client.upload_root(_with_progress(chunks, os.fstat(rootfs.fileno()).st_size))
        recipe = replace(recipe, rootfs=digest)
    info = client.build_template(name, recipe, wait=False)
    if not no_wait:
        info = follow_build(client, info)
    output.show(info, as_json, lambda info: print_templates([info]))


@template.command(
    "import",
    examples="""
        sandboxctl template import images.txt --memory 2G
        echo '{"name": "app", "image": "python:3.12", "memory": "1G"}' | sandboxctl template import -
    """,
)
@click.argument("file", type=click.Path(path_type=Path, allow_dash=True))
@_recipe_options
@output.json_option
def import_(file: Path, as_json: bool, **settings: Any) -> None:
    """Register many templates, each to be built at its first use.

    FILE has `IMAGE` or `NAME IMAGE` on each line, or is JSON Lines or CSV with a recipe's keys and `name`.
    The options are defaults for every entry. After an interruption, run it again.
    """
    source = Path("/dev/stdin") if str(file) == "-" else file
    recipes, ignored = read_template_list(source, {"pool": 0, **_given(settings)})
    if ignored:
        output.note(f"ignoring what is no key of a recipe: {', '.join(ignored)}")
    client, uploaded = connect(), {}
    for name, recipe in recipes.items():
        if is_local(recipe.image):
            if recipe.image not in uploaded:
                uploaded[recipe.image] = _upload(client, recipe.image)
            recipes[name] = replace(recipe, image=uploaded[recipe.image])
    done = client.import_templates(recipes)
    counts = f"{done.added} added, {done.changed} changed, {done.unchanged} unchanged"
    output.show(done, as_json, lambda _: click.echo(counts))


@template.command(
    examples="""
        sandboxctl template prefetch app-1 app-2
        xargs sandboxctl template prefetch --no-wait < next-batch.txt
    """
)
@click.argument("names", metavar="NAME...", nargs=-1, required=True)
@click.option("--no-wait", is_flag=True, help="Return once the builds are in line.")
@output.json_option
def prefetch(names: tuple[str, ...], no_wait: bool, as_json: bool) -> None:
    """Build templates ahead of their use. A NAME with a slash or a colon is an image's."""
    client = connect()
    infos = client.prefetch(names, wait=not no_wait)
    if not no_wait:  # a later build may have evicted an earlier one
        infos = [client.template(info.name) if info.state == "ready" else info for info in infos]
    output.show(infos, as_json, print_templates)
    if evicted := sum(info.state == "cold" for info in infos):
        output.note(
            f"{evicted} of {len(infos)} were evicted again; prefetch fewer, or raise images.cache_size"
        )
    if failed := [info for info in infos if info.state == "failed"]:
        raise TemplateError(
            f"{len(failed)} of {len(infos)} failed, first {failed[0].name!r}: {failed[0].error}"
        )


def _upload(client: Client, source: str) -> str:
    bar = click.progressbar(length=100, label=f"uploading {source}", file=sys.stderr)
    with bar:
        return client.upload_image(
            source, progress=lambda sent, total: bar.update(100 * sent // total - bar.pos)
        )


def _with_progress(chunks: Iterator[bytes], size: int) -> Iterator[bytes]:
    label = f"uploading {format_size(size) if size else 'the root files'}"
    with click.progressbar(chunks, -(-size // CHUNK) or None, label, file=sys.stderr) as bar:
        yield from bar


@template.command(
    examples="""
        sandboxctl template ls
        sandboxctl template ls --json | jq '.[].recipe'
    """
)
@output.json_option
def ls(as_json: bool) -> None:
    """List the templates."""
    output.show(connect().templates(), as_json, print_templates)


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
