"""Pause, fork and snapshots. A snapshot is one of our checkpoints."""

import secrets
from typing import Annotated

import msgspec
from aiohttp import web
from msgspec import Meta

from sandboxd.api.bodies import json_response
from sandboxd.api.e2b.calls import (
    Refusal,
    Routes,
    page,
    read_body,
    require_snapshots,
    sandbox_in_path,
    unsupported,
)
from sandboxd.api.e2b.names import find_template, our_name, their_name
from sandboxd.api.e2b.sandboxes import DEFAULT_LIFETIME, WAIT, Terms, describe
from sandboxd.errors import InvalidRequest
from sandboxd.model.checkpoint import CheckpointInfo, CheckpointRequest, ForkRequest
from sandboxd.model.text import Name
from sandboxd.service import Sandbox, Sandboxes

routes = Routes()


class Capture(Terms):
    count: Annotated[int, Meta(ge=1, le=100_000)] = 1
    name: Name | None = None


async def _read(sandboxes: Sandboxes, request: web.Request) -> tuple[Capture, Sandbox]:
    body, box = await read_body(request, Capture), sandbox_in_path(sandboxes, request)
    info = box.info
    require_snapshots(sandboxes.host)
    body.check(info.vcpus, info.memory)
    return body, box


@routes.add("POST", "/sandboxes/{id}/pause")
async def pause(sandboxes: Sandboxes, request: web.Request) -> web.StreamResponse:
    body, box = await _read(sandboxes, request)
    if box.info.state == "paused":
        raise Refusal(409, "the sandbox is paused already")
    await box.pause(body.memory is not False)
    return web.Response(status=204)


@routes.add("POST", "/sandboxes/{id}/fork", waits_for="room")
async def fork(sandboxes: Sandboxes, request: web.Request) -> web.StreamResponse:
    body, box = await _read(sandboxes, request)
    if body.memory is False:
        raise unsupported("a fork without memory", "take a snapshot without it")
    wanted = ForkRequest(count=body.count, ttl=body.timeout or DEFAULT_LIFETIME, timeout=WAIT)
    children = await box.fork(wanted)
    return json_response([{"sandbox": describe(sandboxes, request, child)} for child in children], 201)


@routes.add("POST", "/sandboxes/{id}/snapshots")
async def create_snapshot(sandboxes: Sandboxes, request: web.Request) -> web.StreamResponse:
    body, box = await _read(sandboxes, request)
    name = our_name(body.name or f"snapshot-{secrets.token_hex(8)}")
    try:
        wanted = msgspec.convert({"name": name, "memory": body.memory is not False}, CheckpointRequest)
    except msgspec.ValidationError:
        raise InvalidRequest(
            f"{body.name!r} cannot name a snapshot", "use letters, digits, '.', '_' and '-'"
        ) from None
    if await find_template(sandboxes.templates, name):  # a create would find the template first
        raise InvalidRequest(f"{body.name!r} is a template's name", "choose another")
    return json_response(_snapshot(await sandboxes.checkpoint(box.id, wanted)), 201)


@routes.add("GET", "/snapshots")
async def list_snapshots(sandboxes: Sandboxes, request: web.Request) -> web.StreamResponse:
    sandbox, name = request.query.get("sandboxID"), request.query.get("name")
    entries = [
        (it.created_at, it.name, _snapshot(it))
        for it in await sandboxes.checkpoints()
        if sandbox in (None, it.sandbox) and (name is None or our_name(name) == it.name)
    ]
    return page(request, entries)


def _snapshot(info: CheckpointInfo) -> dict[str, object]:
    return {"snapshotID": their_name(info.name), "names": [their_name(info.name)]}
