"""Routes for leases and files."""

from contextlib import aclosing
from typing import Annotated

from aiohttp import web
from msgspec import Meta

from sandboxd.api.routes import BYTES, parse_labels, route
from sandboxd.engine import Engine
from sandboxd.errors import InvalidRequest, SandboxdError
from sandboxd.model.network import NetworkRequest
from sandboxd.model.sandbox import (
    CreateRequest,
    Destroyed,
    FileWritten,
    GroupRequest,
    MemoryUse,
    RenewRequest,
    SandboxInfo,
    SandboxList,
)

Mode = Annotated[str, Meta(pattern=r"^0?[0-7]{1,4}$", description="In octal.")]


@route("POST", "/v1/sandboxes")
async def create(engine: Engine, body: CreateRequest) -> SandboxInfo:
    """Lease a clean sandbox."""
    return (await engine.branching.create(body, 1))[0].info


@route("POST", "/v1/groups")
async def create_group(engine: Engine, body: GroupRequest) -> SandboxList:
    """Lease several sandboxes, all or none."""
    return SandboxList([lease.info for lease in await engine.branching.create(body, body.count)])


@route("GET", "/v1/sandboxes")
async def list_sandboxes(engine: Engine, label: list[str] | None = None) -> SandboxList:
    """List the leased sandboxes that have every `label` (KEY=VALUE)."""
    return SandboxList(engine.leases.describe_all(parse_labels(label or [])))


@route("DELETE", "/v1/sandboxes")
async def destroy_labelled(engine: Engine, label: list[str] | None = None) -> Destroyed:
    """Destroy the sandboxes that have every `label` (KEY=VALUE). At least one is required."""
    if not label:
        raise InvalidRequest(
            "no label was given", "name at least one, so that a slip cannot destroy everything"
        )
    ids = [info.id for info in engine.leases.describe_all(parse_labels(label))]
    for sandbox_id in ids:
        engine.leases.destroy(sandbox_id)
    return Destroyed(ids)


@route("GET", "/v1/sandboxes/{id}")
async def get_sandbox(engine: Engine, id: str) -> SandboxInfo:
    """Describe a sandbox."""
    return engine.leases.describe(id)


@route("DELETE", "/v1/sandboxes/{id}")
async def destroy(engine: Engine, id: str) -> None:
    """Destroy a sandbox. One that ended lately is no error."""
    engine.leases.destroy(id)


@route("POST", "/v1/sandboxes/{id}/renew")
async def renew(engine: Engine, id: str, body: RenewRequest) -> SandboxInfo:
    """Extend a lease. A paused sandbox has none, and is left as it is."""
    if id not in engine.leases.paused:
        engine.leases.find(id).renew(body.ttl)
    return engine.leases.describe(id)


@route("PUT", "/v1/sandboxes/{id}/network")
async def set_network(engine: Engine, id: str, body: NetworkRequest) -> SandboxInfo:
    """Change what a sandbox may reach."""
    lease = engine.leases.find(id)
    await lease.set_network(body.network)
    return lease.info


@route("GET", "/v1/sandboxes/{id}/memory")
async def memory(engine: Engine, id: str) -> MemoryUse:
    """Measure a sandbox's host memory."""
    return await engine.leases.find(id).memory()


@route("PUT", "/v1/sandboxes/{id}/files", takes=BYTES)
async def write_file(
    engine: Engine,
    request: web.Request,
    id: str,
    path: str,
    mode: Mode | None = None,
    user: str | None = None,
) -> FileWritten:
    """Replace a file with the body, of any size, and make its folders."""
    bits = None if mode is None else int(mode, 8)
    return await engine.leases.find(id).write_file(path, request.content.iter_any(), bits, user)


@route("GET", "/v1/sandboxes/{id}/files", gives=BYTES)
async def read_file(engine: Engine, request: web.Request, id: str, path: str) -> web.StreamResponse:
    """Read a file of any size. A failure midway breaks the connection."""
    async with aclosing(engine.leases.find(id).read_file(path)) as pieces:
        first, second = await anext(pieces, b""), await anext(pieces, b"")
        if not second:
            return web.Response(body=first, content_type=BYTES)
        response = web.StreamResponse(headers={"Content-Type": BYTES})
        try:
            await response.prepare(request)
            await response.write(first + second)
            async for piece in pieces:
                await response.write(piece)
        except (SandboxdError, ConnectionError):
            # Ending the stream in order would pass half a file off as whole.
            if request.transport:
                request.transport.abort()
        return response
