"""What the handlers share: the route table, and Docker's forms of bodies, queries and times."""

from collections.abc import Awaitable, Callable, Collection
from datetime import UTC, datetime
from typing import TypeVar

from aiohttp import web

from sandboxd.api.front import Endpoint, Locate, Wait
from sandboxd.api.intake import decode, read_json
from sandboxd.errors import InvalidRequest
from sandboxd.service import Sandboxes

T = TypeVar("T")
Handler = Callable[[Sandboxes, web.Request], Awaitable[web.StreamResponse]]

#: That of Docker 25, the oldest that every later CLI speaks.
API_VERSION = "1.44"
OLDEST_API_VERSION = "1.24"


def unsupported(what: str, instead: str) -> InvalidRequest:
    return InvalidRequest(f"sandboxd does not support {what}", instead)


class Routes(list[Endpoint]):
    def add(
        self, method: str, path: str, *, at: Locate | None = None, waits_for: Wait = "command"
    ) -> Callable[[Handler], Handler]:
        """`path` is without the API's version. In a fleet, `at` names the host that must serve the call."""

        def register(handler: Handler) -> Handler:
            self.append(Endpoint(method, path, "sandboxes", handler, at, waits_for))
            return handler

        return register


async def read_body(request: web.Request, kind: type[T]) -> T:
    return decode(await read_json(request), kind)


def flag(request: web.Request, name: str) -> bool:
    return request.query.get(name, "").strip().lower() not in ("", "0", "no", "false", "none")


def integer(request: web.Request, name: str, default: int) -> int:
    try:
        return int(request.query.get(name) or default)
    except ValueError:
        raise InvalidRequest(f"the parameter {name!r} is not a whole number") from None


def filters(request: web.Request, known: Collection[str]) -> dict[str, list[str]]:
    """The CLI sends each filter's values as the keys of an object, and docker-py as a list."""
    text = request.query.get("filters", "").encode(errors="replace")
    given = decode(text, dict[str, list[str] | dict[str, bool]])
    for name in given:
        if name not in known:
            raise InvalidRequest(f"invalid filter {name!r}", f"use one of: {', '.join(sorted(known))}")
    return {name: list(values) for name, values in given.items() if values}


def timestamp(moment: float | None) -> str:
    """None is Docker's "never"."""
    if moment is None:
        return "0001-01-01T00:00:00Z"
    return datetime.fromtimestamp(moment, UTC).strftime("%Y-%m-%dT%H:%M:%S.%f000Z")
