"""Forks and checkpoints: sandboxes that start from another sandbox's state."""

from typing import Annotated

from msgspec import Meta, Struct

from sandboxd.model.network import Network
from sandboxd.model.sandbox import Labels, RequestId, Seconds, Wait
from sandboxd.model.text import Argument, VariableName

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


class CheckpointList(Struct):
    checkpoints: list[CheckpointInfo]
