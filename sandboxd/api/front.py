"""What a front is: its routes, and how its wire format carries tokens and failures."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Literal

from aiohttp import web

from sandboxd.api.auth import Scope
from sandboxd.api.relay import relay
from sandboxd.api.siblings import Sibling
from sandboxd.background import Background
from sandboxd.config.schema import Tokens
from sandboxd.service import OtherHost, Sandboxes

Locate = Callable[[Sandboxes, web.Request], Awaitable[OtherHost | None]]
#: Room for new sandboxes, the end of a command, or a command's reading of its stdin.
Wait = Literal["room", "command", "reader"]
#: Set for the Unix socket, whose file mode has done the checking.
TRUSTED = web.AppKey("trusted", bool)
#: For a front's own tasks, which end with the listener.
WORK = web.AppKey("work", Background)


@dataclass(frozen=True)
class Endpoint:
    method: str
    path: str
    scope: Scope
    serve: Callable[[Sandboxes, web.Request], Awaitable[web.StreamResponse]]
    #: For a call about one sandbox or one build. The request is served on the host that has it.
    locate: Locate | None = None
    #: What a call with `locate` may wait for. Any other call may wait for room.
    waits_for: Wait = "command"
    #: For a call about one sandbox. The request is served by the worker that has it.
    sandbox_id: Callable[[web.Request], str] | None = None
    #: Otherwise the main process serves a call, unless this is set.
    in_any_worker: bool = False


class Front(ABC):
    #: Requests under way that a stopping daemon must still answer.
    unanswered = 0

    @abstractmethod
    def endpoints(self) -> Iterable[Endpoint]: ...

    def claim(self, request: web.Request) -> Endpoint | None:
        """The endpoint for a request that is this front's by its headers, whatever its path."""
        return None

    @abstractmethod
    def authorise(self, request: web.Request, scope: Scope, tokens: Tokens) -> None:
        """Raises Unauthorized or Forbidden."""

    @abstractmethod
    async def refuse(self, request: web.Request, scope: Scope, error: Exception) -> web.StreamResponse: ...

    def prepare(self, app: web.Application) -> None:  # noqa: B027
        """Give a listener's application what the handlers share."""

    async def pass_on(self, request: web.Request, sibling: Sibling) -> web.StreamResponse:
        """To another process of this daemon."""
        return await relay(request, sibling, request.rel_url.raw_path_qs, {})

    def target(self, request: web.Request) -> str:
        """The path and query of this request at another host."""
        return request.rel_url.raw_path_qs

    def credentials(self, request: web.Request, scope: Scope, tokens: Tokens) -> Mapping[str, str]:
        """The headers that authorise this request at another host."""
        return {"Authorization": f"Bearer {tokens.admin}"}
