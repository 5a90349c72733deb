"""In a fleet, a program runs on any host, and on another if that one fails it."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

import msgspec

from sandboxd.client.calls import Call, error_in, target
from sandboxd.config.languages import Language, find_language
from sandboxd.engine.engine import Engine
from sandboxd.engine.programs.queue import restarting
from sandboxd.errors import FileError, HostOverloaded, InvalidRequest, LimitExceeded, NotFound, SandboxdError
from sandboxd.fleet.load import Load
from sandboxd.fleet.peer import Peer
from sandboxd.fleet.peers import Peers
from sandboxd.fleet.placement import Wish, choose_for_program
from sandboxd.fleet.recipe_sync import RecipeSync
from sandboxd.model.cases import CasesRequest, CasesResult
from sandboxd.model.fleet import WAITED_HEADER
from sandboxd.model.program import RUN_CODE_TEMPLATE, TRY_AGAIN, ProgramResult, Source
from sandboxd.service import Submission

# With less time left, a host's 504 is its last word, and it keeps the run for the caller's next try.
_LEAST_TIME = 1.0
# Within the time for which a stopping daemon still answers.
_STOPPING_SECONDS = 2.0
# A fault may be the program's own, and must not be tried on the whole fleet.
_MOST_HOSTS = 3
_REFUSALS = {kind.status: kind for kind in (InvalidRequest, NotFound, FileError, LimitExceeded)}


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
        await self._install(submission.program.language)
        return await self._engine.run_program(submission)

    async def run(self, submission: Submission) -> ProgramResult:
        if self._engine.programs.stopping or not (language := self._language(submission.program.language)):
            return await self._engine.run_program(submission)  # which says why it cannot run
        loop, tried, cause = asyncio.get_running_loop(), set[str](), "no host of the fleet has answered"
        scope = asyncio.timeout_at(submission.deadline + _LEAST_TIME)
        try:
            async with scope:
                self._under_way.add(scope)
                await self._joined()
                while host := self._next(language, submission.source, submission.key, tried):
                    tried.add(host)
                    try:
                        peer = self._peers.named(host)
                        return await (_run_on(peer, submission) if peer else self.run_here(submission))
                    except SandboxdError as error:
                        if error.origin != "host":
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

    async def run_cases_here(self, request: CasesRequest) -> CasesResult:
        await self._install(request.language)
        return await self._engine.run_cases(request)

    async def run_cases(self, request: CasesRequest) -> CasesResult:
        """All on one host. They have no network, so another host can run them again."""
        await self._joined()
        language, source, tried = self._language(request.language), request.source(), set[str]()
        while language and len(tried) < _MOST_HOSTS:
            if (peer := self._peers.named(self._next(language, source, "", tried) or "")) is None:
                break
            tried.add(peer.name)
            try:
                return await peer.send(Call("POST", "/v1/cases", CasesResult, msgspec.json.encode(request)))
            except SandboxdError as error:
                # A host of the first release has no such route.
                if error.origin != "host" and not isinstance(error, NotFound):
                    raise
        return await self.run_cases_here(request)

    def _language(self, name: str) -> Language | None:
        return find_language(
            name, self._engine.host.config.run_code.languages, self._engine.catalog.is_stored
        )

    async def _install(self, name: str) -> None:
        await self._recipes.install(RUN_CODE_TEMPLATE)  # which decides where a built-in language runs
        if language := self._language(name):
            await self._recipes.install(language.template)

    def _next(self, language: Language, source: Source, key: str, tried: set[str]) -> str | None:
        """First the host that has kept a run of this request."""
        keepers = {peer.name for peer in self._peers.up() if short_key(key) in peer.report.parked}
        if key in self._engine.kept_programs():
            keepers.add(self._peers.name)
        if hosts := [
            host for host in self._load.candidates(Wish(language.template)) if host.name not in tried
        ]:
            keeper = next((host.name for host in hosts if host.name in keepers), None)
            compiled = source.digest if language.compile else None
            return keeper or choose_for_program(hosts, secrets.token_hex(8), compiled)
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
