"""As much of an OCI image layout as it takes to pick one image and find its blobs."""

from typing import Annotated

from msgspec import Meta, Struct

from sandboxd.model.reference import DIGEST

INDEX = "index.json"
_NAME = "org.opencontainers.image.ref.name"


class Platform(Struct):
    os: str = ""
    architecture: str = ""

    def __str__(self) -> str:
        return f"{self.os}/{self.architecture}"


#: The only platform that the guest kernel and the agent run.
PLATFORM = Platform("linux", "amd64")


class Descriptor(Struct, rename="camel", omit_defaults=True):
    digest: Annotated[str, Meta(pattern=f"^{DIGEST}$(?!\n)")]
    size: int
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


class Manifest(Struct):
    """An image's manifest, or a list of them for several platforms."""

    config: Descriptor | None = None
    layers: list[Descriptor] | None = None
    manifests: list[Descriptor] | None = None


def choose_image(index: Index, wanted: str) -> Descriptor:
    """The image of that name, or the only one. Raises ValueError."""
    images = index.manifests or []
    fitting = [image for image in images if not wanted or image.name == wanted]
    if len(fitting) > 1:
        fitting = [image for image in fitting if image.platform in (None, PLATFORM)]
    if len({image.digest for image in fitting}) == 1:
        return fitting[0]
    known = ", ".join(image.name for image in images if image.name)[:500] or "none with a name"
    cause = f"has no image {wanted!r}" if wanted and not fitting else f"holds {len(images)} images"
    raise ValueError(f"the layout {cause}; name one of: {known}")
