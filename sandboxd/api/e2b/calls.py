"""What the handlers share: the route table, tokens, and E2B's forms of bodies, times and pages."""

from collections.abc import Awaitable, Callable, Sequence
from datetime import UTC, datetime
from typing import TypeVar

from aiohttp import web

from sandboxd.api.auth import Scope, require
from sandboxd.api.bodies import json_response
from sandboxd.api.front import Endpoint, Locate, Wait
from sandboxd.api.intake import decode, read_json
from sandboxd.config.schema import Tokens
from sandboxd.errors import InvalidRequest, SandboxCrashed, SandboxdError, SandboxLost
from sandboxd.service import Host, OtherHost, Sandbox, Sandboxes

T = TypeVar("T")
Handler = Callable[[Sandboxes, web.Request], Awaitable[web.StreamResponse]]

#: The SDK gates its features on this.
ENVD_VERSION = "0.6.4"
_PAGE = 100


class Refusal(Exception):
    """A failure whose HTTP status picks the SDK's exception."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(status, message)
        self.status = status
        self.message = message


def unsupported(what: str, instead: str = "") -> Refusal:
    return Refusal(501, f"{what} is unsupported by sandboxd" + (f"; {instead}" if instead else ""))


def require_snapshots(host: Host) -> None:
    if not host.can_snapshot:
        raise unsupported(f"saving a sandbox of the {host.config.backend} backend", "use firecracker")


class Routes(list[Endpoint]):
    def add(
        self,
        method: str,
        *paths: str,
        scope: Scope = "sandboxes",
        at: Locate | None = None,
        waits_for: Wait = "command",
        in_any_worker: bool = False,
    ) -> Callable[[Handler], Handler]:
        """`envd`'s calls have the scope `own`. An `open` handler checks its caller by itself."""

        def register(handler: Handler) -> Handler:
            for path in paths:
                locate, sandbox_id = (
                    (_at_sandbox, sandbox_id_of) if scope == "own" or "{id}" in path else (at, None)
                )
                self.append(
                    Endpoint(method, path, scope, handler, locate, waits_for, sandbox_id, in_any_worker)
                )
            return handler

        return register


def sandbox_id_of(request: web.Request) -> str:
    return request.match_info.get("id") or request.headers.get("E2b-Sandbox-Id", "")


def sandbox_in_path(sandboxes: Sandboxes, request: web.Request) -> Sandbox:
    """To E2B's control calls, a sandbox that has crashed or is lost does not exist."""
    try:
        return sandboxes.sandbox(sandboxes.sandbox(request.match_info["id"]).info.id)
    except (SandboxCrashed, SandboxLost) as error:
        raise Refusal(404, gone(error)) from None


async def _at_sandbox(sandboxes: Sandboxes, request: web.Request) -> OtherHost | None:
    return await sandboxes.owner(sandbox_id_of(request))


def require_key(request: web.Request, scope: Scope, tokens: Tokens) -> None:
    key = request.headers.get("X-API-KEY", "")
    # Older SDKs insist on the prefix.
    given: dict[str, Scope] = {key: "admin", key.removeprefix("e2b_"): "admin"}
    require(tokens, scope, given, f"set E2B_API_KEY to the value of api.tokens.{scope}")


async def read_body(request: web.Request, kind: type[T]) -> T:
    return decode(await read_json(request), kind)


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
