"""The queue of programs. One whose caller was told to try again keeps its place, or keeps running."""

import asyncio
from collections import Counter
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any

from sandboxd.backends.base import Site
from sandboxd.background import Background, as_error
from sandboxd.engine.catalog.catalog import Catalog
from sandboxd.engine.leases.table import Leases
from sandboxd.engine.programs.attempt import attempt, choose
from sandboxd.engine.sandbox import LocalSandbox
from sandboxd.engine.snapshots.snapshots import Snapshots
from sandboxd.errors import (
    DaemonUnavailable,
    FileError,
    HostOverloaded,
    InvalidRequest,
    LimitExceeded,
    SandboxdError,
)
from sandboxd.model.program import ProgramResult
from sandboxd.model.sandbox import CreateRequest
from sandboxd.service import Submission

_RUNS_PER_CPU = 2
# verl comes back after one or two seconds.
_KEPT_FOR = 10.0
# A lease outlasts a caller's three tries. That only matters if the daemon is killed.
_TTL_IN_TRIES = 4
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 2.0
_REQUESTS_OWN = (InvalidRequest, LimitExceeded, FileError)


def restarting() -> DaemonUnavailable:
    return DaemonUnavailable("the daemon is restarting")


class _Run:
    def __init__(self, work: Background, run: Callable[["_Run"], Coroutine[Any, Any, ProgramResult]]) -> None:
        #: Why the program has no result yet.
        self.delay = "the program is waiting for its turn (run_code.concurrency)"
        self.task = work.start(run(self))


@dataclass(eq=False)
class Programs:
    _site: Site
    _catalog: Catalog
    _leases: Leases
    _snapshots: Snapshots
    _counters: Counter[str]
    _cpus: int

    def __post_init__(self) -> None:
        self.stopping = False
        #: The runs whose callers will come back, by key, each with the timer that gives it up.
        self.kept: dict[str, dict[_Run, asyncio.TimerHandle]] = {}
        self._work = Background()
        self._limit = 0
        self._turns = asyncio.Semaphore()

    async def run(self, submission: Submission) -> ProgramResult:
        if self.stopping:
            self._counters["run_code_deferred"] += 1
            raise restarting()
        # A request that can never run does not stand in line.
        choose(self._catalog, self._site.config.run_code, submission.program)
        self._counters["run_code_requests"] += 1
        loop, key = asyncio.get_running_loop(), submission.key
        if key in self.kept:
            run = self._take(key, next(iter(self.kept[key])))
        else:
            run = _Run(self._work, lambda it: self._run(it, submission))
        try:
            await asyncio.wait([run.task], timeout=submission.deadline - loop.time())
        except asyncio.CancelledError:
            run.task.cancel()
            raise
        if run.task.done() and not run.task.cancelled():
            return run.task.result()
        self._counters["run_code_deferred"] += 1
        if run.task.done():
            raise restarting()
        expiry = loop.call_later(_KEPT_FOR, lambda: self._take(key, run).task.cancel())
        self.kept.setdefault(key, {})[run] = expiry
        raise HostOverloaded(run.delay)

    async def stop(self) -> None:
        self.stopping = True
        await self._work.cancel()

    def _take(self, key: str, run: _Run) -> _Run:
        self.kept[key].pop(run).cancel()
        if not self.kept[key]:
            del self.kept[key]
        return run

    def _turn(self) -> asyncio.Semaphore:
        limit = self._site.config.run_code.concurrency or _RUNS_PER_CPU * self._cpus
        if limit != self._limit:  # those in line already drain under the old limit
            self._limit, self._turns = limit, asyncio.Semaphore(limit)
        return self._turns

    async def _run(self, run: _Run, submission: Submission) -> ProgramResult:
        async with self._turn():
            run.delay = "the program is waiting for a sandbox, or for the host's CPUs"
            pause = _FIRST_PAUSE
            while True:
                try:
                    return await self._attempt(submission)
                except _REQUESTS_OWN:
                    raise
                except (SandboxdError, OSError) as error:
                    run.delay = str(as_error(error))
                    self._counters["run_code_retries"] += 1
                await asyncio.sleep(pause)
                pause = min(2 * pause, _LONGEST_PAUSE)

    async def _attempt(self, submission: Submission) -> ProgramResult:
        language, template = choose(self._catalog, self._site.config.run_code, submission.program)
        ttl = _TTL_IN_TRIES * (submission.deadline - submission.arrived)
        request = CreateRequest(template=template, labels=submission.labels, ttl=ttl)
        (lease,) = await self._snapshots.create(request, 1)
        box = LocalSandbox(lease.id, self._leases, self._snapshots)
        try:
            return await attempt(box, language, submission.program)
        finally:
            box.destroy()
