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


def example(name):
    return runpy.run_path(str(CHECKOUT / "examples" / name))


@pytest.mark.parametrize("odd", ["\0", "\udc80", "x" * (3 << 20)], ids=["NUL", "surrogate", "long"])
async def test_no_text_of_a_model_escapes_its_score(local_daemon, monkeypatch, odd):
    monkeypatch.setenv("SANDBOXD_URL", local_daemon.url)
    compute_score = example("verl_reward.py")["compute_score"]
    assert await compute_score("", f"```python\nprint(2){odd}```", '{"inputs": [""], "outputs": ["1"]}') == 0
    turns = iter([f"```bash\necho {odd}\n```", "```bash\ntouch done\n```", "Done."])
    assert await example("verl_agent_loop.py")["rollout"](model(turns), "test -e done") == 1


async def test_a_model_that_breaks_its_sandbox_scores_nothing(local_daemon, monkeypatch):
    monkeypatch.setenv("SANDBOXD_URL", local_daemon.url)
    turns = iter(["```bash\nrm /tmp/turn.sh; mkdir /tmp/turn.sh\n```", "```bash\ntrue\n```"])
    assert await example("verl_agent_loop.py")["rollout"](model(turns), "true") == 0


def model(turns):
    async def reply_to(_):
        return next(turns)

    return reply_to
