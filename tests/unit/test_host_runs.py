import os
import subprocess
import sys

import pytest

from tests.support.host_runs import BUDGET
from tests.support.local import CHECKOUT

CONFTEST = """
from tests.support.host_runs import HostRuns

def pytest_configure(config):
    config.pluginmanager.register(HostRuns())
"""
TESTS = """
import os, pytest

class SandboxLost(Exception):
    pass

tried = set()

@pytest.mark.host
@pytest.mark.parametrize("number", range(int(os.environ["TESTS"])))
def test_fails_once(number):
    if number not in tried:
        tried.add(number)
        raise {error}
"""


@pytest.fixture
def run(tmp_path):
    (tmp_path / "conftest.py").write_text(CONFTEST)
    (tmp_path / "progress").touch()

    def run(tests, error="SandboxLost"):
        (tmp_path / "test_it.py").write_text(TESTS.format(error=error))
        env = {"TESTS": str(tests), "TESTHOST_PROGRESS": "progress", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        argv = [sys.executable, "-m", "pytest", "-p", "rerunfailures", "-o", "markers=host"]
        env = {**os.environ, **env, "PYTHONPATH": str(CHECKOUT)}
        return subprocess.run(argv, cwd=tmp_path, env=env, capture_output=True, text=True)

    return run


def test_reruns_count_against_one_budget_across_reboots(run):
    before = run(BUDGET)
    assert (before.returncode, f"{BUDGET} reruns after a lost sandbox, within" in before.stdout) == (0, True)
    after = run(BUDGET + 1)
    assert f"1 passed, {BUDGET} deselected" in after.stdout
    assert (after.returncode, f"{BUDGET + 1} reruns after a lost sandbox, FAILED" in after.stdout) == (
        1,
        True,
    )


def test_a_wrong_result_is_not_run_again(run):
    done = run(1, "AssertionError")
    assert (done.returncode, "reruns after" in done.stdout) == (1, False)
