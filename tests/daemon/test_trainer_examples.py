import runpy
import subprocess
import sys

import pytest

from sandboxd import DaemonUnavailable
from tests.support.local import CHECKOUT


@pytest.mark.parametrize(
    ("name", "lines"),
    [
        ("verl_reward.py", ["1.0 print(2 * int(input()))", "0.5 print(int(input()) ** 2)"]),
        ("verl_agent_loop.py", ["13", "[exit status 0]", "42", "[exit status 0]", "reward 1.0"]),
    ],
)
def test_it_runs(local_daemon, name, lines):
    argv = [sys.executable, CHECKOUT / "examples" / name]
    assert subprocess.check_output(argv, env=local_daemon.env, text=True).splitlines() == lines


async def test_the_reward_function_raises_rather_than_score_a_fault(monkeypatch, tmp_path):
    monkeypatch.setenv("SANDBOXD_URL", f"unix://{tmp_path}/s")
    compute_score = runpy.run_path(str(CHECKOUT / "examples/verl_reward.py"))["compute_score"]
    with pytest.RaisesGroup(DaemonUnavailable):
        await compute_score("", "```python\nprint(1)```", '{"inputs": [""], "outputs": ["1"]}')
