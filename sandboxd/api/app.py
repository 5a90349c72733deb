"""The aiohttp application: who may call what, and how failures are told."""

import hmac
from collections.abc import Awaitable, Callable
from importlib import import_module

from aiohttp import web
from aiohttp.http import HttpProcessingError

from sandboxd.api.across import in_fleet
from sandboxd.api.fronts import Fronts
from sandboxd.api.peer import PEER_ROUTES
from sandboxd.api.relay import refuse_misdirected
from sandboxd.api.routes import FLEET, MAX_BODY, ROUTES, Route, Scope, json_response
from sandboxd.background import as_error
from sandboxd.config.schema import Tokens
from sandboxd.engine import Engine
from sandboxd.errors import Forbidden, HostOverloaded, InvalidRequest, NotFound, SandboxdError, Unauthorized
from sandboxd.fleet import Fleet
from sandboxd.model.status import ErrorBody

#: Importing each registers its routes.
MODULES = (
    "sandboxes",
    "commands",
    "one_shot",
    "branching",
    "templates",
    "admin",
    "recording",
    "diagnosis",
    "fleet",
    "metrics",
    "openapi",
)

_Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]


def make_app(engine: Engine, fronts: Fronts, fleet: Fleet | None, *, trusted: bool) -> web.Application:
    """A `trusted` listener is the Unix socket, whose file mode has done the checking."""
    for module in MODULES:
        import_module(f"{__package__}.{module}")

    def handler(entry: Route) -> _Handler:
        serve = in_fleet(fleet, entry) if fleet else entry.serve

        async def handle(request: web.Request) -> web.StreamResponse:
            try:
                if not trusted:
                    authorise(request.headers.get("Authorization", ""), entry.scope, engine.config.api.tokens)
                return await serve(engine, request)
            except (HttpProcessingError, web.RequestPayloadError):
                return error_response(InvalidRequest("the request's body is broken"))
            except Exception as error:
                return error_response(as_error(error))

        return handle

    async def unknown(request: web.Request) -> web.StreamResponse:
        return error_response(
            NotFound(f"there is no route {request.method} {request.path!r}", "see /openapi.json")
        )

    app = web.Application(client_max_size=MAX_BODY)
    if fleet:
        app[FLEET] = fleet
        app.middlewares.append(refuse_misdirected)
    for entry in ROUTES + (PEER_ROUTES if fleet else []):
        app.router.add_route(entry.method, entry.path, handler(entry))
    fronts.add_routes(app, trusted=trusted)
    app.router.add_route("*", "/{rest:(?s:.*)}", unknown)
    return app


def authorise(header: str, scope: Scope, tokens: Tokens) -> None:
    if scope == "open":
        return
    scheme, _, token = header.partition(" ")
    given = token.strip().encode(errors="replace") if scheme.lower() == "bearer" else b""
    if tokens.admin and hmac.compare_digest(given, tokens.admin.encode()):
        return
    if not (tokens.sandboxes and hmac.compare_digest(given, tokens.sandboxes.encode())):
        raise Unauthorized("the token is wrong" if given else "a token is required", "set SANDBOXD_TOKEN")
    if scope == "admin":
        raise Forbidden("this call needs the admin token", "set SANDBOXD_TOKEN to api.tokens.admin")


def error_response(error: SandboxdError) -> web.Response:
    # A message may quote a URL's undecodable bytes.
    message = error.message.encode(errors="backslashreplace").decode()
    body = ErrorBody(code=error.code, message=message, hint=error.hint, retryable=error.retryable)
    response = json_response(body, error.status)
    if isinstance(error, HostOverloaded):
        response.headers["Retry-After"] = "1"
    elif isinstance(error, Unauthorized):
        response.headers["WWW-Authenticate"] = "Bearer"
    return response
