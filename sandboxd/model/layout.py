"""As much of the OCI image format as it takes to pick one image and find its blobs."""

import hashlib
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from sandboxd.errors import TemplateError
from sandboxd.model.reference import DIGEST
from sandboxd.model.units import MIB

INDEX = "index.json"
MANIFEST_TYPE = "application/vnd.oci.image.manifest.v1+json"
CONFIG_TYPE = "application/vnd.oci.image.config.v1+json"
LAYER_TYPE = "application/vnd.oci.image.layer.v1.tar"
#: Of a manifest, an index or a config, each of which is read into memory.
LARGEST_JSON = 4 * MIB
_CONFIG_TYPES = (
    "",
    CONFIG_TYPE,
    "application/vnd.docker.container.image.v1+json",
    "application/octet-stream",
)
_NAME = "org.opencontainers.image.ref.name"


class BadImage(TemplateError):
    """No build could succeed from these bytes."""


class Platform(Struct, omit_defaults=True, repr_omit_defaults=True):
    os: str = ""
    architecture: str = ""
    variant: str | None = None

    def __str__(self) -> str:
        return f"{self.os}/{self.architecture}"

    @property
    def fits(self) -> bool:
        return self.os in ("", PLATFORM.os) and self.architecture in ("", PLATFORM.architecture)


#: The only platform that the guest kernel and the agent run.
PLATFORM = Platform("linux", "amd64")


class Descriptor(Struct, rename="camel", omit_defaults=True):
    digest: Annotated[str, Meta(pattern=f"^{DIGEST}$(?!\n)")]
    size: Annotated[int, Meta(ge=0)]
    media_type: str = ""
    annotations: dict[str, str] | None = None
    platform: Platform | None = None

    @property
    def path(self) -> str:
        return f"blobs/{self.digest.replace(':', '/')}"

    @property
    def name(self) -> str:
        return (self.annotations or {}).get(_NAME, "")


class Index(Struct, rename="camel"):
    manifests: list[Descriptor] | None
    schema_version: int = 2


class Manifest(Struct, rename="camel"):
    """An image's manifest, or a list of them for several platforms."""

    config: Descriptor | None = None
    layers: list[Descriptor] | None = None
    manifests: list[Descriptor] | None = None
    media_type: str = MANIFEST_TYPE
    schema_version: int = 2


class ImageManifest(Struct, rename="camel"):
    config: Descriptor
    layers: list[Descriptor]
    media_type: str = MANIFEST_TYPE
    schema_version: int = 2


def digest_of(data: bytes) -> str:
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def short(digest: str) -> str:
    return digest.removeprefix("sha256:")[:12]


def read_manifest(name: str, data: bytes) -> ImageManifest | list[Descriptor]:
    """An image's manifest, or the entries of an index. `name` is the image, for errors."""
    try:
        found = msgspec.json.decode(data, type=Manifest)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise BadImage(f"{name} is not a container image: {error}") from None
    if found.schema_version != 2:
        raise BadImage(
            f"{name} has a manifest of schema {found.schema_version}", "push it again with a current tool"
        )
    if found.manifests is not None and not found.config:
        return found.manifests
    if not found.config or found.config.media_type not in _CONFIG_TYPES:
        kind = found.config.media_type[:100] if found.config else "missing"
        raise BadImage(f"{name} is not a container image: its config is {kind}")
    if any(layer.media_type.endswith("+encrypted") for layer in found.layers or ()):
        raise BadImage(f"{name} has encrypted layers", "push it without encryption")
    return ImageManifest(found.config, found.layers or [], found.media_type)


def read_artifact(name: str, data: bytes, config_type: str, kind: str) -> ImageManifest:
    """The manifest of an artifact with that type of config. `kind` says what that is, for errors."""
    try:
        found = msgspec.json.decode(data, type=ImageManifest)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise BadImage(f"{name} is not {kind}: {error}") from None
    if found.config.media_type != config_type:
        raise BadImage(f"{name} is not {kind}: its config is {found.config.media_type[:100]}")
    return found


def choose_platform(name: str, images: list[Descriptor]) -> Descriptor:
    """Of an index's entries. One for later CPUs (amd64/v3), or with no platform, is a last resort."""
    if not (fitting := [image for image in images if not image.platform or image.platform.fits]):
        raise BadImage(f"{name} has no variant for the architecture {PLATFORM}", "build it for x86-64")
    return min(
        fitting, key=lambda image: (not image.platform, (image.platform and image.platform.variant) or "")
    )


def choose_image(index: Index, wanted: str) -> Descriptor:
    """The image of that name in a layout, or the only one."""
    images = index.manifests or []
    fitting = [image for image in images if not wanted or image.name == wanted]
    if len(fitting) > 1:
        fitting = [image for image in fitting if not image.platform or image.platform.fits]
    if len({image.digest for image in fitting}) == 1:
        return fitting[0]
    known = ", ".join(image.name for image in images if image.name)[:500] or "none with a name"
    cause = f"has no image {wanted!r}" if wanted and not fitting else f"holds {len(images)} images"
    raise TemplateError(f"the layout {cause}", f"name one of: {known}")
