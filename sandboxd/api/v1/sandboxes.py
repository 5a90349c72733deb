"""Routes for leases and files."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Annotated

from aiohttp import web
from msgspec import Meta

from sandboxd.api.bodies import BYTES, file_response, parse_labels
from sandboxd.api.v1.routes import Routes
from sandboxd.errors import InvalidRequest
from sandboxd.model.cases import CasesRequest, CasesResult
from sandboxd.model.command import ExecResult, RunRequest
from sandboxd.model.fleet import FIRST_TRY_HEADER
from sandboxd.model.network import NetworkLog, NetworkRequest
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
from sandboxd.service import Sandbox, Sandboxes, Sink

routes = Routes()
Mode = Annotated[str, Meta(pattern=r"^0?[0-7]{1,4}$", description="In octal.")]


@routes.add("POST", "/v1/sandboxes", in_any_worker=True)
async def create(sandboxes: Sandboxes, request: web.Request, body: CreateRequest) -> SandboxInfo:
    """Lease a clean sandbox."""
    return (await sandboxes.create(body, 1, FIRST_TRY_HEADER in request.headers))[0]


@routes.add("POST", "/v1/groups", in_any_worker=True)
async def create_group(sandboxes: Sandboxes, request: web.Request, body: GroupRequest) -> SandboxList:
    """Lease several sandboxes, all or none."""
    each = CreateRequest(**{name: getattr(body, name) for name in CreateRequest.__struct_fields__})
    return SandboxList(await sandboxes.create(each, body.count, FIRST_TRY_HEADER in request.headers))


@routes.add("POST", "/v1/run", in_any_worker=True)
async def run(sandboxes: Sandboxes, request: web.Request, body: RunRequest, sink: Sink) -> ExecResult:
    """Run one command in a clean sandbox without network, and destroy that. Hanging up destroys it too."""
    return await sandboxes.run(body, FIRST_TRY_HEADER in request.headers, sink)


@routes.add("POST", "/v1/cases", in_any_worker=True)
async def run_cases(sandboxes: Sandboxes, body: CasesRequest) -> CasesResult:
    """Compile a program once, and run each case in a clean sandbox without network. Hanging up ends them."""
    return await sandboxes.run_cases(body)


@routes.add("GET", "/v1/sandboxes")
async def list_sandboxes(sandboxes: Sandboxes, label: list[str] | None = None) -> SandboxList:
    """List the leased sandboxes that have every `label` (KEY=VALUE)."""
    return SandboxList(await sandboxes.describe_all(parse_labels(label or [])))


@routes.add("DELETE", "/v1/sandboxes")
async def destroy_labelled(sandboxes: Sandboxes, label: list[str] | None = None) -> Destroyed:
    """Destroy the sandboxes that have every `label` (KEY=VALUE). At least one is required."""
    if not label:
        raise InvalidRequest(
            "no label was given", "name at least one, so that a slip cannot destroy everything"
        )
    return Destroyed(await sandboxes.destroy_labelled(parse_labels(label)))


@routes.add("GET", "/v1/sandboxes/{id}")
async def get_sandbox(box: Sandbox) -> SandboxInfo:
    """Describe a sandbox."""
    return box.info


# `destroy` finds the worker by itself, at less cost than a relay.
@routes.add("DELETE", "/v1/sandboxes/{id}", in_any_worker=True)
async def destroy(sandboxes: Sandboxes, id: str) -> None:
    """Destroy a sandbox. One that ended lately is no error."""
    await sandboxes.destroy(id)


@routes.add("POST", "/v1/sandboxes/{id}/renew")
async def renew(box: Sandbox, body: RenewRequest) -> SandboxInfo:
    """Extend a lease. A paused sandbox has none, and is left as it is."""
    if box.info.state != "paused":
        box.renew(body.ttl)
    return box.info


@routes.add("PUT", "/v1/sandboxes/{id}/network")
async def set_network(box: Sandbox, body: NetworkRequest) -> SandboxInfo:
    """Change what a sandbox may reach."""
    await box.set_network(body.network)
    return box.info


@routes.add("GET", "/v1/sandboxes/{id}/network/log")
async def network_log(box: Sandbox) -> NetworkLog:
    """List what a sandbox has tried to reach, allowed or not."""
    return await box.network_log()


@routes.add("GET", "/v1/sandboxes/{id}/memory")
async def memory(box: Sandbox) -> MemoryUse:
    """Measure a sandbox's host memory."""
    return await box.memory()


@routes.add("PUT", "/v1/sandboxes/{id}/files", takes=BYTES)
async def write_file(
    box: Sandbox, request: web.Request, path: str, mode: Mode | None = None, user: str | None = None
) -> FileWritten:
    """Replace a file with the body, of any size, and make its folders."""
    bits = None if mode is None else int(mode, 8)
    return await box.write_file(path, request.content.iter_any(), bits, user)


@routes.add("GET", "/v1/sandboxes/{id}/files", gives=BYTES)
async def read_file(box: Sandbox, request: web.Request, path: str, check: bool = False) -> web.StreamResponse:
    """Read a file of any size. A failure midway breaks the connection; `check` then gives its cause.

    With `check`, the file is read to its end and none of it is sent.
    """
    return await (_checked(box.read_file(path)) if check else file_response(request, box.read_file(path)))


@routes.add("GET", "/v1/sandboxes/{id}/changes", gives=BYTES)
async def read_changes(box: Sandbox, request: web.Request, check: bool = False) -> web.StreamResponse:
    """What it has changed in its files, as the tar of an OCI layer. `check` is as for reading a file."""
    return await (_checked(box.changes()) if check else file_response(request, box.changes()))


async def _checked(pieces: AsyncGenerator[bytes, None]) -> web.StreamResponse:
    async with aclosing(pieces):
        async for _ in pieces:
            pass
    return web.Response(content_type=BYTES)
