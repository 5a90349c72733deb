"""The requests for fork, checkpoints, pause and network policy."""

from collections.abc import Mapping
from typing import TypedDict

from sandboxd.client.calls import Call, Labels, Policy, _fields, _sandbox, _segment, encode, new_id
from sandboxd.model.checkpoint import CheckpointInfo, CheckpointList
from sandboxd.model.sandbox import SandboxInfo, SandboxList


class ForkOptions(TypedDict, total=False):
    """As for a create. Labels and environment are laid over the parent's; the rest replace its."""

    ttl: float | None
    labels: Labels | None
    env: Mapping[str, str] | None
    network: Policy | None
    timeout: float | None


def fork(sandbox_id: str, count: int, options: ForkOptions) -> Call[SandboxList]:
    body = {"count": count, "idempotency_key": new_id(), **_fields(options, ForkOptions)}
    return Call("POST", f"{_sandbox(sandbox_id)}/fork", SandboxList, encode(body))


def pause(sandbox_id: str) -> Call[SandboxInfo]:
    return Call("POST", f"{_sandbox(sandbox_id)}/pause", SandboxInfo, b"")


def resume(
    sandbox_id: str, ttl: float | None, timeout: float | None, network: Policy | None
) -> Call[SandboxInfo]:
    body = _fields({"ttl": ttl, "timeout": timeout, "network": network}, ForkOptions)
    return Call("POST", f"{_sandbox(sandbox_id)}/resume", SandboxInfo, encode(body))


def checkpoint(sandbox_id: str, name: str) -> Call[CheckpointInfo]:
    body = encode({"name": name, "idempotency_key": new_id()})
    return Call("POST", f"{_sandbox(sandbox_id)}/checkpoints", CheckpointInfo, body)


def checkpoints() -> Call[CheckpointList]:
    return Call("GET", "/v1/checkpoints", CheckpointList)


def remove_checkpoint(name: str) -> Call[None]:
    return Call("DELETE", f"/v1/checkpoints/{_segment(name)}", type(None), repeatable=False)


def set_network(sandbox_id: str, network: Policy) -> Call[SandboxInfo]:
    return Call("PUT", f"{_sandbox(sandbox_id)}/network", SandboxInfo, encode({"network": network}))
