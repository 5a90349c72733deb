"""Routes as typed functions. One signature gives the parsing, the checks and the OpenAPI entry.

`engine`, `fleet` and `request` are passed by name, `body` is the JSON body, a name in the path's braces comes
from there, and every other parameter comes from the query.
"""

import inspect
import re
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Literal, TypeVar, get_args, get_origin, get_type_hints

import msgspec
from aiohttp import web

from sandboxd.engine import Engine
from sandboxd.errors import InvalidRequest, LimitExceeded
from sandboxd.fleet import Fleet
from sandboxd.model.text import suggest
from sandboxd.model.units import MIB, format_size

Scope = Literal["open", "sandboxes", "admin"]
Handler = TypeVar("Handler", bound=Callable[..., Awaitable[Any]])

MAX_BODY = 64 * MIB
BYTES = "application/octet-stream"
#: Set only in a fleet.
FLEET = web.AppKey("fleet", Fleet)

_encoder = msgspec.json.Encoder()


@dataclass(frozen=True)
class Parameter:
    name: str
    type: Any
    required: bool

    @property
    def repeats(self) -> bool:
        return any(get_origin(kind) is list for kind in (self.type, *get_args(self.type)))


class Route:
    def __init__(
        self,
        method: str,
        path: str,
        scope: Scope,
        handler: Callable[..., Awaitable[Any]],
        takes: str | None,
        gives: str | None,
    ) -> None:
        self.method, self.path, self.scope, self.handler = method, path, scope, handler
        self.takes, self.gives = takes, gives
        hints = get_type_hints(handler, include_extras=True)
        parameters = inspect.signature(handler).parameters
        self.reply = hints["return"]
        self.body = hints.get("body")
        self.path_names = re.findall(r"{(\w+)}", path)
        self.query = {
            name: Parameter(name, hints[name], parameter.default is parameter.empty)
            for name, parameter in parameters.items()
            if name not in ("engine", "fleet", "request", "body", *self.path_names)
        }
        self._wants = [name for name in ("engine", "request") if name in parameters]
        self._wants_fleet = "fleet" in parameters
        self._decoder = msgspec.json.Decoder(self.body) if self.body else None

    async def serve(self, engine: Engine, request: web.Request) -> web.StreamResponse:
        given = {"engine": engine, "request": request}
        arguments: dict[str, object] = {name: given[name] for name in self._wants}
        arguments.update(request.match_info)
        if self._wants_fleet:
            arguments["fleet"] = request.app[FLEET]
        if self.query or request.query_string:
            arguments.update(self._read_query(request))
        if self._decoder:
            arguments["body"] = self._read_body(self._decoder, await read_bytes(request))
        reply = await self.handler(**arguments)
        if isinstance(reply, web.StreamResponse):
            return reply
        return web.Response(status=204) if reply is None else json_response(reply)

    def _read_query(self, request: web.Request) -> dict[str, object]:
        values = {}
        for name in request.query:
            # A mistyped filter that was ignored would widen what a call acts on.
            if name not in self.query:
                fix = suggest(name, self.query) if self.query else "this route takes none"
                raise InvalidRequest(f"unknown query parameter {name!r}", fix)
        for name, parameter in self.query.items():
            if name in request.query:
                text = request.query.getall(name) if parameter.repeats else request.query[name]
                try:
                    values[name] = msgspec.convert(text, parameter.type, strict=False)
                except (msgspec.ValidationError, UnicodeError) as error:
                    raise InvalidRequest(f"bad query parameter {name!r}: {error}") from None
            elif parameter.required:
                raise InvalidRequest(f"the query parameter {name!r} is missing")
        return values

    def _read_body(self, decoder: msgspec.json.Decoder[Any], data: bytes) -> object:
        try:
            return decoder.decode(data or b"{}")
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise InvalidRequest(
                f"bad request: {str(error)[:500]}", "/openapi.json has each field's range"
            ) from None


ROUTES: list[Route] = []


def route(
    method: str, path: str, scope: Scope = "sandboxes", *, takes: str | None = None, gives: str | None = None
) -> Callable[[Handler], Handler]:
    """`takes` and `gives` are the media types of bodies that the handler streams by itself."""

    def register(handler: Handler) -> Handler:
        ROUTES.append(Route(method, path, scope, handler, takes, gives))
        return handler

    return register


def json_response(data: object, status: int = 200) -> web.Response:
    return web.Response(body=_encoder.encode(data), status=status, content_type="application/json")


async def read_bytes(request: web.Request) -> bytes:
    try:
        if (request.content_length or 0) <= MAX_BODY:
            return await request.read()
    except web.HTTPRequestEntityTooLarge:
        pass
    raise LimitExceeded(f"the request is over {format_size(MAX_BODY)}", "send large data as a file")


async def in_one_piece(data: bytes) -> AsyncIterator[bytes]:
    yield data


def parse_labels(pairs: list[str]) -> dict[str, str]:
    """From the repeated query parameter `label=KEY=VALUE`."""
    labels: dict[str, str] = {}
    for pair in pairs:
        key, equals, value = pair.partition("=")
        if not (key and equals):
            raise InvalidRequest(f"{pair!r} is not a label", "write label=KEY=VALUE")
        if labels.setdefault(key, value) != value:
            raise InvalidRequest(f"the label {key!r} is given two values", "a sandbox must match every label")
    return labels
