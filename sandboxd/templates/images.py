"""What goes into an image."""

import hashlib
import os
import posixpath
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from sandboxd.model.template import Recipe, Step

DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_MOST_FOLDERS = 256
_FOLDER_AND_NOTE = 16384
_VARIABLE = re.compile(r"\$(?:(\$)|(\w+)|\{(\w+)\})", re.ASCII)


class Defaults(msgspec.Struct, frozen=True):
    """What a container image says of its processes."""

    env: dict[str, str] = {}
    workdir: str = ""
    user: str = ""
    volumes: list[str] = []
    #: The image's own `config` object, with Docker's names.
    config: dict[str, Any] = {}
    #: The digest of the image's config, which Docker shows as its id.
    id: str = ""
    diff_ids: list[str] = []
    #: As its config spells the time.
    created: str = ""

    @property
    def folders(self) -> tuple[str, ...]:
        """Those that a container engine would make, as far as an agent takes them."""
        named = (self.workdir, *self.volumes)
        return tuple(it for it in named if it and "\0" not in it and len(it.encode()) < 4096)[:_MOST_FOLDERS]


def image_key(recipe: Recipe, root_digest: str, fingerprint: str) -> str:
    """Equal keys mean equal images, whatever the templates are called."""
    inputs = (
        (root_digest, fingerprint),
        (recipe.vcpus, recipe.memory, recipe.disk),
        (recipe.warmup, recipe.env, recipe.workdir, recipe.user),
        (recipe.steps, recipe.setup_network),
    )
    return hashlib.sha256(msgspec.json.encode(inputs, order="sorted")).hexdigest()[:24]


def plan(recipe: Recipe, defaults: Defaults) -> tuple[list[Step], Recipe]:
    """The steps that do something, each with all its settings, and the recipe as its sandboxes have it."""
    workdir = recipe.workdir or (posixpath.join("/", defaults.workdir) if defaults.workdir else "/workspace")
    so_far, actions = Step(env=defaults.env | recipe.env, workdir=workdir), []
    for step in recipe.steps:
        settled = replace(
            step,
            env=so_far.env | {name: _expand(value, so_far.env) for name, value in step.env.items()},
            user=step.user or so_far.user,
            workdir=posixpath.normpath(posixpath.join(so_far.workdir, step.workdir)),
        )
        if step.run or step.copy:
            actions.append(settled)
        else:
            so_far = settled
    user = so_far.user or recipe.user or defaults.user or "root"
    return actions, replace(recipe, setup=[], env=so_far.env, workdir=so_far.workdir, user=user)


def _expand(value: str, env: dict[str, str]) -> str:
    known = {"PATH": DEFAULT_PATH} | env
    return _VARIABLE.sub(lambda match: match[1] or known.get(match[2] or match[3], ""), value)


def disk_usage(folder: Path) -> int:
    """As du counts it. Blocks."""
    blocks, pending = {}, [str(folder)]
    while pending:
        with suppress(PermissionError), os.scandir(pending.pop()) as entries:
            for entry in entries:
                blocks[entry.inode()] = entry.stat(follow_symlinks=False).st_blocks
                if entry.is_dir(follow_symlinks=False):
                    pending.append(entry.path)
    return 512 * sum(blocks.values()) + _FOLDER_AND_NOTE
