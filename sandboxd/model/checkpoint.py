"""Forks and checkpoints: sandboxes that start from another sandbox's state."""

from typing import Annotated

from msgspec import Meta, Struct

from sandboxd.model.network import Network
from sandboxd.model.sandbox import Labels, RequestId, SandboxInfo, Seconds, Wait
from sandboxd.model.text import Argument, Name, VariableName

CheckpointName = Annotated[str, Meta(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,127}$(?!\n)")]


class ForkRequest(Struct, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """Lease `count` copies of a sandbox, all or none. What is not given here, they inherit."""

    count: Annotated[int, Meta(ge=1, le=100_000)] = 1
    ttl: Seconds | None = None
    labels: Labels = {}
    env: dict[VariableName, Argument] = {}
    network: Network | None = None
    timeout: Wait | None = None
    idempotency_key: RequestId | None = None


class ResumeRequest(Struct, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """`timeout` bounds the wait for room on a full host. `network` replaces the policy that it had."""

    ttl: Seconds | None = None
    network: Network | None = None
    timeout: Wait | None = None


class CheckpointRequest(Struct, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    name: CheckpointName
    #: False keeps only the files, and its sandboxes start with no process.
    memory: bool = True
    #: It is removed after this long.
    keep_for: Seconds | None = None
    idempotency_key: RequestId | None = None


class CheckpointInfo(Struct, kw_only=True):
    """`size` is the checkpoint's own disk use. `problem` says why this host cannot load it."""

    name: str
    template: str
    sandbox: str
    created_at: float
    vcpus: int
    memory: int
    size: int
    problem: str | None = None
    #: It is removed at this Unix time.
    kept_until: float | None = None


class CheckpointList(Struct):
    checkpoints: list[CheckpointInfo]


class ExportRequest(Struct, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """Push to REGISTRY/NAME:TAG. With `remove`, the host's own copy goes once the registry has it all."""

    reference: Name
    remove: bool = False


class Exported(Struct):
    """`reference` has the digest. `size` is the bytes in the registry, those that it had already included."""

    reference: str
    size: int


class ImportSavedRequest(Struct, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """`name` replaces a checkpoint's name, and `keep_for` the expiry that it was exported with."""

    reference: Name
    name: CheckpointName | None = None
    keep_for: Seconds | None = None


class Arrived(Struct, kw_only=True):
    """What an import brought: one of the two."""

    checkpoint: CheckpointInfo | None = None
    sandbox: SandboxInfo | None = None


class SavedHere(Struct, kw_only=True):
    """The names of one host's checkpoints, and the ids of its paused sandboxes."""

    checkpoints: list[str]
    paused: list[str]
