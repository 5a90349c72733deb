"""The routes together, with bearer tokens and typed errors."""

from collections.abc import Iterable
from functools import cache
from typing import Any

from aiohttp import web

from sandboxd.api.auth import Scope, require
from sandboxd.api.bodies import json_response
from sandboxd.api.front import Endpoint, Front
from sandboxd.api.v1 import admin, builds, commands, diagnosis, ports, sandboxes, snapshots, templates
from sandboxd.api.v1.openapi import describe_api
from sandboxd.api.v1.routes import Route, Routes, at_sandbox, sandbox_id_of
from sandboxd.background import as_error
from sandboxd.config.schema import Tokens
from sandboxd.errors import HostOverloaded, NotFound, Unauthorized
from sandboxd.model.status import ErrorBody

routes = Routes(
    it
    for part in (sandboxes, commands, ports, snapshots, templates, builds, admin, diagnosis)
    for it in part.routes
)


@routes.add("GET", "/openapi.json", gives="application/json")
async def openapi() -> web.Response:
    """Describe this API."""
    return json_response(_description())


@cache
def _description() -> dict[str, Any]:
    return describe_api(routes)


async def _unknown(_: object, request: web.Request) -> web.StreamResponse:
    raise NotFound(f"there is no route {request.method} {request.path!r}", "see /openapi.json")


class V1Front(Front):
    def __init__(self, more: Iterable[Route] = ()) -> None:
        """`more` routes are served, but not described."""
        self._routes = [*routes, *more]

    def endpoints(self) -> Iterable[Endpoint]:
        for it in self._routes:
            sandbox_id = sandbox_id_of if it.locate is at_sandbox and not it.in_any_worker else None
            yield Endpoint(
                it.method, it.path, it.scope, it.serve, it.locate, it.waits_for, sandbox_id, it.in_any_worker
            )
        yield Endpoint("*", "/{rest:(?s:.*)}", "open", _unknown)

    def authorise(self, request: web.Request, scope: Scope, tokens: Tokens) -> None:
        scheme, _, token = request.headers.get("Authorization", "").partition(" ")
        hint = "set SANDBOXD_TOKEN" + (" to api.tokens.admin" if scope == "admin" else "")
        require(tokens, scope, {token.strip(): "admin"} if scheme.lower() == "bearer" else {}, hint)

    async def refuse(self, request: web.Request, scope: Scope, error: Exception) -> web.StreamResponse:
        error = as_error(error)
        response = json_response(ErrorBody.of(error), error.status)
        if isinstance(error, HostOverloaded):
            response.headers["Retry-After"] = "1"
        elif isinstance(error, Unauthorized):
            response.headers["WWW-Authenticate"] = "Bearer"
        return response
