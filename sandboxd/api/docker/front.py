"""The routes together, with Docker's forms of versions, credentials and failures."""

import re
from collections.abc import Iterable
from dataclasses import replace
from functools import partial

from aiohttp import web

from sandboxd.api.auth import Scope, matches
from sandboxd.api.bodies import json_response
from sandboxd.api.docker import (
    archives,
    build,
    create,
    describe,
    exec_routes,
    hijack,
    images,
    lifecycle,
    output,
    system,
)
from sandboxd.api.docker.calls import API_VERSION, OLDEST_API_VERSION, Handler, unsupported
from sandboxd.api.docker.peers import PREFIX
from sandboxd.api.docker.table import CONTAINERS, Containers
from sandboxd.api.front import Endpoint, Front
from sandboxd.api.intake import read_bytes
from sandboxd.api.siblings import Sibling
from sandboxd.background import as_error
from sandboxd.config.schema import Tokens
from sandboxd.errors import InvalidRequest, NotFound, Unauthorized
from sandboxd.model.text import sendable
from sandboxd.service import Sandboxes

_ROUTES = [
    *system.routes,
    *images.routes,
    *build.routes,
    *create.routes,
    *describe.routes,
    *lifecycle.routes,
    *output.routes,
    *exec_routes.routes,
    *archives.routes,
]
_TAKES_OVER = re.compile(r"/(containers/[^/]+/attach|exec/[^/]+/start)$")
_VERSION = r"/{version:(?:v[0-9]{1,4}\.[0-9]{1,4}/)?}"


class DockerFront(Front):
    """On a socket of its own, or on the `shared` listeners under /docker/TOKEN.

    A path in DOCKER_HOST is the one credential that both clients send with no other set-up.
    """

    def __init__(self, containers: Containers, *, shared: bool) -> None:
        self._containers = containers
        self._prefix = "/docker/{token}" if shared else ""

    def endpoints(self) -> Iterable[Endpoint]:
        for route in (*_ROUTES, Endpoint("*", "/{rest:.*}", "sandboxes", _unknown)):
            if route.scope == "admin" and not self._prefix:  # only other hosts call these
                continue
            path = self._prefix + _VERSION + route.path.removeprefix("/")
            yield replace(route, path=path, serve=partial(_in_known_version, route.serve))

    def prepare(self, app: web.Application) -> None:
        app[CONTAINERS] = self._containers

    def authorise(self, request: web.Request, scope: Scope, tokens: Tokens) -> None:
        bearer = request.headers.get("Authorization", "").removeprefix("Bearer ")
        from_peer = matches(bearer, tokens.admin) or matches(bearer, tokens.other_admin)
        if not (from_peer or (scope != "admin" and matches(request.match_info["token"], tokens.docker))):
            raise Unauthorized(
                "the token is wrong",
                "set DOCKER_HOST to tcp://HOST:PORT/docker/TOKEN, with the value of api.tokens.docker",
            )

    async def pass_on(self, request: web.Request, sibling: Sibling) -> web.StreamResponse:
        if request.method == "POST" and _TAKES_OVER.search(request.path) and not hijack.is_relayed(request):
            return await hijack.tunnel(request, await read_bytes(request), sibling)
        return await super().pass_on(request, sibling)

    def target(self, request: web.Request) -> str:
        path = request.rel_url.raw_path_qs
        return f"{PREFIX}/" + path.split("/", self._prefix.count("/") + 1)[-1]

    async def refuse(self, request: web.Request, scope: Scope, error: Exception) -> web.StreamResponse:
        failure = as_error(error)
        return json_response({"message": sendable(str(failure))}, failure.status)


async def _in_known_version(serve: Handler, sandboxes: Sandboxes, request: web.Request) -> web.StreamResponse:
    asked = request.match_info["version"].strip("v/") or API_VERSION
    if not _numbers(OLDEST_API_VERSION) <= _numbers(asked) <= _numbers(API_VERSION):
        raise InvalidRequest(
            f"client version {asked} is not between {OLDEST_API_VERSION} and {API_VERSION}",
            "unset DOCKER_API_VERSION, and the client picks one",
        )
    return await serve(sandboxes, request)


def _numbers(version: str) -> list[int]:
    return [int(part) for part in version.split(".")]


async def _unknown(_: Sandboxes, request: web.Request) -> web.StreamResponse:
    call = f"{request.method} /{request.match_info['rest']}"
    refusal = unsupported(f"the Docker call {call}", "docs/docker.md lists those that it does")
    # `docker inspect` goes through every kind of object, for as long as it gets 404.
    if re.match("GET /(networks|volumes|plugins|services|tasks|nodes|secrets|configs)/", call):
        raise NotFound(refusal.message, refusal.hint)
    raise refusal
