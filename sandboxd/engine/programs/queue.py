"""The runs of `/run_code`. One whose caller was told to try again keeps its place, or keeps running."""

import asyncio
from collections import Counter
from dataclasses import dataclass

from sandboxd.backends.base import Site
from sandboxd.background import Background
from sandboxd.engine.programs.attempt import Job, Outcome
from sandboxd.engine.programs.runner import Progress, Runner
from sandboxd.errors import DaemonUnavailable, HostOverloaded
from sandboxd.model.command import ExecResult
from sandboxd.model.program import MOST_FETCHED, ProgramResult, StepResult
from sandboxd.model.units import format_size
from sandboxd.service import Submission

# verl comes back after one or two seconds.
_KEPT_FOR = 10.0
# Of limits.request_memory, for the programs of runs that have outlived their first request.
_KEPT_SHARE = 0.25


def restarting() -> DaemonUnavailable:
    return DaemonUnavailable("the daemon is restarting")


@dataclass(eq=False)
class _Run:
    progress: Progress
    task: asyncio.Task[Outcome]


@dataclass(eq=False)
class Programs:
    _site: Site
    _runner: Runner
    _counters: Counter[str]

    def __post_init__(self) -> None:
        self.stopping = False
        #: The runs whose callers will come back, by key, each with the timer that gives it up.
        self.kept: dict[str, dict[_Run, asyncio.TimerHandle]] = {}
        self._kept_size = 0
        self._work = Background()

    async def run(self, submission: Submission) -> ProgramResult:
        if self.stopping:
            self._counters["run_code_deferred"] += 1
            raise restarting()
        # A request that can never run does not stand in line.
        self._runner.choose(submission.source)
        self._counters["run_code_requests"] += 1
        loop = asyncio.get_running_loop()
        earlier = self.kept.get(submission.key) if self.kept else None
        run = self._take(submission.key, next(iter(earlier))) if earlier else self._start(submission)
        try:
            await asyncio.wait([run.task], timeout=submission.deadline - loop.time())
        except asyncio.CancelledError:
            run.task.cancel()
            raise
        if run.task.done() and not run.task.cancelled():
            return _result(run.task.result())
        self._counters["run_code_deferred"] += 1
        if run.task.done():
            raise restarting()
        if earlier is not None or self._has_room_for(run, submission.program.size):
            key = submission.key
            expiry = loop.call_later(_KEPT_FOR, lambda: self._take(key, run).task.cancel())
            self.kept.setdefault(key, {})[run] = expiry
        else:
            run.task.cancel()
        raise HostOverloaded(run.progress.delay)

    async def stop(self) -> None:
        self.stopping = True
        await self._work.cancel()

    def _start(self, submission: Submission) -> _Run:
        program, progress = submission.program, Progress()
        job = Job(
            source=submission.source,
            labels=submission.labels,
            arrived=submission.arrived,
            stdin=program.stdin or "",
            timeout=program.run_timeout,
            memory_limit=program.memory_limit,
            fetch=program.fetch_files,
        )
        return _Run(progress, self._work.start(self._runner.run(job, progress)))

    def _has_room_for(self, run: _Run, size: int) -> bool:
        """If so, `size` counts until the run ends. One that has its turn is never given up for room."""

        def give_back(_: object) -> None:
            self._kept_size -= size

        room = _KEPT_SHARE * self._site.config.limits.request_memory - self._kept_size
        if size > room and not run.progress.has_turn:
            return False
        self._kept_size += size
        run.task.add_done_callback(give_back)
        return True

    def _take(self, key: str, run: _Run) -> _Run:
        self.kept[key].pop(run).cancel()
        if not self.kept[key]:
            del self.kept[key]
        return run


def _result(outcome: Outcome) -> ProgramResult:
    last = outcome.run or outcome.compile
    assert last
    remarks = {
        "the program ran out of memory": last.oom_killed,
        "the program crashed its sandbox": last.crashed,
        "the middle of the output was cut (commands.max_output)": last.truncated,
        f"the files to fetch are over {format_size(MOST_FETCHED)}, so some are left out": outcome.files_cut,
    }
    return ProgramResult(
        status="Success" if last.ok else "Failed",
        message="; ".join(remark for remark, holds in remarks.items() if holds),
        compile_result=_step(outcome.compile) if outcome.compile else None,
        run_result=_step(outcome.run) if outcome.run else None,
        executor_pod_name=outcome.sandbox,
        files=outcome.files,
    )


def _step(result: ExecResult) -> StepResult:
    return StepResult(
        status="TimeLimitExceeded" if result.timed_out else "Error" if result.crashed else "Finished",
        execution_time=result.duration,
        return_code=None if result.timed_out else result.exit_code,
        stdout=result.stdout.decode(errors="replace"),
        stderr=result.stderr.decode(errors="replace"),
    )
