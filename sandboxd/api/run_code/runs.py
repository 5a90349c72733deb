"""The queue of programs. One whose caller was told to try again keeps its place, or keeps running."""

import asyncio
from dataclasses import dataclass, field

from sandboxd.api.run_code.program import Program, Reply, attempt
from sandboxd.background import Background, as_error
from sandboxd.engine import Engine
from sandboxd.errors import FileError, InvalidRequest, LimitExceeded, SandboxdError

_RUNS_PER_CPU = 2
# verl comes back after one or two seconds.
_KEPT_FOR = 10.0
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 2.0
_REQUESTS_OWN = (InvalidRequest, LimitExceeded, FileError)


@dataclass(eq=False)
class Run:
    #: Equal for equal requests.
    key: bytes
    task: asyncio.Task[Reply] = field(init=False)
    #: Why it has no result yet.
    delay: str = "the program is waiting for its turn (run_code.concurrency)"
    expiry: asyncio.TimerHandle | None = None


class Runs:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._work = Background()
        self._parked: dict[bytes, list[Run]] = {}
        self._limit = 0
        self._turns = asyncio.Semaphore()

    def join(self, key: bytes, program: Program, labels: dict[str, str], ttl: float) -> Run:
        """A parked run of this very request, or else a new one."""
        if key in self._parked:
            run = self._parked[key][0]
            self._unpark(run)
            return run
        run = Run(key)
        run.task = self._work.start(self._run(run, program, labels, ttl))
        return run

    def parked(self) -> list[bytes]:
        return list(self._parked)

    def park(self, run: Run) -> None:
        def give_up() -> None:
            self._unpark(run)
            run.task.cancel()

        self._parked.setdefault(run.key, []).append(run)
        run.expiry = asyncio.get_running_loop().call_later(_KEPT_FOR, give_up)

    async def close(self) -> None:
        await self._work.cancel()

    def _unpark(self, run: Run) -> None:
        if run.expiry:
            run.expiry.cancel()
        self._parked[run.key].remove(run)
        if not self._parked[run.key]:
            del self._parked[run.key]

    def _turn(self) -> asyncio.Semaphore:
        engine = self._engine
        limit = engine.config.run_code.concurrency
        limit = limit or _RUNS_PER_CPU * sum(len(node.cpus) for node in engine.topology.usable())
        if limit != self._limit:  # those in line already drain under the old limit
            self._limit, self._turns = limit, asyncio.Semaphore(limit)
        return self._turns

    async def _run(self, run: Run, program: Program, labels: dict[str, str], ttl: float) -> Reply:
        async with self._turn():
            run.delay = "the program is waiting for a sandbox, or for the host's CPUs"
            pause = _FIRST_PAUSE
            while True:
                try:
                    return await attempt(self._engine, program, labels, ttl)
                except _REQUESTS_OWN:
                    raise
                except (SandboxdError, OSError) as error:
                    run.delay = str(as_error(error))
                    self._engine.counters["run_code_retries"] += 1
                await asyncio.sleep(pause)
                pause = min(2 * pause, _LONGEST_PAUSE)
