"""In a fleet, a program runs on any host, and on another if that one fails it."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

import msgspec

from sandboxd.client.calls import error_in, target
from sandboxd.config.languages import all_languages
from sandboxd.engine.engine import Engine
from sandboxd.engine.programs.queue import restarting
from sandboxd.errors import FileError, HostOverloaded, InvalidRequest, LimitExceeded, SandboxdError
from sandboxd.fleet.load import Load
from sandboxd.fleet.peer import Peer
from sandboxd.fleet.peers import Peers
from sandboxd.fleet.placement import choose_for_program
from sandboxd.fleet.recipe_sync import RecipeSync
from sandboxd.model.fleet import WAITED_HEADER
from sandboxd.model.program import TRY_AGAIN, ProgramResult
from sandboxd.service import Submission

# With less time left, a host's 504 is its last word, and it keeps the run for the caller's next try.
_LEAST_TIME = 1.0
# Within the time for which a stopping daemon still answers.
_STOPPING_SECONDS = 2.0
_REFUSALS = {kind.status: kind for kind in (InvalidRequest, FileError, LimitExceeded)}


def short_key(key: str) -> str:
    return key[:16]


@dataclass(eq=False)
class Programs:
    _engine: Engine
    _peers: Peers
    _load: Load
    _recipes: RecipeSync
    _joined: Callable[[], Awaitable[None]]

    def __post_init__(self) -> None:
        self._under_way: set[asyncio.Timeout] = set()

    def stop(self) -> None:
        end = asyncio.get_running_loop().time() + _STOPPING_SECONDS
        for scope in self._under_way:
            if not scope.expired():
                scope.reschedule(min(end, scope.when() or end))

    async def run_here(self, submission: Submission) -> ProgramResult:
        if template := self._template(submission):
            await self._recipes.install(template)
        return await self._engine.run_program(submission)

    async def run(self, submission: Submission) -> ProgramResult:
        if self._engine.programs.stopping or not (template := self._template(submission)):
            return await self._engine.run_program(submission)  # which says why it cannot run
        loop, tried, cause = asyncio.get_running_loop(), set[str](), "no host of the fleet has answered"
        scope = asyncio.timeout_at(submission.deadline + _LEAST_TIME)
        try:
            async with scope:
                self._under_way.add(scope)
                await self._joined()
                while host := self._next(template, submission.key, tried):
                    tried.add(host)
                    try:
                        peer = self._peers.named(host)
                        return await (_run_on(peer, submission) if peer else self.run_here(submission))
                    except SandboxdError as error:
                        if error.status < 500:
                            raise
                        cause = error.message
                    if submission.deadline - loop.time() < _LEAST_TIME:
                        break
        except TimeoutError:
            if not scope.expired():
                raise
        finally:
            self._under_way.discard(scope)
        raise restarting() if self._engine.programs.stopping else HostOverloaded(cause)

    def _template(self, submission: Submission) -> str | None:
        language = all_languages(self._engine.host.config.run_code.languages).get(submission.program.language)
        return language.template if language else None

    def _next(self, template: str, key: str, tried: set[str]) -> str | None:
        """First the host that has kept a run of this request."""
        keepers = {peer.name for peer in self._peers.up() if short_key(key) in peer.report.parked}
        if key in self._engine.programs.kept:
            keepers.add(self._peers.name)
        if hosts := [host for host in self._load.candidates(template) if host.name not in tried]:
            keeper = next((host.name for host in hosts if host.name in keepers), None)
            return keeper or choose_for_program(hosts, secrets.token_hex(8))
        return None if self._peers.name in tried else self._peers.name


async def _run_on(peer: Peer, submission: Submission) -> ProgramResult:
    headers = {WAITED_HEADER: f"{asyncio.get_running_loop().time() - submission.arrived:.3f}"}
    path, body = target("/run_code", submission.labels), msgspec.json.encode(submission.program)
    async with peer.exchange("POST", path, headers, body, patient=False) as reply:
        data = await reply.read()
    try:
        result = msgspec.json.decode(data, type=ProgramResult)
    except msgspec.DecodeError:
        raise error_in(reply.status, data) from None
    if reply.status != 200:
        raise _REFUSALS.get(reply.status, HostOverloaded)(result.message.removeprefix(TRY_AGAIN))
    return result
