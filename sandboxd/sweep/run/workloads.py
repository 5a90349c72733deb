"""What the rollouts of a sweep do."""

import dataclasses
import hashlib
import random
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from sandboxd.errors import InvalidRequest
from sandboxd.model.recording import Turn
from sandboxd.sweep.plan import Plan, Workload
from sandboxd.sweep.tasks import Task, load_tasks

BUILT_IN = ("compute", "chase", "agent")

_COMPUTE = """\
def work(total=0):
    for i in range({iterations}):
        total += i * i
    return total
print(work())
"""
# One link on each cache line, in the order of a full-period generator, which no prefetcher follows.
_MULTIPLIER, _INCREMENT, _LINE = 1664525, 1013904223, 64
_CHASE = """\
def work(at=0):
    links = memoryview(bytearray({lines} * 64)).cast("Q")
    for line in range({lines}):
        links[line * 8] = (line * {multiplier} + {increment}) % {lines} * 8
    for _ in range({iterations}):
        at = links[at]
    return at // 8
print(work())
"""
_HOLD_MEMORY = """\
import os, time
held = b"x" * {size}
if not os.fork():
    time.sleep(86400)
"""
_EDIT = "for part in 1 2 3 4; do head -c 65536 /dev/zero >{turn}.$part; done; cat {turn}.* | wc -c"
_AGENT_TURNS = 4


def with_digest(workload: Workload) -> Workload:
    """Pins a file of tasks, so that a resumed sweep cannot mix two workloads."""
    if workload.path is None:
        return workload
    path = Path(workload.path)
    if path.exists() and not path.is_file():
        raise InvalidRequest(f"{path} is not a regular file", "save the tasks in one")
    load_tasks(path)
    return replace(workload, path=str(path.resolve()), digest=hashlib.sha256(path.read_bytes()).hexdigest())


def workload_tasks(workload: Workload) -> list[Task]:
    if workload.path is None:
        return [Task(workload.kind, _built_in(workload))]
    if with_digest(workload).digest != workload.digest:
        raise InvalidRequest(
            f"{workload.path} has changed since the sweep began", "restore it, or start anew"
        )
    return load_tasks(Path(workload.path))


def _built_in(workload: Workload) -> tuple[Turn, ...]:
    count = workload.iterations
    if workload.kind == "agent":
        hold = Turn(command=["python3", "-c", _HOLD_MEMORY.format(size=workload.working_set)])
        turns = range(1, workload.turns or _AGENT_TURNS)
        return (hold, *(Turn(command=_EDIT.format(turn=turn), expect_stdout="262144") for turn in turns))
    if workload.kind == "chase":
        lines = 1 << max(0, (workload.working_set // _LINE).bit_length() - 1)
        program = _CHASE.format(lines=lines, iterations=count, multiplier=_MULTIPLIER, increment=_INCREMENT)
        power = pow(_MULTIPLIER, count, (_MULTIPLIER - 1) * lines)
        answer = _INCREMENT * ((power - 1) // (_MULTIPLIER - 1)) % lines
    else:
        program, answer = _COMPUTE.format(iterations=count), (count - 1) * count * (2 * count - 1) // 6
    return (Turn(command=["python3", "-c", program], expect_stdout=str(answer)),) * (workload.turns or 1)


def lineup(plan: Plan, tasks: Sequence[Task], repeat: int, count: int | None = None) -> list[Task]:
    """The tasks of one repeat, with their think times. Every density runs these, so cells compare."""
    shuffled = random.Random(plan.seed).sample(tasks, len(tasks))
    usual = max(plan.samples, plan.rounds * plan.densities[0])
    chosen = [shuffled[(repeat * usual + i) % len(shuffled)] for i in range(count or usual)]
    if not plan.own_templates:
        chosen = [dataclasses.replace(task, template=None) for task in chosen]
    if (think := plan.workload.think) is None:
        return chosen
    jitter = random.Random(f"{plan.seed} {repeat}")

    def thinking(task: Task) -> Task:
        turns = tuple(replace(turn, think=think * jitter.uniform(0.5, 1.5)) for turn in task.turns)
        return dataclasses.replace(task, turns=turns)

    return list(map(thinking, chosen))
