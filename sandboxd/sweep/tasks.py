"""Tasks from a JSON Lines file, and their verdicts.

A line is a problem in HumanEval's form, a plain command, or an episode of several turns. To run a turn:

    verdict(turn, box.exec(turn.command, **exec_options(turn)))
"""

import json
import secrets
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import msgspec

from sandboxd.client.calls import ExecOptions
from sandboxd.errors import InvalidRequest
from sandboxd.model.command import ExecResult
from sandboxd.model.recording import EPISODE_VERSION, Episode, Turn
from sandboxd.model.reference import parse_reference
from sandboxd.model.text import printable, suggest
from sandboxd.text_files import content_lines, read_text

Verdict = Literal["pass", "fail", "timeout", "oom", "crashed"]

# An exit status proves nothing, since the completion can call exit(0). So the grader takes a random word
# from stdin before any of the task runs, and prints it only once the checks have returned. The task's own
# output goes to stderr.
_GRADER = """\
def grade():
    import os, sys
    word, entry_point, program, test = sys.stdin.buffer.read().decode().split("\\0")
    proof, write, leave, run, anything = os.dup(1), os.write, os._exit, exec, object()
    os.dup2(2, 1)
    test, names = compile(test, "test", "exec"), {"__name__": "solution"}
    run(compile(program, "solution", "exec"), names)
    solution = names[entry_point]
    def candidate(*args, **kwargs):
        answer = solution(*args, **kwargs)
        assert (answer == anything) is not True, "the answer claims to equal everything"
        return answer
    names[entry_point] = candidate
    run(test, names)
    names["check"](candidate)
    write(proof, word.encode())
    leave(0)
grade()
"""


@dataclass(frozen=True)
class Task:
    """One rollout: `turns` run in order, in one sandbox. `template` and `image` are what its line names."""

    id: str
    turns: tuple[Turn, ...]
    template: str | None = None
    image: str | None = None


class Problem(msgspec.Struct, kw_only=True):
    """HumanEval's form. `completion` is graded where there is one, else the reference solution."""

    task_id: str | int = ""
    prompt: str
    entry_point: str
    test: str
    canonical_solution: str | None = None
    completion: str | None = None
    timeout: float | None = None


def problem_task(problem: Problem) -> Task:
    completion = problem.canonical_solution if problem.completion is None else problem.completion
    if completion is None:
        raise ValueError("the problem has nothing to grade; add completion or canonical_solution")
    word = secrets.token_hex(16)
    turn = {
        "command": ["python3", "-I", "-c", _GRADER],
        "stdin": "\0".join((word, problem.entry_point, problem.prompt + completion, problem.test)),
        "timeout": problem.timeout,
        "expect_stdout": word,
    }
    return Task(str(problem.task_id), (msgspec.convert(turn, Turn),))


def exec_options(turn: Turn, timeout: float | None = None) -> ExecOptions:
    """`timeout` is for a turn that names none."""
    return ExecOptions(
        stdin=turn.stdin_base64 or turn.stdin,
        env=turn.env,
        cwd=turn.cwd,
        user=turn.user,
        timeout=turn.timeout or timeout,
    )


def verdict(turn: Turn, result: ExecResult) -> Verdict:
    if result.timed_out:
        return "timeout"
    if result.crashed:
        return "crashed"
    expected = turn.expect_stdout
    right_output = expected is None or result.stdout.strip() == expected.encode().strip()
    if right_output and turn.expect_exit in (None, result.exit_code):
        return "pass"
    return "oom" if result.oom_killed else "fail"


def load_tasks(path: Path) -> list[Task]:
    """Tasks that share an id, as several completions of one problem do, get `#2`, `#3` and so on."""
    tasks: dict[str, Task] = {}
    uses: dict[str, int] = {}
    for number, line in content_lines(read_text(path)):
        try:
            task = _task(json.loads(line))
        except json.JSONDecodeError as error:
            raise InvalidRequest(
                f"{path}: line {number}, column {error.colno}: {error.msg}",
                'put one JSON value on each line, like {"command": "make test"}',
            ) from None
        except (InvalidRequest, ValueError, RecursionError, msgspec.ValidationError) as error:
            raise InvalidRequest(f"{path}: line {number}: {printable(str(error))}") from None
        name = base = task.id or f"line {number}"
        while name in tasks:
            uses[base] = uses.get(base, 1) + 1
            name = f"{base}#{uses[base]}"
        tasks[name] = replace(task, id=name)
    if not tasks:
        raise InvalidRequest(f"{path} has no tasks", 'add lines like {"command": "make test"}')
    return list(tasks.values())


def _task(value: Any) -> Task:
    json.dumps(value, ensure_ascii=False).encode()  # a lone surrogate would fail only once it is sent
    if not isinstance(value, dict):
        value = {"command": value}
    if "prompt" in value or "entry_point" in value:
        return problem_task(msgspec.convert(value, Problem))
    name = str(value.pop("id", value.pop("task_id", "")))
    template, image = (msgspec.convert(value.pop(key, None), str | None) for key in ("template", "image"))
    if template and image:
        raise ValueError("give template or image, not both")
    return Task(name, _turns(value), template, image and str(parse_reference(image)))


def _turns(value: dict[str, Any]) -> tuple[Turn, ...]:
    if "turns" in value:
        if value.get("version", EPISODE_VERSION) != EPISODE_VERSION:
            raise ValueError(f"the episode has version {value['version']}; upgrade labsweep to read it")
        return tuple(msgspec.convert(value, Episode).turns)
    if "completion" in value:
        raise ValueError(
            "a completion alone cannot be graded; add its problem's prompt, entry_point and test"
        )
    for key in value:
        if key not in Turn.__struct_fields__:
            raise ValueError(
                f"unknown key {key!r}; {suggest(key, [*Turn.__struct_fields__, 'template', 'image'])}"
            )
    return (msgspec.convert(value, Turn),)
