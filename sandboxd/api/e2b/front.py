"""The routes together, with E2B's forms of tokens and failures."""

from collections.abc import Iterable, Mapping

from aiohttp import web

from sandboxd.api.auth import Scope, matches, sandbox_token
from sandboxd.api.bodies import json_response
from sandboxd.api.e2b import commands, connect, files, filesystem, sandboxes, snapshots, templates
from sandboxd.api.e2b.builds import Builds
from sandboxd.api.e2b.calls import Refusal, gone, require_key, sandbox_id_of, unsupported
from sandboxd.api.front import Endpoint, Front
from sandboxd.api.relay import relay
from sandboxd.api.siblings import Sibling
from sandboxd.background import as_error
from sandboxd.config.schema import Tokens
from sandboxd.errors import (
    FileError,
    LimitExceeded,
    NodeLost,
    NotFound,
    SandboxCrashed,
    SandboxdError,
    SandboxLost,
    SandboxNotFound,
    SandboxPaused,
    Unauthorized,
)
from sandboxd.model.text import sendable
from sandboxd.service import Sandboxes

_CONTROL_PATHS = ("sandboxes", "snapshots", "templates", "volumes", "secrets", "v2", "v3")
_ENVD_PATHS = ("process.Process", "filesystem.Filesystem")


class E2bFront(Front):
    def __init__(self) -> None:
        parts = (sandboxes, snapshots, templates, commands, files, filesystem)
        self._routes = [*(it for part in parts for it in part.routes), *templates.build_routes(Builds())]

    def endpoints(self) -> Iterable[Endpoint]:
        yield from self._routes
        for name in (*_CONTROL_PATHS, *_ENVD_PATHS):
            for path in (f"/{name}", f"/{name}/{{rest:.*}}"):
                yield Endpoint("*", path, "own" if name in _ENVD_PATHS else "sandboxes", _unknown)

    def authorise(self, request: web.Request, scope: Scope, tokens: Tokens) -> None:
        if scope != "own":
            require_key(request, scope, tokens)
        elif "signature" in request.query:
            raise unsupported("a signed URL", "use files.read and files.write")
        elif not matches(
            request.headers.get("X-Access-Token", ""), sandbox_token(tokens, sandbox_id_of(request))
        ):
            raise Unauthorized("the sandbox's access token is wrong", "connect to it again")

    async def pass_on(self, request: web.Request, sibling: Sibling) -> web.StreamResponse:
        scheme = {"X-Forwarded-Proto": "https"} if request.secure else {}
        return await relay(request, sibling, request.rel_url.raw_path_qs, scheme)

    def credentials(self, request: web.Request, scope: Scope, tokens: Tokens) -> Mapping[str, str]:
        if scope == "own":  # its Authorization header names the guest's user
            token = sandbox_token(tokens, sandbox_id_of(request)) or ""
            return {"X-Access-Token": token, "Authorization": request.headers.get("Authorization", "")}
        scheme = request.headers.get("X-Forwarded-Proto", request.scheme)
        return {"X-API-KEY": tokens.admin or "", "X-Forwarded-Proto": scheme}

    async def refuse(self, request: web.Request, scope: Scope, error: Exception) -> web.StreamResponse:
        refusal = error if isinstance(error, Refusal) else _as_refusal(as_error(error), scope, request)
        if request.path.split("/")[1] in _ENVD_PATHS:
            return await connect.fail(request, refusal.status, sendable(refusal.message))
        return json_response({"code": refusal.status, "message": sendable(refusal.message)}, refusal.status)


def _as_refusal(error: SandboxdError, scope: Scope, request: web.Request) -> Refusal:
    if "id" in request.match_info and isinstance(error, NodeLost):
        return Refusal(404, gone(error))
    if scope == "own" and isinstance(error, SandboxNotFound | SandboxPaused | SandboxCrashed | SandboxLost):
        return Refusal(502, gone(error))
    if isinstance(error, FileError) and not isinstance(error, NotFound):
        return Refusal(507 if "no space left" in error.message else 400, str(error))
    if scope == "own" and isinstance(error, LimitExceeded):
        return Refusal(429, str(error))
    # To the SDK, 409 means that there was nothing left to do.
    return Refusal(400 if error.status == 409 else error.status, str(error))


async def _unknown(_: Sandboxes, request: web.Request) -> web.StreamResponse:
    raise unsupported(f"the E2B call {request.method} {request.path}")
