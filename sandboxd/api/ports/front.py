"""Which sandbox and port a request is for, and whether it may go there.

A request names them in its path, in E2B's two headers, or with a name of `model.ports` as its Host or as
the user of its URL. No header that holds one of the daemon's tokens reaches the sandbox.
"""

import base64
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import astuple, dataclass

from aiohttp import web

from sandboxd.api.auth import Scope, matches, port_token, require, sandbox_token
from sandboxd.api.bodies import json_response
from sandboxd.api.front import Endpoint, Front
from sandboxd.api.ports.interpreter import INTERPRETER_PORT, Variables
from sandboxd.api.ports.server import GuestServer
from sandboxd.api.relay import relay
from sandboxd.background import as_error
from sandboxd.config.schema import Tokens
from sandboxd.errors import Conflict, InvalidRequest, SandboxNotFound
from sandboxd.model.fleet import NODE_HEADER
from sandboxd.model.ports import PORT_HEADER, PortName, parse_name
from sandboxd.model.status import ErrorBody
from sandboxd.service import OtherHost, Sandboxes

#: The server's own Authorization, where that header holds the daemon's.
_AUTHORIZATION = "Sandboxd-Authorization"
_TOKEN_HEADERS = ("X-Access-Token", "E2B-Traffic-Access-Token")
_WITHHELD = (
    "Authorization",
    _AUTHORIZATION,
    NODE_HEADER,
    "E2b-Sandbox-Id",
    "E2b-Sandbox-Port",
    _TOKEN_HEADERS[1],
)
# E2B's `envd`, whose calls the daemon serves itself.
_ENVD_PORT = "49983"
_DESTINATION = "sandboxd.destination"


@dataclass(frozen=True)
class _Destination:
    name: PortName
    #: The path and query for the server.
    target: str


class PortsFront(Front):
    def __init__(self) -> None:
        path = "/v1/sandboxes/{id}/ports/{port}/{rest:(?s:.*)}"
        self._endpoint = Endpoint("*", path, "own", _serve, _locate, "reader", _sandbox_id)

    def endpoints(self) -> Iterable[Endpoint]:
        return [self._endpoint]

    def claim(self, request: web.Request) -> Endpoint | None:
        headers = request.headers
        if NODE_HEADER in headers:  # another host has put the name in the path
            return None
        if (port := headers.get("E2b-Sandbox-Port")) is not None:
            name: PortName | None = PortName(port, headers.get("E2b-Sandbox-Id", ""), "")
        else:
            name = _name_in(headers.get("Authorization", "")) or parse_name(headers.get("Host", ""))
        if name is None or name.port == _ENVD_PORT:
            return None
        request[_DESTINATION] = _Destination(name, request.rel_url.raw_path_qs)
        return self._endpoint

    def authorise(self, request: web.Request, scope: Scope, tokens: Tokens) -> None:
        name = _destination(request).name
        scheme, _, rest = request.headers.get("Authorization", "").partition(" ")
        bearer = rest.strip() if scheme.lower() == "bearer" else ""
        given = [name.token, bearer, *(request.headers.get(header, "") for header in _TOKEN_HEADERS)]
        own = port_token(tokens, name.sandbox_id), sandbox_token(tokens, name.sandbox_id)
        if not any(matches(text, token) for text in given for token in own):
            require(tokens, "sandboxes", dict.fromkeys(given, "admin"), "send the sandbox's token")

    def target(self, request: web.Request) -> str:
        destination = _destination(request)
        name = destination.name
        return f"/v1/sandboxes/{name.sandbox_id}/ports/{_port(name)}{destination.target}"

    def credentials(self, request: web.Request, scope: Scope, tokens: Tokens) -> Mapping[str, str]:
        own = _server_authorization(request, _secrets(request, tokens))
        return {**super().credentials(request, scope, tokens), **({_AUTHORIZATION: own} if own else {})}

    async def refuse(self, request: web.Request, scope: Scope, error: Exception) -> web.StreamResponse:
        error = as_error(error)
        # A 404 would pass for the server's own.
        status = 502 if isinstance(error, SandboxNotFound | Conflict) else error.status
        return json_response(ErrorBody.of(error), status)


def _name_in(authorization: str) -> PortName | None:
    if authorization.startswith("Basic "):
        with suppress(ValueError):
            return parse_name(base64.b64decode(authorization.removeprefix("Basic ")).decode())
    return None


def _destination(request: web.Request) -> _Destination:
    if claimed := request.get(_DESTINATION):
        assert isinstance(claimed, _Destination)
        return claimed
    name = PortName(request.match_info["port"], request.match_info["id"], "")
    return _Destination(name, "/" + request.rel_url.raw_path_qs.split("/", 6)[-1])


def _secrets(request: web.Request, tokens: Tokens) -> list[str]:
    """Not the token for the ports: it is in a name's Host, and opens nothing that the sandbox lacks."""
    own = sandbox_token(tokens, _destination(request).name.sandbox_id)
    return [token for token in (own, *astuple(tokens)) if token]


def _server_authorization(request: web.Request, secrets: list[str]) -> str | None:
    given = request.headers.get(_AUTHORIZATION) or request.headers.get("Authorization", "")
    return None if _name_in(given) or any(secret in given for secret in secrets) else given


def _port(name: PortName) -> int:
    if not (name.port.isascii() and name.port.isdigit() and len(name.port) <= 5):
        raise InvalidRequest(f"{name.port!r} is not a port", "use 1 to 65535")
    return int(name.port)


def _sandbox_id(request: web.Request) -> str:
    return _destination(request).name.sandbox_id


async def _locate(sandboxes: Sandboxes, request: web.Request) -> OtherHost | None:
    return await sandboxes.owner(_sandbox_id(request))


async def _serve(sandboxes: Sandboxes, request: web.Request) -> web.StreamResponse:
    destination = _destination(request)
    port, secrets = _port(destination.name), _secrets(request, sandboxes.host.config.api.tokens)
    own = _server_authorization(request, secrets)
    telling = [name for name, text in request.headers.items() if any(it in text for it in secrets)]
    box = sandboxes.sandbox(destination.name.sandbox_id)
    await box.wake()
    if port == INTERPRETER_PORT:
        await box.state(Variables).hand_over()
    return await relay(
        request,
        GuestServer(box, port),
        destination.target,
        {"Authorization": own} if own else {},
        withheld=(*_WITHHELD, *telling),
        stamp={PORT_HEADER: str(port)},
    )
