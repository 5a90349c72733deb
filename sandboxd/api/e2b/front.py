"""Who may call what, and how failures are told."""

import hmac
from functools import partial
from importlib import import_module
from weakref import WeakKeyDictionary

from aiohttp import web
from aiohttp.http import HttpProcessingError

from sandboxd.api.e2b import connect
from sandboxd.api.e2b.builds import Builds
from sandboxd.api.e2b.calls import ROUTES, Handler, Refusal, Scope, access_token, gone, unsupported
from sandboxd.api.e2b.owners import pass_on
from sandboxd.api.e2b.processes import Processes
from sandboxd.api.relay import fleet_for
from sandboxd.api.routes import json_response
from sandboxd.background import as_error
from sandboxd.engine import Engine
from sandboxd.engine.leases.lease import Lease
from sandboxd.errors import (
    FileError,
    LimitExceeded,
    NotFound,
    SandboxCrashed,
    SandboxLost,
    SandboxNotFound,
    SandboxPaused,
)

#: Importing each registers its routes.
_MODULES = ("sandboxes", "branching", "templates", "commands", "files", "filesystem")
_CONTROL_PATHS = ("sandboxes", "snapshots", "templates", "volumes", "secrets", "v2", "v3")
_ENVD_PATHS = ("process.Process", "filesystem.Filesystem")
_TRUSTED = web.AppKey("trusted", bool)


class E2bFront:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.builds = Builds()
        self._processes: WeakKeyDictionary[Lease, Processes] = WeakKeyDictionary()

    def add_routes(self, app: web.Application, *, trusted: bool) -> None:
        app[_TRUSTED] = trusted
        for module in _MODULES:
            import_module(f"{__package__}.{module}")
        rest: list[tuple[str, str, Scope, Handler]] = [
            ("*", path, "envd" if name in _ENVD_PATHS else "sandboxes", _unknown)
            for name in (*_CONTROL_PATHS, *_ENVD_PATHS)
            for path in (f"/{name}", f"/{name}/{{rest:.*}}")
        ]
        for method, path, scope, handler in (*ROUTES, *rest):
            app.router.add_route(method, path, partial(self._handle, scope, handler))

    def lease(self, request: web.Request) -> Lease:
        """Of a call to `envd`."""
        return self.engine.leases.find(request.headers.get("E2b-Sandbox-Id", ""))

    def processes(self, lease: Lease) -> Processes:
        if lease not in self._processes:
            self._processes[lease] = Processes(lease)
        return self._processes[lease]

    def require(self, request: web.Request, scope: Scope) -> None:
        if scope == "open" or request.app[_TRUSTED]:
            return
        tokens = self.engine.config.api.tokens
        if scope == "envd":
            if "signature" in request.query:
                raise unsupported("a signed URL", "use files.read and files.write")
            wanted = access_token(tokens, request.headers.get("E2b-Sandbox-Id", ""))
            if not _matches(request.headers.get("X-Access-Token", ""), wanted):
                raise Refusal(401, "the sandbox's access token is wrong; connect to it again")
            return
        key = request.headers.get("X-API-KEY", "")
        # Older SDKs insist on the prefix.
        keys = (key, key.removeprefix("e2b_"))
        if any(_matches(given, tokens.admin) for given in keys):
            return
        if not any(_matches(given, tokens.sandboxes) for given in keys):
            raise Refusal(401, "set E2B_API_KEY to the value of api.tokens.sandboxes")
        if scope == "admin":
            raise Refusal(403, "changing templates needs E2B_API_KEY to be the value of api.tokens.admin")

    async def _handle(self, scope: Scope, handler: Handler, request: web.Request) -> web.StreamResponse:
        try:
            self.require(request, scope)
            fleet = fleet_for(request)
            if fleet and (response := await pass_on(self, fleet, scope, request)) is not None:
                return response
            return await handler(self, request)
        except Exception as error:
            refusal = _as_refusal(error, scope)
        message = refusal.message.encode(errors="backslashreplace").decode()
        if request.path.split("/")[1] in _ENVD_PATHS:
            return await connect.fail(request, refusal.status, message)
        return json_response({"code": refusal.status, "message": message}, refusal.status)


def _matches(given: str, token: str | None) -> bool:
    return bool(token) and hmac.compare_digest(given.encode(errors="replace"), (token or "").encode())


def _as_refusal(failure: Exception, scope: Scope) -> Refusal:
    if isinstance(failure, Refusal):
        return failure
    if isinstance(failure, HttpProcessingError | web.RequestPayloadError):
        return Refusal(400, "the request's body is broken")
    error = as_error(failure)
    if scope == "envd" and isinstance(error, SandboxNotFound | SandboxPaused | SandboxCrashed | SandboxLost):
        return Refusal(502, gone(error))
    if isinstance(error, FileError) and not isinstance(error, NotFound):
        return Refusal(507 if "no space left" in error.message else 400, str(error))
    if scope == "envd" and isinstance(error, LimitExceeded):
        return Refusal(429, str(error))
    # To the SDK, 409 means that there was nothing left to do.
    return Refusal(400 if error.status == 409 else error.status, str(error))


async def _unknown(front: E2bFront, request: web.Request) -> web.StreamResponse:
    raise unsupported(f"the E2B call {request.method} {request.path}")
