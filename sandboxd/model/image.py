"""Container images by id and tag, as Docker's clients know them. Each is kept as a template."""

from typing import Annotated

from msgspec import Meta, Struct

from sandboxd.errors import InvalidRequest
from sandboxd.model.layout import PLATFORM
from sandboxd.model.network import Network
from sandboxd.model.reference import DIGEST
from sandboxd.model.sandbox import DiskSize, MemorySize, Vcpus
from sandboxd.model.text import Argument, Name, VariableName

#: The name in the archive for a Dockerfile that is no part of the context, and that no COPY sees.
BESIDE_CONTEXT = ".sandboxd.dockerfile"
_Digest = Annotated[str, Meta(pattern=f"^{DIGEST}$(?!\n)")]


class ImageConfig(Struct, frozen=True, kw_only=True, rename="pascal", omit_defaults=True):
    """What an image says of its containers, under the names that its config file has."""

    entrypoint: list[Argument] | None = None
    cmd: list[Argument] | None = None
    env: list[Argument] | None = None
    user: Argument = ""
    working_dir: Argument = ""
    labels: dict[str, str] | None = None
    exposed_ports: dict[str, dict[str, str]] | None = None
    volumes: dict[str, dict[str, str]] | None = None
    stop_signal: str = ""
    shell: list[Argument] | None = None
    on_build: list[str] | None = None

    @property
    def variables(self) -> dict[str, str]:
        pairs = (entry.partition("=") for entry in self.env or ())
        return {name: value for name, equals, value in pairs if name and equals}


class ImageRecord(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What a recipe holds of the container image that it stands for. `created` is a Unix time."""

    id: _Digest
    config: ImageConfig
    created: float
    size: int = 0
    layers: list[str] = []
    author: str = ""
    comment: str = ""
    #: Full references, by tag or by digest.
    names: list[str] = []
    #: The uploads of its Dockerfile's other stages. They are spared, so that the next build finds them.
    stage_layers: list[_Digest] = []


class ContainerImage(ImageRecord, frozen=True, kw_only=True):
    #: The name to create sandboxes from.
    template: str
    #: Its reference by digest, if it came from a registry.
    pulled_from: str | None = None


class BuildRequest(Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """How to build a Dockerfile. `dockerfile` is its path in the context.

    `network` and the sizes are those of the steps' sandboxes. The sizes default to those in [images].
    """

    dockerfile: Name = "Dockerfile"
    target: Name = ""
    arguments: dict[VariableName, Argument] = {}
    labels: dict[str, str] = {}
    network: Network = "none"
    no_cache: bool = False
    #: Ask the registry for each FROM, even if the image is here.
    pull: bool = False
    vcpus: Vcpus | None = None
    memory: MemorySize | None = None
    disk: DiskSize | None = None


def check_platform(platform: str) -> None:
    if platform.lower().replace("x86_64", "amd64") not in ("", "linux", "amd64", str(PLATFORM)):
        raise InvalidRequest(f"the platform {platform!r} is not supported", f"sandboxes are {PLATFORM}")
