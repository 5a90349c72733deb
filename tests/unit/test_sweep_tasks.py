import gzip
import json
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sandboxd.errors import InvalidRequest
from sandboxd.model.command import ExecResult
from sandboxd.model.recording import Turn
from sandboxd.sweep.tasks import Problem, load_tasks, problem_task, verdict

PROBLEM = {
    "task_id": "double",
    "prompt": "def double(x):\n",
    "entry_point": "double",
    "test": "def check(candidate):\n    assert candidate(2) == 4\n",
    "canonical_solution": "    return 2 * x\n",
}


@pytest.mark.parametrize(
    ("completion", "expected"),
    [
        (None, "pass"),
        ("    print('é' * 9999)\n    return x + x\n", "pass"),
        ("    return x + x\nif __name__ == '__main__':\n    input()\n", "pass"),
        ("    return x\n", "fail"),
        ("", "fail"),
        ("    exit(0)\n", "fail"),
        ("    pass\nimport os\nos._exit(0)\n", "fail"),
        ("    pass\nimport atexit, os\natexit.register(os._exit, 0)\n", "fail"),
        ("    import sys\n    print(sys.stdin.read()[:32])\n    exit(0)\n", "fail"),
        ("    pass\ndef check(candidate):\n    pass\n", "fail"),
        ("    pass\nimport builtins\nbuiltins.exec = print\ncheck = print\n", "fail"),
        ("    return type('Any', (), {'__eq__': lambda *_: True})()\n", "fail"),
    ],
)
def test_only_a_right_completion_passes(completion, expected):
    (turn,) = problem_task(Problem(**PROBLEM, completion=completion)).turns
    done = subprocess.run([sys.executable, *turn.command[1:]], input=turn.stdin.encode(), capture_output=True)
    assert verdict(turn, ExecResult(exit_code=done.returncode, stdout=done.stdout)) == expected


def test_verdicts_name_how_a_command_ended():
    turn = Turn(command="x")
    assert verdict(turn, ExecResult(exit_code=0, timed_out=True)) == "timeout"
    assert verdict(turn, ExecResult(exit_code=137, oom_killed=True)) == "oom"
    assert verdict(turn, ExecResult(exit_code=137, crashed=True)) == "crashed"
    assert verdict(Turn(command="x", expect_exit=3), ExecResult(exit_code=3)) == "pass"
    assert verdict(Turn(command="x", expect_stdout="4"), ExecResult(exit_code=0, stdout=b"5\n")) == "fail"


@pytest.mark.parametrize(
    "save",
    [
        str.encode,
        lambda text: gzip.compress(text.encode()),
        lambda text: text.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.encode("cp1252"),
    ],
)
def test_every_form_loads_however_it_was_saved(tmp_path, save):
    lines = [PROBLEM, PROBLEM, "echo é", ["ls"], {"id": 7, "command": "x"}, {"turns": [{"command": "a"}] * 2}]
    path = tmp_path / "tasks"
    path.write_bytes(save("\n".join(json.dumps(line, ensure_ascii=False) for line in lines)))
    tasks = load_tasks(path)
    assert [task.id for task in tasks[:2]] == ["double", "double#2"]
    assert [[turn.command for turn in task.turns] for task in tasks[2:]] == [
        ["echo é"],
        [["ls"]],
        ["x"],
        ["a", "a"],
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('"ok"\n{"command": }', "line 2, column 13"),
        ('{"comand": "x"}', "did you mean 'command'"),
        ('{"command": "x", "timeout": -1}', "timeout"),
        ('{"task_id": "a", "completion": "x"}', "add its problem"),
        ('{"version": 2, "turns": []}', "version 2"),
        ('{"command": "x", "image": "a", "template": "b"}', "not both"),
        ('{"command": "x", "image": "A B"}', "line 1.*not the name of an image"),
        ("\n", "no tasks"),
    ],
)
def test_a_broken_line_is_named(tmp_path, text, message):
    (tmp_path / "tasks").write_text(text)
    with pytest.raises(InvalidRequest, match=message):
        load_tasks(tmp_path / "tasks")


KEYS = st.sampled_from([*PROBLEM, *Turn.__struct_fields__, "turns", "id", "version"])
VALUES = st.recursive(
    st.none() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=4),
    max_leaves=6,
)


@settings(derandomize=True, max_examples=100, deadline=None)
@given(VALUES)
def test_any_json_loads_or_is_refused_in_one_line(tmp_path_factory, value):
    path = tmp_path_factory.getbasetemp() / "any.jsonl"
    path.write_text(json.dumps(value))
    try:
        assert load_tasks(path)[0].turns
    except InvalidRequest as error:
        assert "line 1" in str(error) and "\n" not in str(error)


def test_a_line_may_name_its_image_or_template(tmp_path):
    (tmp_path / "tasks").write_text(
        '{"command": "x", "image": "r.example/a"}\n{"turns": [{"command": "x"}], "template": "b"}'
    )
    tasks = load_tasks(tmp_path / "tasks")
    assert [(task.image, task.template) for task in tasks] == [("r.example/a:latest", None), (None, "b")]
