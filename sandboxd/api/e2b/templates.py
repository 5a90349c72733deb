"""Template look-up and builds."""

import secrets
import time
from contextlib import suppress

from aiohttp import web
from msgspec.structs import replace

from sandboxd.api.bodies import json_response
from sandboxd.api.e2b.builds import Build, Builds, NewBuild
from sandboxd.api.e2b.calls import Refusal, Routes, read_body, require_key, timestamp, unsupported
from sandboxd.api.e2b.guest import BASE
from sandboxd.api.e2b.names import DEFAULT_TAG, build_id, find_template, our_name, tags_of
from sandboxd.api.e2b.network import default_policy
from sandboxd.api.e2b.recipes import DEFAULTS, Definition, recipe_of
from sandboxd.api.front import TRUSTED, WORK
from sandboxd.api.intake import keep_body
from sandboxd.errors import CheckpointNotFound, InvalidRequest
from sandboxd.model.template import Recipe, check_template
from sandboxd.model.units import MIB
from sandboxd.service import OtherHost, Sandboxes

routes = Routes()
# What the SDK's `Template()` starts from, unless it is told another.
_BASE_IMAGE = "e2bdev/base"


async def _at_builder(sandboxes: Sandboxes, request: web.Request) -> OtherHost | None:
    """A build is several calls, and one host must see them all."""
    name = request.match_info.get("name", "")
    if request.path == "/v3/templates":
        await keep_body(request)
        body = await read_body(request, NewBuild)
        name = body.name or body.alias
    return await sandboxes.templates.builder(name.partition(":")[0])


async def _at_issuer(sandboxes: Sandboxes, request: web.Request) -> OtherHost | None:
    """In a fleet, an upload's ticket begins with the tag of the host that gave it out."""
    return await sandboxes.tagged(request.match_info["ticket"].partition("-")[0])


def _missing(name: str) -> Refusal:
    return Refusal(404, f"the template {name!r} was not found")


@routes.add("GET", "/templates/aliases/{name}", at=_at_builder)
async def look_up(sandboxes: Sandboxes, request: web.Request) -> web.StreamResponse:
    reference = request.match_info["name"]
    template = await find_template(sandboxes.templates, reference)
    usable = template and (template.key or template.state != "failed")
    if not usable and not (await tags_of(sandboxes.templates, reference)).keys() - {DEFAULT_TAG}:
        raise _missing(reference)
    return json_response({"templateID": reference.partition(":")[0], "public": False})


@routes.add("GET", "/templates/{name}/tags", at=_at_builder)
async def list_tags(sandboxes: Sandboxes, request: web.Request) -> web.StreamResponse:
    if not (tags := await tags_of(sandboxes.templates, request.match_info["name"])):
        raise _missing(request.match_info["name"])
    now = timestamp(time.time())  # the SDK needs a time, and the store keeps none
    return json_response(
        [{"tag": tag, "buildID": build_id(tags[tag]), "createdAt": now} for tag in sorted(tags)]
    )


def build_routes(builds: Builds) -> Routes:
    routes = Routes()

    @routes.add("DELETE", "/templates/{name}")
    async def delete(sandboxes: Sandboxes, request: web.Request) -> web.StreamResponse:
        """The SDK deletes snapshots here too."""
        reference = request.match_info["name"]
        with suppress(CheckpointNotFound):
            await sandboxes.remove_checkpoint(our_name(reference))
            return web.Response(status=204)
        name, _, tag = reference.partition(":")
        tags = await tags_of(sandboxes.templates, name)
        if not (matching := [it for its_tag, it in tags.items() if tag in ("", its_tag)]):
            raise _missing(reference)
        if not request.app[TRUSTED]:
            require_key(request, "admin", sandboxes.host.config.api.tokens)
        for template in matching:
            await sandboxes.templates.remove(template)
            builds.started.pop(build_id(template), None)
        return web.Response(status=204)

    @routes.add("POST", "/v3/templates", scope="admin", at=_at_builder)
    async def order(sandboxes: Sandboxes, request: web.Request) -> web.StreamResponse:
        body = await read_body(request, NewBuild)
        name, _, tag = (body.name or body.alias).partition(":")
        tags = sorted({tag, *body.tags} - {""}) or [DEFAULT_TAG]
        if len(tags) > 1:
            raise unsupported("a build with several tags", "build once for each; the later ones are cached")
        wanted = replace(body, name=(ours := our_name(f"{name}:{tags[0]}")))
        check_template(ours, _sized(Recipe(), wanted))
        builds.ordered[build_id(ours)] = wanted
        reply = {"templateID": name, "buildID": build_id(ours), "public": False, "tags": tags}
        return json_response(reply | {"names": [name], "aliases": [name]}, 202)

    @routes.add("GET", "/templates/{name}/files/{hash}", scope="admin", at=_at_builder)
    async def upload_link(sandboxes: Sandboxes, request: web.Request) -> web.StreamResponse:
        ticket = "-".join(filter(None, (sandboxes.host.config.fleet.tag, secrets.token_hex(24))))
        builds.tickets[ticket] = request.match_info["hash"]
        scheme = "https" if request.headers.get("X-Forwarded-Proto") == "https" else request.scheme
        path = f"/templates/uploads/{ticket}"
        return json_response({"present": False, "url": f"{scheme}://{request.host}{path}"}, 201)

    @routes.add("PUT", "/templates/uploads/{ticket}", scope="open", at=_at_issuer)
    async def upload(sandboxes: Sandboxes, request: web.Request) -> web.StreamResponse:
        if (files_hash := builds.tickets.pop(request.match_info["ticket"], None)) is None:
            raise Refusal(401, "the upload link is unknown, or used; build again")
        builds.uploads[files_hash] = await sandboxes.templates.upload(request.content.iter_any())
        return web.Response()

    @routes.add("POST", "/v2/templates/{name}/builds/{build}", scope="admin", at=_at_builder)
    async def start(sandboxes: Sandboxes, request: web.Request) -> web.StreamResponse:
        host, definition = sandboxes.host, await read_body(request, Definition)
        if (wanted := builds.ordered.get(request.match_info["build"])) is None:
            raise Refusal(404, "the build was not found; the daemon may have restarted, so build again")
        if definition.start_cmd and not host.can_snapshot:
            raise unsupported(f"a start command on the {host.config.backend} backend", "use firecracker")
        recipe = recipe_of(
            definition, _sized(await _starting_point(sandboxes, definition), wanted), builds.uploads
        )
        if any(instruction.type == "RUN" for instruction in definition.steps):
            recipe = replace(recipe, setup_network=default_policy(host))
        await sandboxes.templates.build(wanted.name, recipe)
        builds.started[build_id(wanted.name)] = build = Build()
        request.app[WORK].start(build.follow(sandboxes.templates, wanted.name))
        return web.Response(status=202)

    @routes.add("GET", "/templates/{name}/builds/{build}/status", at=_at_builder)
    async def status(sandboxes: Sandboxes, request: web.Request) -> web.StreamResponse:
        name, wanted = request.match_info["name"], request.match_info["build"]
        if (build := builds.started.get(wanted)) is None:
            build = Build("error", "the daemon restarted during the build; build again")
            if template := await find_template(sandboxes.templates, f"{name}:{wanted}"):
                state = {"cold": "ready", "failed": "error"}.get(template.state, template.state)
                build = Build(state, template.error)
            elif wanted in builds.ordered:
                build = Build("waiting")
        offset = request.query.get("logsOffset", "0")
        if not (offset.isascii() and offset.isdigit() and len(offset) < 10):
            raise InvalidRequest("logsOffset is not a whole number")
        reply = {"templateID": name, "buildID": wanted, "status": build.status, "logs": []}
        reason = {"reason": {"message": build.error}} if build.error else {}
        return json_response({**reply, "logEntries": build.log[int(offset) :], **reason})

    return routes


def _sized(recipe: Recipe, build: NewBuild) -> Recipe:
    memory, disk = build.memory_mb * MIB or recipe.memory, max(recipe.disk, build.min_free_disk_mb * MIB)
    return replace(recipe, vcpus=build.cpu_count or recipe.vcpus, memory=memory, disk=disk)


async def _starting_point(sandboxes: Sandboxes, definition: Definition) -> Recipe:
    reference = definition.from_template or (BASE if definition.from_image in (None, _BASE_IMAGE) else None)
    if reference is None:
        sizes, image = sandboxes.host.config.images, definition.from_image or ""
        return Recipe(image=image, vcpus=sizes.vcpus, memory=sizes.memory, disk=sizes.disk, setup=[*DEFAULTS])
    if (template := await find_template(sandboxes.templates, reference)) is None:
        raise _missing(reference)
    defaults = DEFAULTS if our_name(reference) == BASE != template.name else []
    return replace(template.recipe, setup=[*template.recipe.setup, *defaults], pool=None, reserve=0.0)
