"""What the handlers share: the route table, tokens, and E2B's forms of bodies, times and pages."""

import hashlib
import hmac
from collections.abc import Awaitable, Callable, Sequence
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Literal, TypeVar

import msgspec
from aiohttp import web

from sandboxd.api.routes import json_response, read_bytes
from sandboxd.config.schema import Tokens
from sandboxd.errors import InvalidRequest, SandboxdError

if TYPE_CHECKING:
    from sandboxd.api.e2b.front import E2bFront

T = TypeVar("T")
#: `envd` calls carry their sandbox's access token. An `open` handler checks its caller by itself.
Scope = Literal["sandboxes", "admin", "envd", "open"]
Handler = Callable[["E2bFront", web.Request], Awaitable[web.StreamResponse]]

#: The SDK gates its features on this. It is the last before file metadata, which we do not keep.
ENVD_VERSION = "0.6.1"
_PAGE = 100

ROUTES: list[tuple[str, str, Scope, Handler]] = []


class Refusal(Exception):
    """A failure whose HTTP status picks the SDK's exception."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(status, message)
        self.status = status
        self.message = message


def unsupported(what: str, instead: str = "") -> Refusal:
    return Refusal(501, f"{what} is unsupported by sandboxd" + (f"; {instead}" if instead else ""))


def route(method: str, *paths: str, scope: Scope = "sandboxes") -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        ROUTES.extend((method, path, scope, handler) for path in paths)
        return handler

    return register


def access_token(tokens: Tokens, sandbox_id: str) -> str | None:
    """Derived, so that it outlives a restart, and ends when the token behind it is changed."""
    if secret := tokens.sandboxes or tokens.admin:
        return hmac.new(secret.encode(), sandbox_id.encode(errors="replace"), hashlib.sha256).hexdigest()
    return None


def decode(data: bytes, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(data or b"{}", type=kind)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise InvalidRequest(f"bad request: {str(error)[:500]}") from None


async def read_body(request: web.Request, kind: type[T]) -> T:
    return decode(await read_bytes(request), kind)


def timestamp(moment: float) -> str:
    return datetime.fromtimestamp(moment, UTC).isoformat().replace("+00:00", "Z")


def page(
    request: web.Request, entries: Sequence[tuple[float, str, T]], *, newest_first: bool = True
) -> web.Response:
    """Entries are a time, an id and what to send. The cursor holds while entries come and go."""
    sign = -1 if newest_first else 1
    ordered = sorted(entries, key=lambda entry: (sign * entry[0], entry[1]))
    try:
        if (limit := int(request.query.get("limit", _PAGE))) < 1:
            raise ValueError
        if token := request.query.get("nextToken"):
            moment, _, name = token.partition("_")
            last = (sign * float(moment), name)
            ordered = [entry for entry in ordered if (sign * entry[0], entry[1]) > last]
    except ValueError:
        raise InvalidRequest("the limit or the next token is bad", "list again from the start") from None
    response = json_response([entry[2] for entry in ordered[:limit]])
    if len(ordered) > limit:
        response.headers["X-Next-Token"] = f"{ordered[limit - 1][0]!r}_{ordered[limit - 1][1]}"
    return response


def gone(error: SandboxdError) -> str:
    """The SDK looks for these words."""
    return f"the sandbox was not found ({type(error).__name__}: {error.message})"
