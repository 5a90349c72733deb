"""Pause, fork and snapshots. A snapshot is one of our checkpoints."""

import secrets
from typing import TYPE_CHECKING, Annotated

import msgspec
from aiohttp import web
from msgspec import Meta

from sandboxd.api.e2b.calls import Refusal, page, read_body, route, unsupported
from sandboxd.api.e2b.names import find_template, our_name, their_name
from sandboxd.api.e2b.sandboxes import DEFAULT_LIFETIME, WAIT, Terms, describe, find
from sandboxd.api.relay import fleet_for
from sandboxd.api.routes import json_response
from sandboxd.errors import InvalidRequest
from sandboxd.model.checkpoint import CheckpointInfo, CheckpointRequest, ForkRequest
from sandboxd.model.sandbox import SandboxInfo

if TYPE_CHECKING:
    from sandboxd.api.e2b.front import E2bFront


class Capture(Terms):
    count: Annotated[int, Meta(ge=1, le=100_000)] = 1
    name: str | None = None


async def _read(front: "E2bFront", request: web.Request) -> tuple[Capture, SandboxInfo]:
    body, info = await read_body(request, Capture), find(front.engine, request)
    if not front.engine.backend.capabilities.snapshots:
        raise unsupported(f"saving a sandbox of the {front.engine.backend.name} backend", "use firecracker")
    body.check(info.vcpus, info.memory)
    return body, info


@route("POST", "/sandboxes/{id}/pause")
async def pause(front: "E2bFront", request: web.Request) -> web.StreamResponse:
    _, info = await _read(front, request)
    if info.state == "paused":
        raise Refusal(409, "the sandbox is paused already")
    await front.engine.branching.pause(info.id)
    return web.Response(status=204)


@route("POST", "/sandboxes/{id}/fork")
async def fork(front: "E2bFront", request: web.Request) -> web.StreamResponse:
    body, info = await _read(front, request)
    wanted = ForkRequest(count=body.count, ttl=body.timeout or DEFAULT_LIFETIME, timeout=WAIT)
    children = await front.engine.branching.fork(info.id, wanted)
    return json_response([{"sandbox": describe(front.engine, child.info)} for child in children], 201)


@route("POST", "/sandboxes/{id}/snapshots")
async def create_snapshot(front: "E2bFront", request: web.Request) -> web.StreamResponse:
    body, info = await _read(front, request)
    name = our_name(body.name or f"snapshot-{secrets.token_hex(8)}")
    try:
        wanted = msgspec.convert({"name": name}, CheckpointRequest)
    except msgspec.ValidationError:
        raise InvalidRequest(
            f"{body.name!r} cannot name a snapshot", "use letters, digits, '.', '_' and '-'"
        ) from None
    if find_template(front.engine, name):  # a create would find the template first
        raise InvalidRequest(f"{body.name!r} is a template's name", "choose another")
    return json_response(_snapshot(await front.engine.branching.checkpoint(info.id, wanted)), 201)


@route("GET", "/snapshots")
async def list_snapshots(front: "E2bFront", request: web.Request) -> web.StreamResponse:
    sandbox, name = request.query.get("sandboxID"), request.query.get("name")
    fleet = fleet_for(request)
    found = await fleet.checkpoints() if fleet else front.engine.branching.checkpoints()
    entries = [
        (it.created_at, it.name, _snapshot(it))
        for it in found
        if sandbox in (None, it.sandbox) and (name is None or our_name(name) == it.name)
    ]
    return page(request, entries)


def _snapshot(info: CheckpointInfo) -> dict[str, object]:
    return {"snapshotID": their_name(info.name), "names": [their_name(info.name)]}
