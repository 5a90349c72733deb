"""Sandboxes and their leases."""

from collections.abc import Mapping
from typing import Annotated, Literal

from msgspec import Meta, Struct

from sandboxd.model.network import Network
from sandboxd.model.text import Argument, Name, VariableName
from sandboxd.model.units import MIB, TIB

# Below these sizes the guest kernel does not boot, or ext4 has no room for its own tables.
MIN_MEMORY = 128 * MIB
MIN_DISK = 16 * MIB
MAX_VCPUS = 32  # Firecracker's limit

Vcpus = Annotated[int, Meta(ge=1, le=MAX_VCPUS)]
MemorySize = Annotated[int, Meta(ge=MIN_MEMORY, le=8 * TIB)]
DiskSize = Annotated[int, Meta(ge=MIN_DISK, le=8 * TIB)]
#: The fields of a template's recipe that a create replaces.
Size = Mapping[str, int]
LabelKey = Annotated[str, Meta(min_length=1, max_length=128, pattern=r"^[^=]+$")]
Labels = Annotated[dict[LabelKey, Annotated[str, Meta(max_length=1024)]], Meta(max_length=64)]
#: A duration of up to a year, which keeps timers and sums finite.
Seconds = Annotated[float, Meta(gt=0, le=366 * 86400)]
Wait = Annotated[float, Meta(ge=0, le=86400)]
OnExpiry = Literal["destroy", "pause", "pause_without_memory"]
RequestId = Annotated[str, Meta(pattern=r"^[A-Za-z0-9_-]{1,64}$(?!\n)")]

#: The label that holds the name of a sandbox's Docker container.
CONTAINER_LABEL = "docker.name"


class CreateRequest(Struct, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """Lease a sandbox. `timeout` bounds the wait for room on a full host."""

    template: Name = "python"
    ttl: Seconds | None = None
    labels: Labels = {}
    env: dict[VariableName, Argument] = {}
    timeout: Wait | None = None
    network: Network = "none"
    #: Start from this checkpoint, in place of `template`.
    checkpoint: Name | None = None
    #: Start from this image, in place of `template`, where images.registries allows it.
    image: Name | None = None
    #: In a fleet, creates with the same key go to the same host.
    group: Annotated[str, Meta(max_length=1024)] | None = None
    #: What becomes of the sandbox when its lease runs out.
    on_expiry: OnExpiry = "destroy"
    #: While it is paused with its memory, traffic to its ports and E2B's calls to it resume it.
    auto_resume: bool = False
    idempotency_key: RequestId | None = None
    #: In place of the template's. `memory` and `disk` are bytes, rounded up to whole MiB.
    vcpus: Vcpus | None = None
    memory: MemorySize | None = None
    disk: DiskSize | None = None

    @property
    def size(self) -> Size:
        asked = (("vcpus", self.vcpus, 1), ("memory", self.memory, MIB), ("disk", self.disk, MIB))
        return {name: value + -value % unit for name, value, unit in asked if value}


class GroupRequest(CreateRequest, kw_only=True):
    """Lease `count` sandboxes, all or none."""

    count: Annotated[int, Meta(ge=1, le=100_000)]


class RenewRequest(Struct, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """Let the lease run for `ttl` from now; by default, for its last `ttl`."""

    ttl: Seconds | None = None


class SandboxInfo(Struct, kw_only=True):
    """A leased sandbox.

    `stages` holds the seconds of the create: `template` (finding it), `admission` and `pool` (the wait for
    a clone), with `pull`, `convert`, `build` and `network` where it waited for those. Then comes what making
    the clone took: `slot`, `spawn`, `load`, `handshake` and `warm`. After a pool hit those were spent ahead
    of the request. After a miss they overlap `pool`. `mount`, which is part of `pool`, gave a blank clone its
    image. A fork's `capture` is its parent's pause.
    """

    id: str
    template: str
    backend: str
    labels: dict[str, str]
    created_at: float
    expires_at: float
    ttl: float
    vcpus: int
    memory: int
    #: The NUMA node.
    node: int
    slot: int
    pid: int
    uid: int
    cgroup: str | None
    pool_hit: bool
    stages: dict[str, float]
    #: A paused sandbox has no process, and no lease that could run out.
    state: Literal["running", "paused"] = "running"
    network: Network = "none"
    #: The sandbox that this one was forked from.
    parent: str | None = None
    on_expiry: OnExpiry = "destroy"
    auto_resume: bool = False
    #: It is paused, and only its files were kept.
    without_memory: bool = False
    #: 0 for a sandbox that an earlier release made.
    disk: int = 0
    #: It is paused, and is destroyed at this Unix time.
    kept_until: float | None = None


class MemoryUse(Struct, kw_only=True):
    """A sandbox's host memory. `pss` counts its share of shared pages, `private` no shareable page."""

    pss: int
    private: int
    #: What parking has moved to disk. The other two leave it out.
    parked: int = 0


class Usage(Struct):
    """What a sandbox used at a moment, by its own word. `cpus` is the mean since the sample before."""

    at: float
    cpus: float
    memory: int
    page_cache: int
    disk: int
    disk_size: int


class SandboxList(Struct):
    sandboxes: list[SandboxInfo]


class Destroyed(Struct):
    ids: list[str]


class FileWritten(Struct):
    path: str
    size: int
