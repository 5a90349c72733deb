"""Templates: what a sandbox starts as."""

import re
from typing import Literal

from msgspec import Struct

from sandboxd.errors import InvalidRequest
from sandboxd.model.command import CommandLine
from sandboxd.model.text import Argument, VariableName
from sandboxd.model.units import GIB, MIB, TIB, format_size

# Below these the guest kernel does not boot, or ext4 has no room for its own tables.
MIN_MEMORY = 128 * MIB
MIN_DISK = 16 * MIB
MAX_VCPUS = 32  # Firecracker's limit


class Recipe(Struct, frozen=True, kw_only=True):
    """How to make a template.

    `rootfs` is a tar archive: a path in the config file, or the digest of an upload in the API.
    `warmup` runs once, before the snapshot. `prefault` runs in each clone before it joins the pool.
    `pool` is the number of clones kept ready on each NUMA node, where it differs from `pool.size`.
    `reserve` is the share of the host, from 0 to 1, that other templates leave free for this one.
    """

    rootfs: str
    vcpus: int = 1
    memory: int = 256 * MIB
    disk: int = 2 * GIB
    warmup: CommandLine | None = None
    prefault: CommandLine | None = None
    env: dict[VariableName, Argument] = {}
    workdir: Argument = "/workspace"
    user: Argument = "root"
    pool: int | None = None
    reserve: float = 0.0


class RecipeRequest(Recipe, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Make or replace a template."""


class TemplateInfo(Struct, kw_only=True):
    """`detail` is the build's current step. `pooled` counts ready clones on all nodes."""

    name: str
    state: Literal["building", "ready", "failed"]
    source: Literal["config", "api"]
    recipe: Recipe
    key: str | None = None
    detail: str | None = None
    error: str | None = None
    pooled: int = 0
    pool_target: int = 0
    leased: int = 0
    #: The most sandboxes of this template that the host admits at once.
    ceiling: int = 0
    #: What runs out there: `density`, `vcpus`, `seats`, `memory`, `disk` or `reserve`.
    ceiling_by: str = "density"


class TemplateList(Struct):
    templates: list[TemplateInfo]


class RootUploaded(Struct):
    digest: str


def check_template(name: str, recipe: Recipe) -> None:
    """Refuse a name or a recipe that no host could build."""
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,127}", name):
        raise InvalidRequest(
            f"{name!r} is not a template name", "use up to 128 letters, digits, '.', '_' and '-'"
        )
    for key, size, least in (("memory", recipe.memory, MIN_MEMORY), ("disk", recipe.disk, MIN_DISK)):
        if not least <= size <= 8 * TIB or size % MIB:
            raise InvalidRequest(
                f"template {name!r} cannot have {format_size(size)} of {key}",
                f'give whole MiB from {format_size(least)} to 8 TiB, with the unit, like "512MiB"',
            )
    if not 1 <= recipe.vcpus <= MAX_VCPUS:
        raise InvalidRequest(f"template {name!r} cannot have {recipe.vcpus} vcpus", f"give 1 to {MAX_VCPUS}")
    if not recipe.workdir.startswith("/"):
        raise InvalidRequest(
            f"template {name!r} has the relative workdir {recipe.workdir!r}", "begin it with /"
        )
    if recipe.pool is not None and not 0 <= recipe.pool <= 4096:
        raise InvalidRequest(f"template {name!r} cannot have a pool of {recipe.pool}", "give 0 to 4096")
    if not 0 <= recipe.reserve <= 1:
        raise InvalidRequest(f"template {name!r} cannot reserve {recipe.reserve} of the host", "give 0 to 1")
