"""New images: `build` from a Dockerfile, and `commit` of a container."""

from typing import TypeVar

from aiohttp import web
from msgspec import ValidationError, convert

from sandboxd.api.docker.calls import Routes, flag, integer, unsupported
from sandboxd.api.docker.images import new_name
from sandboxd.api.docker.messages import Messages
from sandboxd.api.intake import decode
from sandboxd.errors import InvalidRequest, SandboxdError
from sandboxd.model.image import BuildRequest, check_platform
from sandboxd.model.reference import parse_reference
from sandboxd.model.units import KIB, MIB
from sandboxd.service import Sandboxes

T = TypeVar("T")

routes = Routes()
_CLASSIC = "set DOCKER_BUILDKIT=0, and use `docker build`; heredocs and COPY --chmod work there too"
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
    raise unsupported("BuildKit's protocol", _CLASSIC)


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


def _request(sandboxes: Sandboxes, request: web.Request) -> BuildRequest:
    query, config = request.query, sandboxes.host.config
    if query.get("version", "1") not in ("", "1"):
        raise unsupported("BuildKit's protocol", _CLASSIC)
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
