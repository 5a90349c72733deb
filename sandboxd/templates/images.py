"""What goes into an image."""

import hashlib
from pathlib import Path

import msgspec

from sandboxd.errors import TemplateError
from sandboxd.host.launcher.client import Launcher
from sandboxd.host.programs import run_program
from sandboxd.model.template import Recipe


def image_key(recipe: Recipe, root_digest: str, fingerprint: str) -> str:
    """Equal keys mean equal images, whatever the templates are called."""
    inputs = (
        (root_digest, fingerprint),
        (recipe.vcpus, recipe.memory, recipe.disk),
        (recipe.warmup, recipe.env, recipe.workdir, recipe.user),
    )
    return hashlib.sha256(msgspec.json.encode(inputs, order="sorted")).hexdigest()[:24]


async def unpack_root(launcher: Launcher, archive: Path, root: Path) -> None:
    """GNU tar refuses `..`, and makes links that lead outside only after every file is written."""
    root.mkdir()
    root.chmod(0o755)
    keep = ("--numeric-owner", "--preserve-permissions", "--xattrs", "--xattrs-include=*")
    try:
        await run_program(
            launcher, "tar", "tar", "--extract", "--force-local", *keep, "--file", archive, "-C", root
        )
    except TemplateError as error:
        raise TemplateError(
            f"cannot unpack the root files: {error.message}", "give a whole tar archive, plain or compressed"
        ) from None
    if not any(root.iterdir()):
        raise TemplateError("the archive of root files is empty", "give a tar archive of a root file system")
