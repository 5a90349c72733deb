"""Templates: what a sandbox starts as."""

import re
from typing import Annotated, Literal

from msgspec import UNSET, Meta, Struct, UnsetType

from sandboxd.errors import InvalidRequest
from sandboxd.model.command import CommandLine
from sandboxd.model.image import ImageRecord
from sandboxd.model.network import Network
from sandboxd.model.reference import DIGEST, parse_reference
from sandboxd.model.sandbox import MAX_VCPUS as MAX_VCPUS
from sandboxd.model.sandbox import MIN_DISK as MIN_DISK
from sandboxd.model.sandbox import MIN_MEMORY as MIN_MEMORY
from sandboxd.model.text import Argument, Name, VariableName
from sandboxd.model.units import GIB, MIB, TIB, format_size

#: Templates in one import or prefetch request.
MAX_BATCH = 10_000
# Not a field of its own, which the first release's client would refuse in a list of templates.
_AS_LAYER = "#layer"

#: `cold` is registered and not in the cache, so its next use builds it.
State = Literal["cold", "building", "ready", "failed"]
#: `image` is a template that a create made by naming an image.
Source = Literal["config", "api", "image"]


class Step(Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """One step of a template's set-up.

    It may `run` a command, or `copy` files: the digest of an uploaded tar archive, plain or gzip, which the
    image's `tar` unpacks in the working directory. Its `env`, `user` and `workdir` are then for it alone.
    With `#layer` after the digest, the archive is laid on the root as an image's layer, with no `tar`.
    A step that does neither sets them for all later steps, and for the template's sandboxes.
    In `env`, $NAME and ${NAME} are the values so far, and $$ is $. A relative `workdir` starts at the last.
    """

    run: CommandLine | None = None
    copy: str | None = None
    env: dict[VariableName, Argument] = {}
    user: Argument = ""
    workdir: Argument = ""

    @classmethod
    def of_layer(cls, upload: str) -> "Step":
        return cls(copy=upload + _AS_LAYER)

    @property
    def upload(self) -> str | None:
        return self.copy and self.copy.removesuffix(_AS_LAYER)

    @property
    def is_layer(self) -> bool:
        return self.copy != self.upload


class Recipe(Struct, frozen=True, kw_only=True):
    """How to make a template. Its files come from `image` or from `rootfs`.

    `image` is a name in a registry, or the digest of an upload: an OCI manifest whose config and layers are
    uploads too, or an OCI or `docker save` archive, with `#NAME` after it if that holds several images.
    `digest` pins a registry's image; the first build fills it in.
    `rootfs` is a tar archive: a path in the config file, or the digest of an upload in the API.
    `setup` runs in a sandbox, as root until a step names a user. Only its changes to files are kept.
    A string there is a shell line. `setup_network` is what it may reach, as `network` is in a create.
    `warmup` runs once, before the snapshot. `prefault` runs in each clone while it waits in the pool.
    `env` is laid over the image's. An empty `workdir` or `user` is the image's, else /workspace and root.
    `pool` is the number of clones kept ready on each NUMA node, where it differs from `pool.size`.
    `reserve` is the share of the host, from 0 to 1, that other templates leave free for this one.
    `container` is set by the daemon, on what Docker's clients made and what a Dockerfile gave.
    """

    rootfs: str = ""
    image: str = ""
    digest: str = ""
    vcpus: int = 1
    memory: int = 256 * MIB
    disk: int = 2 * GIB
    setup: list[Step | Argument] = []
    setup_network: Network = "none"
    warmup: CommandLine | None = None
    prefault: CommandLine | None = None
    env: dict[VariableName, Argument] = {}
    workdir: Argument = ""
    user: Argument = ""
    pool: int | None = None
    reserve: float = 0.0
    container: ImageRecord | UnsetType = UNSET

    @property
    def size(self) -> str:
        return f"{self.vcpus} vCPU, {format_size(self.memory)} of memory, {format_size(self.disk)} of disk"

    @property
    def steps(self) -> list[Step]:
        return [Step(run=step) if isinstance(step, str) else step for step in self.setup]

    @property
    def image_upload(self) -> str | None:
        """The digest of the upload that holds `image`, unless a registry does."""
        return self.image.partition("#")[0] if self.image.startswith("sha256:") else None

    @property
    def uploads(self) -> set[str]:
        named = (self.rootfs, self.image_upload, *(step.upload for step in self.steps))
        return {name for name in named if name and re.fullmatch(DIGEST, name)}


class RecipeRequest(Recipe, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Make or replace a template."""


class ImportRequest(Struct, forbid_unknown_fields=True):
    """Register templates by name, to be built at their first use."""

    templates: Annotated[dict[Name, RecipeRequest], Meta(max_length=MAX_BATCH)]


class Imported(Struct):
    added: int = 0
    changed: int = 0
    unchanged: int = 0


class PrefetchRequest(Struct, kw_only=True, forbid_unknown_fields=True):
    """Build templates, and images as a create would name them, ahead of their use."""

    templates: Annotated[list[Name], Meta(max_length=MAX_BATCH)] = []
    images: Annotated[list[Name], Meta(max_length=MAX_BATCH)] = []


class TemplateInfo(Struct, kw_only=True):
    """`detail` is the build's current step. `pooled` counts ready clones on all NUMA nodes."""

    name: str
    state: State
    source: Source
    recipe: Recipe
    key: str | None = None
    detail: str | None = None
    error: str | None = None
    pooled: int = 0
    pool_target: int = 0
    leased: int = 0
    #: The most sandboxes of this template that the host admits at once.
    ceiling: int = 0
    #: The limit that sets `ceiling`: `density`, `vcpus`, `seats`, `memory`, `disk` or `reserve`.
    ceiling_by: str = "density"


class TemplateList(Struct):
    templates: list[TemplateInfo]


class RootUploaded(Struct):
    digest: str


class RootsQuery(Struct, forbid_unknown_fields=True):
    """Ask which of an image's blobs have yet to be uploaded."""

    digests: Annotated[
        list[Annotated[str, Meta(pattern=f"^{DIGEST}$", max_length=71)]], Meta(max_length=4096)
    ]


class MissingRoots(Struct):
    digests: list[str]


class LoadedImage(Struct):
    """One image of an archive. `image` is for a recipe."""

    names: list[str]
    image: str


def is_template_name(name: str) -> bool:
    return bool(re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,127}", name))


def template_name(text: str) -> str:
    """A name with a slash or a colon is an image, whose template has the image's full name."""
    return str(parse_reference(text)) if "/" in text or ":" in text else text


def check_template(name: str, recipe: Recipe) -> None:
    """Refuse a name or a recipe that no host could build. Its files may be yet to come."""
    if not is_template_name(name):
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
    if recipe.workdir and not recipe.workdir.startswith("/"):
        raise InvalidRequest(
            f"template {name!r} has the relative workdir {recipe.workdir!r}", "begin it with /"
        )
    if recipe.pool is not None and not 0 <= recipe.pool <= 4096:
        raise InvalidRequest(f"template {name!r} cannot have a pool of {recipe.pool}", "give 0 to 4096")
    if not 0 <= recipe.reserve <= 1:
        raise InvalidRequest(f"template {name!r} cannot reserve {recipe.reserve} of the host", "give 0 to 1")
    _check_image(name, recipe)
    for number, step in enumerate(recipe.steps, 1):
        if step.run is not None and (step.copy is not None or not step.run):
            raise InvalidRequest(
                f"step {number} of template {name!r} has an empty `run`, or `copy` beside it",
                "give each step one thing to do",
            )
        if step.upload is not None and not re.fullmatch(DIGEST, step.upload):
            raise InvalidRequest(
                f"step {number} of template {name!r} cannot copy {step.copy!r}",
                "upload a tar archive and give its digest",
            )


def _check_image(name: str, recipe: Recipe) -> None:
    if recipe.image and recipe.rootfs:
        raise InvalidRequest(f"template {name!r} has both an image and a rootfs", "give one")
    if re.match(r"[./~]|(oci|oci-archive|docker-archive|dir):", recipe.image):
        raise InvalidRequest(
            f"the image of template {name!r} is a path, and the daemon takes none",
            "upload it, as `sandboxctl template build --image` and `Client.upload_image` do",
        )
    if recipe.image_upload and not re.fullmatch(DIGEST + r"(#[\w][\w.:/@+-]{0,511})?", recipe.image):
        raise InvalidRequest(f"{recipe.image!r} is not the digest of an upload", "upload the image again")
    reference = parse_reference(recipe.image) if recipe.image and not recipe.image_upload else None
    if recipe.digest and not (
        reference and re.fullmatch(DIGEST, recipe.digest) and reference.digest in (None, recipe.digest)
    ):
        raise InvalidRequest(
            f"template {name!r} cannot be pinned to {recipe.digest!r}",
            "give the sha256 digest of its image in the registry, or none",
        )
