"""New images: `build` from a Dockerfile, and `commit` of a container."""

from functools import partial
from typing import Any, TypeVar

from aiohttp import web
from msgspec import ValidationError, convert, to_builtins
from msgspec.structs import replace

from sandboxd.api.bodies import json_response
from sandboxd.api.docker.calls import Routes, flag, integer, unsupported
from sandboxd.api.docker.images import NO_BUILDKIT, new_name
from sandboxd.api.docker.messages import Messages
from sandboxd.api.docker.table import CONTAINERS
from sandboxd.api.intake import decode, read_json
from sandboxd.errors import InvalidRequest, SandboxdError
from sandboxd.model.image import BuildRequest, ImageConfig, check_platform
from sandboxd.model.reference import parse_reference
from sandboxd.model.units import KIB, MIB
from sandboxd.service import OtherHost, Sandboxes

T = TypeVar("T")

routes = Routes()
#: Parameters that would change a build, with what to do instead.
_REFUSED = {
    "remote": "fetch the context, and build from its folder",
    "extrahosts": "write /etc/hosts in the step that needs the name",
    "cgroupparent": "leave it out",
    "cpusetcpus": "use --cpu-quota",
    "cpusetmems": "leave it out",
    "cpushares": "use --cpu-quota",
    "shmsize": "/dev/shm holds half of --memory",
    "ulimits": "use `ulimit` in the step",
    "securityopt": "leave it out",
    "squash": "copy the files to a last stage",
    "outputs": "use `docker cp` on a container of the image",
}
_UNSET = ("", "0", "null", "[]", "false", "False")
_QUIET_TAIL = 64 * KIB


@routes.add("POST", "/grpc")
@routes.add("POST", "/session")
async def buildkit(_: Sandboxes, request: web.Request) -> web.StreamResponse:
    raise unsupported(*NO_BUILDKIT)


@routes.add("POST", "/build")
async def build(sandboxes: Sandboxes, request: web.Request) -> web.StreamResponse:
    wanted, quiet, messages = _request(sandboxes, request), flag(request, "q"), Messages(request)
    names, held_back = [new_name(name) for name in request.query.getall("t", ()) if name], ""

    async def log(text: str) -> None:
        nonlocal held_back
        if quiet:
            held_back = (held_back + text)[-_QUIET_TAIL:]
        else:
            await messages.send(stream=text)

    async with messages:
        try:
            recipe = await sandboxes.images.build(wanted, request.content.iter_any(), log)
        except SandboxdError:
            if held_back:
                await messages.send(stream=held_back)
            raise
        image = await sandboxes.images.add(recipe, names)
        await messages.send(aux={"ID": image.id})
        if quiet:
            await messages.send(stream=f"{image.id}\n")
        await log(f"Successfully built {image.id.removeprefix('sha256:')[:12]}\n")
        for name in names:
            await log(f"Successfully tagged {parse_reference(name).short}\n")
    return messages.response


async def _at_container(sandboxes: Sandboxes, request: web.Request) -> OtherHost | None:
    return await request.app[CONTAINERS].locate(sandboxes, request.query.get("container", ""))


@routes.add("POST", "/commit", at=_at_container)
async def commit(sandboxes: Sandboxes, request: web.Request) -> web.StreamResponse:
    query, body = request.query, (await read_json(request)).strip()
    given = {} if body == b"null" else decode(body, dict[str, Any])
    container = request.app[CONTAINERS].find(query.get("container", ""))
    names = [new_name(query["repo"], query.get("tag", ""))] if query.get("repo") else []
    config = _config(to_builtins(container.record.config), given)
    pause = container.record.status == "running" and ("pause" not in query or flag(request, "pause"))
    keep = partial(sandboxes.images.commit, container.box.id, config, query.getall("changes", []))
    recipe = await (container.while_paused(keep) if pause else keep())
    assert recipe.container
    record = replace(recipe.container, author=query.get("author", ""), comment=query.get("comment", ""))
    image = await sandboxes.images.add(replace(recipe, container=record), names)
    return json_response({"Id": image.id}, 201)


def _config(own: dict[str, Any], given: dict[str, Any]) -> ImageConfig:
    """The container's, under what the caller gives. Variables, labels, ports and volumes add up."""
    merged = own | {key: value for key, value in given.items() if value}
    for key in ("Entrypoint", "Cmd"):
        merged[key] = [merged[key]] if isinstance(merged[key], str) else merged[key]
    try:
        before, after = (
            convert(own | {"Entrypoint": None, "Cmd": None}, ImageConfig),
            convert(merged, ImageConfig),
        )
    except ValidationError as error:
        raise InvalidRequest(f"bad config: {error}") from None
    return replace(
        after,
        env=[f"{name}={value}" for name, value in (before.variables | after.variables).items()],
        labels=(before.labels or {}) | (after.labels or {}) or None,
        exposed_ports=(before.exposed_ports or {}) | (after.exposed_ports or {}) or None,
        volumes=(before.volumes or {}) | (after.volumes or {}) or None,
    )


def _request(sandboxes: Sandboxes, request: web.Request) -> BuildRequest:
    query, config = request.query, sandboxes.host.config
    if query.get("version", "1") not in ("", "1"):
        raise unsupported(*NO_BUILDKIT)
    for name, instead in _REFUSED.items():
        if query.get(name, "") not in _UNSET:
            raise unsupported(f"the build option {name}", instead)
    if (mode := query.get("networkmode") or "default") not in ("default", "bridge", "none"):
        raise unsupported(f"a build on the network {mode!r}", "leave it out, and docker.network holds")
    check_platform(query.get("platform", ""))
    online = mode != "none" and sandboxes.host.has_network and config.network.enabled
    arguments = _json(request, "buildargs", dict[str, str | None]) or {}
    quota, period = integer(request, "cpuquota", 0), integer(request, "cpuperiod", 0) or 100_000
    fields = {
        "dockerfile": query.get("dockerfile") or "Dockerfile",
        "target": query.get("target", ""),
        "arguments": {name: value for name, value in arguments.items() if value is not None},
        "labels": _json(request, "labels", dict[str, str]) or {},
        "network": config.docker.network if online else "none",
        "no_cache": flag(request, "nocache"),
        "pull": flag(request, "pull"),
        "vcpus": -(-quota // period) if quota > 0 else None,
        "memory": -(-integer(request, "memory", 0) // MIB) * MIB or None,
    }
    try:
        return convert(fields, BuildRequest)
    except ValidationError as error:
        raise InvalidRequest(f"bad build option: {error}") from None


def _json(request: web.Request, name: str, kind: type[T]) -> T | None:
    text = request.query.get(name, "")
    return None if text in ("", "null") else decode(text.encode(errors="replace"), kind)
