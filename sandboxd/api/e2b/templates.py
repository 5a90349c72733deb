"""Template look-up and builds."""

import secrets
import time
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated

from aiohttp import web
from msgspec import Meta, Struct, field
from msgspec.structs import replace

from sandboxd.api.e2b.builds import Build, Order
from sandboxd.api.e2b.calls import Refusal, read_body, route, timestamp, unsupported
from sandboxd.api.e2b.guest import BASE
from sandboxd.api.e2b.names import DEFAULT_TAG, build_id, find_template, our_name, tags_of
from sandboxd.api.e2b.network import default_policy
from sandboxd.api.e2b.owners import catch_up, spread
from sandboxd.api.e2b.recipes import DEFAULTS, Definition, recipe_of
from sandboxd.api.relay import fleet_for
from sandboxd.api.routes import json_response
from sandboxd.engine import Engine
from sandboxd.errors import CheckpointNotFound, InvalidRequest
from sandboxd.model.template import Recipe, check_template
from sandboxd.model.units import MIB

if TYPE_CHECKING:
    from sandboxd.api.e2b.front import E2bFront

_Amount = Annotated[int, Meta(ge=0, le=1 << 23)]
# What the SDK's `Template()` starts from, unless it is told another.
_BASE_IMAGE = "e2bdev/base"


class NewBuild(Struct, rename="camel"):
    name: str = ""
    alias: str = ""
    tags: list[str] = []
    cpu_count: _Amount = 0
    memory_mb: _Amount = field(default=0, name="memoryMB")
    min_free_disk_mb: _Amount = 0


def _missing(name: str) -> Refusal:
    return Refusal(404, f"the template {name!r} was not found")


@route("GET", "/templates/aliases/{name}")
async def look_up(front: "E2bFront", request: web.Request) -> web.StreamResponse:
    reference = request.match_info["name"]
    await catch_up(request, reference)
    template = find_template(front.engine, reference)
    usable = template and (template.image or template.state != "failed")
    if not (usable or (":" not in reference and tags_of(front.engine, reference).keys() - {DEFAULT_TAG})):
        raise _missing(reference)
    return json_response({"templateID": reference.partition(":")[0], "public": False})


@route("GET", "/templates/{name}/tags")
async def list_tags(front: "E2bFront", request: web.Request) -> web.StreamResponse:
    await catch_up(request, request.match_info["name"])
    if not (tags := tags_of(front.engine, request.match_info["name"])):
        raise _missing(request.match_info["name"])
    now = timestamp(time.time())  # the SDK needs a time, and the store keeps none
    return json_response(
        [{"tag": tag, "buildID": build_id(tags[tag]), "createdAt": now} for tag in sorted(tags)]
    )


@route("DELETE", "/templates/{name}")
async def delete(front: "E2bFront", request: web.Request) -> web.StreamResponse:
    """The SDK deletes snapshots here too."""
    engine, reference = front.engine, request.match_info["name"]
    with suppress(CheckpointNotFound):
        if fleet := fleet_for(request):
            await fleet.remove_checkpoint(our_name(reference))
        else:
            engine.branching.remove_checkpoint(our_name(reference))
        return web.Response(status=204)
    await catch_up(request, reference)
    name, _, tag = reference.partition(":")
    if not (doomed := [it for its_tag, it in tags_of(engine, name).items() if tag in ("", its_tag)]):
        raise _missing(reference)
    front.require(request, "admin")
    for template in doomed:
        await engine.catalog.remove(template)
        front.builds.started.pop(build_id(template), None)
    await spread(request)
    return web.Response(status=204)


@route("POST", "/v3/templates", scope="admin")
async def order(front: "E2bFront", request: web.Request) -> web.StreamResponse:
    body = await read_body(request, NewBuild)
    name, _, tag = (body.name or body.alias).partition(":")
    tags = sorted({tag, *body.tags} - {""}) or [DEFAULT_TAG]
    if len(tags) > 1:
        raise unsupported("a build with several tags", "build once for each; the later ones are cached")
    ours, disk = our_name(f"{name}:{tags[0]}"), body.min_free_disk_mb * MIB
    wanted = Order(ours, body.cpu_count or None, body.memory_mb * MIB or None, disk or None)
    check_template(ours, _sized(Recipe(), wanted))
    front.builds.ordered[build_id(ours)] = wanted
    reply = {"templateID": name, "buildID": build_id(ours), "public": False, "tags": tags}
    return json_response(reply | {"names": [name], "aliases": [name]}, 202)


@route("GET", "/templates/{name}/files/{hash}", scope="admin")
async def upload_link(front: "E2bFront", request: web.Request) -> web.StreamResponse:
    ticket = secrets.token_hex(24)
    if tag := front.engine.config.fleet.tag:  # the upload may arrive at any node
        ticket = f"{tag}-{ticket}"
    front.builds.tickets[ticket] = request.match_info["hash"]
    scheme = "https" if request.headers.get("X-Forwarded-Proto") == "https" else request.scheme
    return json_response(
        {"present": False, "url": f"{scheme}://{request.host}/templates/uploads/{ticket}"}, 201
    )


@route("PUT", "/templates/uploads/{ticket}", scope="open")
async def upload(front: "E2bFront", request: web.Request) -> web.StreamResponse:
    if (files_hash := front.builds.tickets.pop(request.match_info["ticket"], None)) is None:
        raise Refusal(401, "the upload link is unknown, or used; build again")
    front.builds.uploads[files_hash] = await front.engine.store.add_root(request.content.iter_any())
    return web.Response()


@route("POST", "/v2/templates/{name}/builds/{build}", scope="admin")
async def start(front: "E2bFront", request: web.Request) -> web.StreamResponse:
    engine, definition = front.engine, await read_body(request, Definition)
    if (wanted := front.builds.ordered.get(request.match_info["build"])) is None:
        raise Refusal(404, "the build was not found; the daemon may have restarted, so build again")
    if definition.start_cmd and not engine.backend.capabilities.snapshots:
        raise unsupported(f"a start command on the {engine.backend.name} backend", "use firecracker")
    await catch_up(request, definition.from_template or BASE)
    recipe = recipe_of(definition, _sized(_starting_point(engine, definition), wanted), front.builds.uploads)
    if any(instruction.type == "RUN" for instruction in definition.steps):
        recipe = replace(recipe, setup_network=default_policy(engine))
    template = engine.catalog.put(wanted.name, recipe)
    front.builds.started[build_id(wanted.name)] = build = Build()
    engine.leases.work.start(build.follow(template))
    return web.Response(status=202)


@route("GET", "/templates/{name}/builds/{build}/status")
async def status(front: "E2bFront", request: web.Request) -> web.StreamResponse:
    name, wanted = request.match_info["name"], request.match_info["build"]
    if (build := front.builds.started.get(wanted)) is None:
        build = Build("error", "the daemon restarted during the build; build again")
        if template := find_template(front.engine, f"{name}:{wanted}"):
            state = {"cold": "ready", "failed": "error"}.get(template.state, template.state)
            build = Build(state, template.error)
        elif wanted in front.builds.ordered:
            build = Build("waiting")
    if build.status == "ready":
        await spread(request)
    offset = request.query.get("logsOffset", "0")
    if not (offset.isascii() and offset.isdigit() and len(offset) < 10):
        raise InvalidRequest("logsOffset is not a whole number")
    reply = {"templateID": name, "buildID": wanted, "status": build.status, "logs": []}
    reason = {"reason": {"message": build.error}} if build.error else {}
    return json_response({**reply, "logEntries": build.log[int(offset) :], **reason})


def _sized(recipe: Recipe, order: Order) -> Recipe:
    disk = max(recipe.disk, order.disk or 0)
    return replace(recipe, vcpus=order.vcpus or recipe.vcpus, memory=order.memory or recipe.memory, disk=disk)


def _starting_point(engine: Engine, definition: Definition) -> Recipe:
    reference = definition.from_template or (BASE if definition.from_image in (None, _BASE_IMAGE) else None)
    if reference is None:
        sizes, image = engine.config.images, definition.from_image or ""
        return Recipe(image=image, vcpus=sizes.vcpus, memory=sizes.memory, disk=sizes.disk, setup=[*DEFAULTS])
    if (template := find_template(engine, reference)) is None:
        raise _missing(reference)
    defaults = DEFAULTS if our_name(reference) == BASE != template.name else []
    return replace(template.recipe, setup=[*template.recipe.setup, *defaults], pool=None, reserve=0.0)
