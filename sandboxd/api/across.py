"""What the routes do in a fleet. A daemon with no fleet never comes here."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial

from aiohttp import web
from msgspec.structs import replace

from sandboxd.api import branching, one_shot, sandboxes, templates
from sandboxd.api.relay import fleet_for, relay
from sandboxd.api.routes import Handler, Route, parse_labels
from sandboxd.client import calls
from sandboxd.client import images as image_calls
from sandboxd.engine import Engine
from sandboxd.errors import TemplateNotFound
from sandboxd.fleet import Fleet
from sandboxd.fleet.peer import Peer
from sandboxd.model.checkpoint import CheckpointList, CheckpointRequest
from sandboxd.model.command import ExecResult, RunRequest
from sandboxd.model.fleet import FIRST_TRY_HEADER
from sandboxd.model.reference import parse_reference
from sandboxd.model.sandbox import CreateRequest, Destroyed, GroupRequest, SandboxInfo, SandboxList
from sandboxd.model.template import (
    Imported,
    ImportRequest,
    PrefetchRequest,
    RecipeRequest,
    TemplateInfo,
    TemplateList,
    template_name,
)

Serve = Callable[[Engine, web.Request], Awaitable[web.StreamResponse]]

_BY_SANDBOX = ("/v1/why", "/v1/operations", "/v1/latencies")
_STATES = ("cold", "failed", "building", "ready")
#: By the handler that each stands in for, with whether it does so for requests that stay on this node too.
_INSTEAD: dict[object, tuple[Callable[..., Awaitable[object]], bool]] = {}


def _instead_of(local: object, *, always: bool = False) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        _INSTEAD[local] = handler, always
        return handler

    return register


def in_fleet(fleet: Fleet, entry: Route) -> Serve:
    if entry.handler in _INSTEAD:
        handler, always = _INSTEAD[entry.handler]
        wide = Route(entry.method, entry.path, entry.scope, handler, entry.takes, entry.gives)

        async def serve(engine: Engine, request: web.Request) -> web.StreamResponse:
            if not (always or fleet_for(request)):
                return await entry.serve(engine, request)
            await fleet.joined()
            return await wide.serve(engine, request)

        return serve
    if entry.path.startswith("/v1/sandboxes/{id}") or entry.path in _BY_SANDBOX:
        return partial(_at_owner, entry)
    return entry.serve


async def _at_owner(entry: Route, engine: Engine, request: web.Request) -> web.StreamResponse:
    sandbox_id = request.match_info.get("id") or request.query.get("sandbox", "")
    if (fleet := fleet_for(request)) and (peer := await fleet.owner(sandbox_id)):
        return await relay(request, peer)
    return await entry.serve(engine, request)


@_instead_of(sandboxes.create)
async def create(fleet: Fleet, request: web.Request, body: CreateRequest) -> SandboxInfo:
    return (await fleet.creates.create(body, 1, first_try=FIRST_TRY_HEADER in request.headers))[0]


@_instead_of(sandboxes.create_group)
async def create_group(fleet: Fleet, request: web.Request, body: GroupRequest) -> SandboxList:
    each = CreateRequest(**{name: getattr(body, name) for name in CreateRequest.__struct_fields__})
    first_try = FIRST_TRY_HEADER in request.headers
    return SandboxList(await fleet.creates.create(each, body.count, first_try=first_try))


@_instead_of(one_shot.run)
async def run(fleet: Fleet, request: web.Request, body: RunRequest) -> ExecResult:
    return await fleet.creates.run(body, first_try=FIRST_TRY_HEADER in request.headers)


@_instead_of(sandboxes.list_sandboxes)
async def list_sandboxes(fleet: Fleet, label: list[str] | None = None) -> SandboxList:
    return SandboxList(await fleet.sandboxes(parse_labels(label or [])))


@_instead_of(sandboxes.destroy_labelled)
async def destroy_labelled(engine: Engine, fleet: Fleet, label: list[str] | None = None) -> Destroyed:
    here = await sandboxes.destroy_labelled(engine, label)
    there = await fleet.ask_all(calls.destroy_labelled(parse_labels(label or [])))
    return Destroyed([sandbox_id for part in (here, *there) for sandbox_id in part.ids])


@_instead_of(branching.checkpoint)
async def checkpoint(
    engine: Engine, fleet: Fleet, request: web.Request, id: str, body: CheckpointRequest
) -> object:
    peer = await fleet.owner(id)
    await fleet.refuse_taken_checkpoint(body.name, peer)
    return await (relay(request, peer) if peer else branching.checkpoint(engine, id, body))


@_instead_of(branching.list_checkpoints)
async def list_checkpoints(fleet: Fleet) -> CheckpointList:
    return CheckpointList(await fleet.checkpoints())


@_instead_of(branching.remove_checkpoint)
async def remove_checkpoint(fleet: Fleet, name: str) -> None:
    await fleet.remove_checkpoint(name)


@_instead_of(templates.list_templates)
async def list_templates(engine: Engine, fleet: Fleet) -> TemplateList:
    """Each as it is on the node that has got furthest with it, with the counts of all nodes."""
    merged: dict[str, TemplateInfo] = {}
    for part in (await templates.list_templates(engine), *await fleet.ask_all(calls.templates(), wait=False)):
        for info in part.templates:
            if (other := merged.setdefault(info.name, info)) is not info:
                merged[info.name] = replace(
                    max(other, info, key=lambda it: _STATES.index(it.state)),
                    pooled=other.pooled + info.pooled,
                    pool_target=other.pool_target + info.pool_target,
                    leased=other.leased + info.leased,
                    ceiling=other.ceiling + info.ceiling,
                )
    return TemplateList([merged[name] for name in sorted(merged)])


@_instead_of(templates.import_templates, always=True)
async def import_templates(engine: Engine, fleet: Fleet, body: ImportRequest) -> Imported:
    await fleet.recipes.prepare(body.templates)
    imported = await templates.import_templates(engine, body)
    await fleet.recipes.spread()
    return imported


@_instead_of(templates.build_template, always=True)
async def build_template(
    engine: Engine, fleet: Fleet, request: web.Request, name: str, body: RecipeRequest
) -> object:
    if fleet_for(request) and (home := fleet.home(name)):
        return await relay(request, home)
    await fleet.recipes.prepare({name: body})
    info = await templates.build_template(engine, name, body)
    fleet.stay_home(name)
    return info


@_instead_of(templates.get_template, always=True)
async def get_template(
    engine: Engine, fleet: Fleet, request: web.Request, name: str, wait: templates.Wait = 0
) -> object:
    if fleet_for(request) and (home := fleet.home(template_name(name))):
        return await relay(request, home)
    await fleet.recipes.install(name)
    info = await templates.get_template(engine, name, wait)
    if info.source == "api" and info.state == "ready":
        await fleet.recipes.spread()
    return info


@_instead_of(templates.remove_template)
async def remove_template(engine: Engine, fleet: Fleet, name: str) -> None:
    try:
        await templates.remove_template(engine, name)
        if "/" in template_name(name):  # an image has no recipe whose removal could spread
            await fleet.ask_all(calls.remove_template(name), wait=False)
    except TemplateNotFound:  # one that has never built is known only where it was tried
        if not await fleet.ask_all(calls.remove_template(name), wait=False):
            raise
    await fleet.recipes.spread()


@_instead_of(templates.prefetch, always=True)
async def prefetch(engine: Engine, fleet: Fleet, request: web.Request, body: PrefetchRequest) -> TemplateList:
    asked = [*map(template_name, body.templates), *(str(parse_reference(image)) for image in body.images)]
    shares: dict[Peer | None, list[str]] = {}
    for name in (names := list(dict.fromkeys(asked))):
        await fleet.recipes.install(name)
        engine.catalog.find(name)  # an unknown name starts no build anywhere
        shares.setdefault(fleet.home(name) if fleet_for(request) else None, []).append(name)
        await asyncio.sleep(0)
    here = PrefetchRequest(templates=shares.pop(None, []))
    parts = [await templates.prefetch(engine, here)]
    for peer, share in shares.items():
        assert peer
        parts.append(await peer.send(image_calls.prefetch(share, ())))
    found = {info.name: info for part in parts for info in part.templates}
    return TemplateList([found[name] for name in names])
