"""`sandboxctl export` and `import`."""

import sys
from collections.abc import Callable, Iterable
from functools import partial

import click

from sandboxd.cli import output
from sandboxd.cli.sandboxctl import shared
from sandboxd.cli.sandboxctl.shared import connect
from sandboxd.errors import SandboxdError


@output.command(
    examples="""
        sandboxctl export --checkpoint installed registry.example/saved
        sandboxctl export --all --remove registry.example/saved >references
    """
)
@click.argument("repository")
@click.option("--checkpoint", "names", metavar="NAME", multiple=True, help="A checkpoint. Repeatable.")
@click.option("--sandbox", "ids", metavar="ID", multiple=True, help="A paused sandbox. Repeatable.")
@click.option("--all", "everything", is_flag=True, help="All of both that this host has.")
@click.option("--remove", is_flag=True, help="Delete each from its host once the registry has it.")
def export(
    repository: str, names: tuple[str, ...], ids: tuple[str, ...], everything: bool, remove: bool
) -> None:
    """Push checkpoints and paused sandboxes to a registry.

    Each is tagged with its name or id, and its reference is printed for `import`.
    """
    if everything == bool(names or ids):
        raise click.UsageError("give either --all, or --checkpoint and --sandbox")
    if {":", "@"} & set(repository.rpartition("/")[2]):
        raise click.UsageError("give REGISTRY/NAME, without a tag")
    client = connect()
    if everything:
        here = client.saved_here()
        names, ids = tuple(here.checkpoints), tuple(here.paused)

    def checkpoint(name: str) -> str:
        return client.export_checkpoint(name, f"{repository}:{name}", remove=remove).reference

    def paused(sandbox_id: str) -> str:
        return client.get(sandbox_id).export(f"{repository}:{sandbox_id}", remove=remove).reference

    _each([*((it, partial(checkpoint, it)) for it in names), *((it, partial(paused, it)) for it in ids)])


@output.command(
    "import",
    examples="""
        sandboxctl import registry.example/saved:installed
        sandboxctl --url http://other:7070 import $(cat references)
    """,
)
@click.argument("references", metavar="REFERENCE...", nargs=-1, required=True)
@click.option("--name", help="For one checkpoint, in place of its own.")
@shared.keep_option
def import_saved(references: tuple[str, ...], name: str | None, keep_for: float | None) -> None:
    """Bring exported checkpoints and paused sandboxes to this host.

    A REFERENCE is one that `export` printed, or REGISTRY/NAME:TAG with a checkpoint's name or a sandbox's
    id as the tag. Their names and ids are printed.
    """
    if name and len(references) > 1:
        raise click.UsageError("--name is for one reference")
    client = connect()

    def fetch(reference: str) -> str:
        arrived = client.import_saved(reference, name=name, keep_for=keep_for)
        if arrived.checkpoint:
            return arrived.checkpoint.name
        assert arrived.sandbox
        return arrived.sandbox.id

    _each((it, partial(fetch, it)) for it in references)


def _each(steps: Iterable[tuple[str, Callable[[], str]]]) -> None:
    """One that fails does not keep the others back."""
    failed = False
    for subject, step in steps:
        try:
            click.echo(step())
        except SandboxdError as error:
            output.note(f"{subject}: {error}")
            failed = True
    sys.exit(failed)
