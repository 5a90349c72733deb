"""Grade HumanEval's reference solutions and some bad ones, each in a sandbox of its own.

    python examples/grade_humaneval.py HumanEval.jsonl.gz verdicts.jsonl

Each verdict is added to the second file, and a task that has one there is not graded again.
It exits with 1 unless every verdict is the right one.
"""

import asyncio
import json
import sys
import time
from collections import Counter
from pathlib import Path

from sandboxd import AsyncClient, SandboxdError
from sandboxd.cli.progress import ProgressBar
from sandboxd.sweep.tasks import Problem, Task, Verdict, exec_options, load_tasks, problem_task, verdict

TIMEOUT = 120.0
ATTEMPTS = 4

BAD: dict[str, tuple[str, float, Verdict]] = {
    "a wrong answer": ("return a - b", TIMEOUT, "fail"),
    "exit(0) before the checks": ("exit(0)", TIMEOUT, "fail"),
    "an endless loop": ("while True: pass", 3, "timeout"),
    "a hunger for 1 GiB": ("return [b'x' * 2**24 for _ in range(64)]", TIMEOUT, "oom"),
}


def bad_task(name: str, body: str, timeout: float) -> Task:
    test = "def check(candidate):\n    assert candidate(2, 3) == 5\n"
    prompt = "def add(a, b):\n    "
    return problem_task(
        Problem(task_id=name, prompt=prompt, completion=body, entry_point="add", test=test, timeout=timeout)
    )


async def grade(client: AsyncClient, task: Task, tally: Counter[str]) -> Verdict:
    """What the code does is a verdict, and final. What the infrastructure does is an error, and retried."""
    (turn,) = task.turns
    attempt = 1
    while True:
        try:
            async with client.create("python", labels={"run": "humaneval"}) as box:
                result = await box.exec(turn.command, **exec_options(turn, TIMEOUT))
                tally["warm"] += box.info.pool_hit
                return verdict(turn, result)
        except SandboxdError as error:
            if error.origin == "sandbox":
                return "fail"
            if not error.retryable or attempt == ATTEMPTS:
                raise
            attempt += 1
            tally["retried"] += 1


async def main(path: Path, log: Path) -> bool:
    references = load_tasks(path)
    bad = [bad_task(name, body, timeout) for name, (body, timeout, _) in BAD.items()]
    log.touch()
    verdicts = {row["task_id"]: row["verdict"] for row in map(json.loads, log.read_text().splitlines())}
    tasks = [task for task in (*bad, *references) if task.id not in verdicts]
    waiting = iter(tasks)
    tally: Counter[str] = Counter()
    began = time.monotonic()

    async def worker() -> None:
        for task in waiting:
            verdicts[task.id] = await grade(client, task, tally)
            with log.open("a") as file:
                print(json.dumps({"task_id": task.id, "verdict": verdicts[task.id]}), file=file)
            progress.tick()

    async with AsyncClient() as client:
        status = await client.status()
        with ProgressBar() as progress:
            progress.begin(f"grading on {status.backend}", len(tasks))
            await asyncio.gather(*(worker() for _ in range(status.host.cpus)))

    passed = sum(verdicts[task.id] == "pass" for task in references)
    print(f"{passed} of {len(references)} reference solutions pass.")
    for name in BAD:
        print(f"The verdict on {name} is {verdicts[name]}.")
    print(
        f"{len(tasks)} sandboxes in {time.monotonic() - began:.0f} s ({status.host.virtualisation} host): "
        f"{tally['warm']} were ready in the pool, and {tally['retried']} were lost and run again."
    )
    expected = {task.id: "pass" for task in references} | {name: right for name, (*_, right) in BAD.items()}
    wrong = [name for name in expected if verdicts[name] != expected[name]]
    for name in wrong:
        print(f"WRONG: {name} got {verdicts[name]}, not {expected[name]}", file=sys.stderr)
    return not wrong


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    try:
        sys.exit(0 if asyncio.run(main(*map(Path, sys.argv[1:]))) else 1)
    except (SandboxdError, OSError) as error:
        sys.exit(f"grade_humaneval: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
