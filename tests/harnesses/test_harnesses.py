import json
from contextlib import nullcontext
from pathlib import Path

import pytest

from tests.support.local import LocalDaemon, free_port
from tools.devtools import machine, ssh

pytestmark = [pytest.mark.long, pytest.mark.timeout(1200)]
HERE = Path(__file__).parent

PATCH = """\
diff --git a/sums.py b/sums.py
--- a/sums.py
+++ b/sums.py
@@ -1,2 +1,2 @@
 def sum_to(last):
-    return sum(range(last))
+    return sum(range({}))
"""
EVAL_SCRIPT = """\
#!/bin/bash
set -uxo pipefail
cd /testbed
: '>>>>> Start Test Output'
python3 check.py
: '>>>>> End Test Output'
"""


def printed(output):
    """The harnesses log to stdout too."""
    (line,) = (it for it in output.splitlines() if it.startswith('{"'))
    return json.loads(line)


def test_mini_swe_agent_finishes_an_episode(run_in, image):
    end = printed(run_in("mini-swe-agent", HERE / "in_mini_swe_agent.py", image))
    assert (end["late"], end["codes"], end["exit_status"]) == (-1, [1, 0], "Submitted")
    assert "+    return sum(range(last + 1))" in end["submission"]


def test_swe_rex_deploys_and_runs_commands(run_in, image, daemon):
    # It expects the port on its own loopback, and the test host is another machine.
    port = free_port()
    place = f"127.0.0.1:{port}"
    with nullcontext() if isinstance(daemon, LocalDaemon) else ssh.reached(machine.recorded(), place, place):
        answers = printed(run_in("swe-rex", HERE / "in_swe_rex.py", image, str(port)))
    assert answers == {"code": 1, "said": "yes /testbed", "read": (HERE / "task/sums.py").read_text()}


def test_swebench_resolves_the_right_patch_and_not_the_wrong_one(run_in, image, tmp_path):
    patches = {"right": PATCH.format("last + 1"), "wrong": PATCH.format("last + 2")}
    task = {
        "image": image,
        "repo": "tasks/sums",
        "version": "1",
        "FAIL_TO_PASS": ["check.py::test_last_counts"],
        "PASS_TO_PASS": ["check.py::test_nothing"],
        "log_parser": "parse_log_pytest",
        "eval_type": "pass_and_fail",
        "eval_script": EVAL_SCRIPT,
    }
    guesses = [
        {"instance_id": it, "model_name_or_path": "model", "model_patch": patches[it]} for it in patches
    ]
    (tmp_path / "tasks.json").write_text(json.dumps([task | {"instance_id": it} for it in patches]))
    (tmp_path / "guesses.json").write_text(json.dumps(guesses))
    options = ("--dataset_name", "tasks.json", "--predictions_path", "guesses.json", "--run_id", "run")
    run_in("swebench", "-m", "swebench.harness.run_evaluation", *options, "--max_workers", "2")
    report = json.loads((tmp_path / "model.run.json").read_text())
    assert (report["resolved_ids"], report["unresolved_ids"], report["error_ids"]) == (
        ["right"],
        ["wrong"],
        [],
    )
    (verdict,) = tmp_path.glob("logs/**/wrong/report.json")
    failed = json.loads(verdict.read_text())["wrong"]["tests_status"]["FAIL_TO_PASS"]["failure"]
    assert failed == ["check.py::test_last_counts"]
