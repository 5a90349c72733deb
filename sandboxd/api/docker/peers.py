"""Containers on the fleet's other hosts. Each host keeps the containers whose sandboxes it has."""

import asyncio
from typing import Any

import msgspec
from aiohttp import ClientResponse

from sandboxd.api.docker.record import MARK, NAME_LABEL, container_id
from sandboxd.errors import Conflict, HostError, SandboxdError
from sandboxd.model.ids import tag_of
from sandboxd.service import OtherHost, Sandboxes

#: Of a call from another host, whose token is in a header.
PREFIX = "/docker/-"


async def ask(host: OtherHost, method: str, target: str, body: bytes | None = None) -> Any:
    async with host.exchange(method, PREFIX + target, {}, body, patient=True) as reply:
        if not reply.ok:
            raise await refusal(reply)
        return msgspec.json.decode(await reply.read())


async def refusal(reply: ClientResponse) -> SandboxdError:
    try:
        message = msgspec.json.decode(await reply.read(), type=dict[str, str])["message"]
    except (msgspec.DecodeError, KeyError):
        message = ""
    if reply.status == 404 and not message.startswith("No such"):
        return HostError(
            "a host of the fleet does not serve Docker's API", "upgrade it, and see docker.enabled"
        )
    return (Conflict if reply.status == 409 else HostError)(message or f"a host answered {reply.status}")


async def named_elsewhere(sandboxes: Sandboxes, name: str) -> str | None:
    """The id of the sandbox whose container has this name, if another host has it."""
    return next(iter(await _elsewhere(sandboxes, {NAME_LABEL: name})), None)


async def with_prefix_elsewhere(sandboxes: Sandboxes, prefix: str) -> list[str]:
    return [it for it in await _elsewhere(sandboxes, MARK) if container_id(it).startswith(prefix)]


async def ask_all(sandboxes: Sandboxes, method: str, target: str) -> list[Any]:
    """The answers of the other hosts that have containers."""
    one_on_each = {tag_of(it): it for it in await _elsewhere(sandboxes, MARK)}
    hosts = [await sandboxes.owner(it) for it in one_on_each.values()]
    return await asyncio.gather(*(ask(host, method, target) for host in hosts if host))


async def _elsewhere(sandboxes: Sandboxes, labels: dict[str, str]) -> list[str]:
    if sandboxes.here is sandboxes:
        return []
    # A fork has its parent's labels, and is no container.
    found = [it.id for it in await sandboxes.describe_all(labels) if not it.parent]
    return [it for it in found if await sandboxes.owner(it)]
