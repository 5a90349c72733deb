"""One program on many inputs, each in a clean sandbox. Outputs are judged here, outside the guest."""

import asyncio
import re

from msgspec.structs import replace

from sandboxd.engine.programs.attempt import Job
from sandboxd.engine.programs.runner import Progress, Runner
from sandboxd.model.cases import OUTPUT_KEPT, CaseRequest, CaseResult, CasesRequest, CasesResult, Verdict
from sandboxd.model.command import MAX_OUTPUT_LIMIT, ExecResult

# After this many faults of the host on one case, the caller gets the last.
_MOST_TRIES = 8
_SPACE_AT_LINE_END = re.compile(rb"(?<![ \t\r])[ \t\r]++\n")


async def run_cases(runner: Runner, request: CasesRequest, max_output: int) -> CasesResult:
    source, arrived, cases = request.source(), asyncio.get_running_loop().time(), request.cases
    runner.choose(source)
    reply = CasesResult(cases=[CaseResult(verdict="skipped") for _ in cases])
    tasks: list[asyncio.Task[None]] = []
    wanted = len(cases)

    async def run(index: int, case: CaseRequest) -> None:
        nonlocal wanted
        job = Job(
            source=source,
            labels=request.labels,
            arrived=arrived,
            stdin=case.stdin,
            timeout=case.timeout or request.timeout,
            memory_limit=case.memory_limit or request.memory_limit,
            max_output=min(max(max_output, 2 * len(case.expected or b"")), MAX_OUTPUT_LIMIT),
        )
        outcome = await runner.run(job, Progress(), _MOST_TRIES)
        if outcome.compile and not (reply.compile and outcome.compile.ok):
            reply.compile = outcome.compile
        verdict = judge(outcome.run, case.expected)
        result = outcome.run and _cut(outcome.run, OUTPUT_KEPT // (2 * len(cases)))
        reply.cases[index] = CaseResult(verdict=verdict, result=result)
        if request.stop_at_failure and verdict != "passed" and index < wanted:
            for later in tasks[index + 1 : wanted]:
                later.cancel()
            wanted = index + 1

    try:
        async with asyncio.TaskGroup() as group:
            tasks.extend(group.create_task(run(index, case)) for index, case in enumerate(cases))
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    # Which of the later cases had ended by then is chance, and a reward must not depend on it.
    reply.cases[wanted:] = [CaseResult(verdict="skipped")] * (len(cases) - wanted)
    return reply


def judge(result: ExecResult | None, expected: bytes | None) -> Verdict:
    if result is None:
        return "compile_error"
    if not result.ok:
        return "timed_out" if result.timed_out else "out_of_memory" if result.oom_killed else "runtime_error"
    if expected is None or result.stdout == expected or _trimmed(result.stdout) == _trimmed(expected):
        return "passed"
    return "wrong_output"


def _trimmed(output: bytes) -> bytes:
    return _SPACE_AT_LINE_END.sub(b"\n", output.rstrip(b" \t\r\n"))


def _cut(result: ExecResult, most: int) -> ExecResult:
    def ends(data: bytes) -> bytes:
        return data if len(data) <= most else data[: most // 2] + data[-(most // 2) :]

    if max(len(result.stdout), len(result.stderr)) <= most:
        return result
    return replace(result, stdout=ends(result.stdout), stderr=ends(result.stderr), truncated=True)
