import json
from pathlib import Path

import pytest

pytestmark = pytest.mark.long

SCRIPT = Path(__file__).with_name("in_inspect.py")
ROOT_MAY_ANYWAY = [
    "test_read_file_not_allowed",
    "test_write_binary_file_without_permissions",
    "test_write_text_file_without_permissions",
]


@pytest.mark.parametrize(("user", "exceptions"), [("user", []), ("root", ROOT_MAY_ANYWAY)])
def test_the_self_check(run_in, client, user, exceptions):
    outcome = json.loads(run_in("inspect", "python", SCRIPT, "self-check", user))
    print(outcome)
    assert outcome["checks"] > 40 and sorted(outcome["failures"]) == exceptions
    assert client.list() == []


def test_a_task_runs_in_the_provider(run_in, client):
    assert run_in("inspect", "python", SCRIPT, "eval") == "1.0\n"
    assert client.list() == []


def test_the_entry_point_registers_the_provider(run_in):
    run_in("inspect", "inspect", "sandbox", "cleanup", "sandboxd")
