"""Routes as typed functions. One signature gives the parsing, the checks and the OpenAPI entry.

The names in `_GIVEN` are passed as they are. `body` is the JSON body, a name in the path's braces comes from
there, and every other parameter comes from the query. `query` is a struct of several such parameters.
A route that gives an `ExecResult` takes a `sink` for its output.
"""

import inspect
import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, TypeVar, get_args, get_origin, get_type_hints

import msgspec
from aiohttp import web

from sandboxd.api.auth import Scope
from sandboxd.api.bodies import json_response
from sandboxd.api.front import Locate, Wait
from sandboxd.api.intake import MOST_VALUES, decode, read_json
from sandboxd.api.replies import output_response
from sandboxd.errors import InvalidRequest
from sandboxd.model.cases import CasesResult
from sandboxd.model.command import ExecResult, Output
from sandboxd.model.template import ImportRequest
from sandboxd.model.text import suggest
from sandboxd.service import OtherHost, Sandboxes

Handler = TypeVar("Handler", bound=Callable[..., Awaitable[Any]])

_RANGES = "/openapi.json has each field's range"
# An import holds up to 10,000 recipes.
_IMPORT_FACTOR = 16
_GIVEN: dict[str, Callable[[Sandboxes, web.Request], object]] = {
    "sandboxes": lambda sandboxes, _: sandboxes,
    "templates": lambda sandboxes, _: sandboxes.templates,
    "host": lambda sandboxes, _: sandboxes.host,
    "box": lambda sandboxes, request: sandboxes.sandbox(request.match_info["id"]),
    "request": lambda _, request: request,
}


@dataclass(frozen=True)
class Parameter:
    name: str
    type: Any
    required: bool

    @property
    def repeats(self) -> bool:
        return any(get_origin(kind) is list for kind in (self.type, *get_args(self.type)))


@dataclass
class Route:
    method: str
    path: str
    scope: Scope
    handler: Callable[..., Awaitable[Any]]
    locate: Locate | None
    waits_for: Wait
    takes: str | None
    gives: str | None
    in_any_worker: bool

    def __post_init__(self) -> None:
        hints = get_type_hints(self.handler, include_extras=True)
        parameters = inspect.signature(self.handler).parameters
        self.reply = hints["return"]
        self.body = hints.get("body")
        self._most_values = MOST_VALUES * (_IMPORT_FACTOR if self.body is ImportRequest else 1)
        self.path_names = re.findall(r"{(\w+)}", self.path)
        self.query = {
            name: Parameter(name, hints[name], parameter.default is parameter.empty)
            for name, parameter in parameters.items()
            if name not in (*_GIVEN, "body", "query", "sink", *self.path_names)
        }
        self._group = hints.get("query")
        self._grouped = get_type_hints(self._group) if self._group else {}
        self.query |= {name: Parameter(name, kind, False) for name, kind in self._grouped.items()}
        self._wants = [name for name in parameters if name in _GIVEN or name in self.path_names]

    async def serve(self, sandboxes: Sandboxes, request: web.Request) -> web.StreamResponse:
        arguments = self._read_query(request) if self.query or request.query_string else {}
        if self._group:
            arguments["query"] = self._group(**{it: arguments.pop(it, None) for it in self._grouped})
        if self.body:
            arguments["body"] = decode(await read_json(request, self._most_values), self.body, _RANGES)
        for name in self._wants:
            arguments[name] = _GIVEN[name](sandboxes, request) if name in _GIVEN else request.match_info[name]
        if self.reply is ExecResult:
            return await output_response(request, lambda sink: self.handler(**arguments, sink=sink))
        if self.reply in (Output, CasesResult):
            return await output_response(request, lambda _: self.handler(**arguments))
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


class Routes(list[Route]):
    def add(
        self,
        method: str,
        path: str,
        scope: Scope = "sandboxes",
        *,
        at: Locate | None = None,
        waits_for: Wait = "command",
        takes: str | None = None,
        gives: str | None = None,
        in_any_worker: bool = False,
    ) -> Callable[[Handler], Handler]:
        """`takes` and `gives` are the media types of bodies that the handler streams by itself."""

        def register(handler: Handler) -> Handler:
            locate = at_sandbox if path.startswith("/v1/sandboxes/{id}") else at
            self.append(Route(method, path, scope, handler, locate, waits_for, takes, gives, in_any_worker))
            return handler

        return register


def sandbox_id_of(request: web.Request) -> str:
    return request.match_info.get("id") or request.query.get("sandbox", "")


async def at_sandbox(sandboxes: Sandboxes, request: web.Request) -> OtherHost | None:
    return await sandboxes.owner(sandbox_id_of(request))
