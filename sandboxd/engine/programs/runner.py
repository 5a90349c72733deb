"""Get a job a fair outcome: in its turn, in a clean sandbox, and again for as long as the host spoils it."""

import asyncio
import itertools
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass

import msgspec

from sandboxd.backends.base import Site
from sandboxd.background import as_error
from sandboxd.config.languages import Language
from sandboxd.engine.commands.command import crashed_result
from sandboxd.engine.leases.table import Leases
from sandboxd.engine.programs import changes
from sandboxd.engine.programs.attempt import NOT_FOUND, Job, Outcome, run_job, seems_missing, write_source
from sandboxd.engine.programs.compiles import Compile, Compiles
from sandboxd.engine.sandbox import LocalSandbox
from sandboxd.engine.snapshots.snapshots import Snapshots
from sandboxd.engine.supply import Supply
from sandboxd.errors import (
    ConfigError,
    FileError,
    HostError,
    InvalidRequest,
    LimitExceeded,
    SandboxdError,
    SandboxLost,
)
from sandboxd.model.command import ExecRequest
from sandboxd.model.program import Source
from sandboxd.model.sandbox import CreateRequest
from sandboxd.trace.backlog import Backlog, Ticket

_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 2.0
_REQUESTS_OWN = (InvalidRequest, LimitExceeded, FileError)
# A program that loses this many sandboxes in a row, while idle ones beside them live, has done it itself.
_LOSSES_TO_BLAME = 3
_LONGEST_CONTROL = 10.0


@dataclass
class Progress:
    #: Why the job has no outcome yet.
    delay: str = "the program is waiting for its turn (run_code.concurrency)"
    has_turn: bool = False
    #: When the present attempt handed its sandbox to the program, on the event loop's clock.
    began: float | None = None


@dataclass(eq=False)
class Runner:
    _site: Site
    _supply: Supply
    _leases: Leases
    _snapshots: Snapshots
    _backlog: Backlog
    _counters: Counter[str]

    def __post_init__(self) -> None:
        self._compiles = Compiles(lambda: self._site.config.run_code.compile_cache)

    def choose(self, source: Source) -> tuple[Language, int | None]:
        """Raises for a source that can never run."""
        return self._supply.choose(source)

    async def run(self, job: Job, progress: Progress, most_tries: int | None = None) -> Outcome:
        pause, losses, tries = _FIRST_PAUSE, 0, itertools.count(1)
        while True:
            progress.began = None
            try:
                language, memory = self.choose(job.source)
                with self._backlog.enter(language.template, job.labels) as ticket:
                    return await self._attempt(job, language, memory, progress, ticket)
            except (SandboxdError, OSError) as failure:
                error = as_error(failure)
            if (isinstance(error, _REQUESTS_OWN) and error.origin != "host") or next(tries) == most_tries:
                raise error
            if progress.began and error.origin == "sandbox":
                return Outcome(run=crashed_result())
            progress.delay = str(error)
            self._counters["run_code_retries"] += 1
            losses = losses + 1 if isinstance(error, SandboxLost) and progress.began else 0
            if losses > 1 and progress.began and not await self._control_lives(job, progress.began):
                losses = 0
            if losses == _LOSSES_TO_BLAME:
                return Outcome(run=crashed_result())
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)

    async def _attempt(
        self, job: Job, language: Language, memory: int | None, progress: Progress, ticket: Ticket
    ) -> Outcome:
        template, size = language.template, {"memory": memory} if memory else {}
        async with AsyncExitStack() as compiling:
            shared, image = Compile(settled=True), None
            if language.compile and self._site.config.run_code.compile_cache:
                progress.delay = "the program is waiting for its compile step"
                image = await self._supply.image(template, size, ticket.stopwatch)
                settings = msgspec.json.encode((image.recipe, language, job.source.compile_timeout))
                shared = self._compiles.of((image.key, settings, job.source.digest))
                with ticket.stopwatch.following(shared.stopwatch):
                    await compiling.enter_async_context(shared.lock)
                shared.stopwatch.switch("backlog")
                if shared.settled:
                    await compiling.aclose()
            if shared.result and not shared.result.ok:
                self._backlog.leave(ticket)
                return Outcome(compile=shared.result)
            progress.delay = Progress.delay
            async with self._turn(job, progress):
                self._backlog.leave(ticket)
                async with self._sandbox(job) as box:
                    ticket.sandbox = box.id
                    shared.stopwatch.switch("compile")
                    if image and self._leases.find(box.id).terms.image_key != image.key:
                        raise HostError(f"the template {template!r} has just been rebuilt")
                    outcome = await self._prepare(box, language, job, shared, progress)
                    if shared.settled:
                        await compiling.aclose()
                    if not outcome.compile or outcome.compile.ok:
                        await run_job(box, language, job, outcome)
                progress.began = None
                await self._check_template(job, language, outcome)
            if outcome.compile and not shared.settled:
                self._compiles.settle(shared, outcome.compile, None)
            return outcome

    async def _prepare(
        self, box: LocalSandbox, language: Language, job: Job, shared: Compile, progress: Progress
    ) -> Outcome:
        """Bring the sandbox to where the program can run. A compile that succeeds is settled here."""
        source, outcome = job.source, Outcome(sandbox=box.id)
        clock = asyncio.get_running_loop().time
        if shared.changes:
            outcome.compile = shared.result
            if not await changes.apply(box, shared.changes):
                shared.forget()
                raise HostError("what the compile step left could not be unpacked")
            progress.began = clock()
            return outcome
        strays = any(path.startswith("/") or ".." in path for path in (*source.files, language.file))
        root = box.recipe.workdir.rstrip("/") + "/" if language.stays_in_workdir and not strays else "/"
        before = None if shared.settled else await changes.list_state(box, root)
        await write_source(box, language, source)
        progress.began = clock()
        if language.compile:
            self._counters["run_code_compiles"] += 1
            request = ExecRequest(command=language.compile, timeout=source.compile_timeout)
            outcome.compile = await box.run(request)
            if outcome.compile.ok and not shared.settled:
                left = None if before is None else await changes.changes_since(box, root, before)
                self._compiles.settle(shared, outcome.compile, left)
        return outcome

    async def _check_template(self, job: Job, language: Language, outcome: Outcome) -> None:
        """A missing compiler is not the program's failure, and only a clean sandbox can tell."""
        if missing := seems_missing(language, outcome):
            role, name = missing
            async with self._sandbox(job) as box:
                if (await box.run(ExecRequest(command=name, timeout=1))).exit_code == NOT_FOUND:
                    raise ConfigError(
                        f"the template {language.template!r} has no {role} {name!r}", "install it there"
                    )

    async def _control_lives(self, job: Job, began: float) -> bool:
        """Whether a sandbox without the program outlasts the one that was lost with it."""
        lasted = asyncio.get_running_loop().time() - began
        try:
            async with self._sandbox(job) as box:
                await asyncio.sleep(min(2 * lasted + 0.5, _LONGEST_CONTROL))
                return not (await box.run(ExecRequest(command="true", timeout=_LONGEST_CONTROL))).crashed
        except (SandboxdError, OSError):
            return False

    @asynccontextmanager
    async def _turn(self, job: Job, progress: Progress) -> AsyncIterator[None]:
        async with self._supply.turn(job.source.digest, job.arrived, job.timeout):
            progress.has_turn = True
            progress.delay = "the program is waiting for a sandbox, or for the host's CPUs"
            try:
                yield
            finally:
                progress.has_turn = False

    @asynccontextmanager
    async def _sandbox(self, job: Job) -> AsyncIterator[LocalSandbox]:
        # Nobody renews this lease. It is meant to run out only if the daemon is killed.
        ttl = min(4 * (job.source.compile_timeout + job.timeout) + 30, 366 * 86400)
        language, memory = self.choose(job.source)
        request = CreateRequest(template=language.template, memory=memory, labels=job.labels, ttl=ttl)
        (lease,) = await self._snapshots.create(request, 1)
        box = LocalSandbox(lease.id, self._leases, self._snapshots)
        try:
            yield box
        finally:
            box.destroy()
