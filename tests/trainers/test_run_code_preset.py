"""The run-code preset, through verl's own client."""

import pytest

from tests.support.fronts import variables, verl_client, verl_scores
from tests.support.presets import build_preset

pytestmark = [pytest.mark.long, pytest.mark.timeout(3600)]

DOUBLE = "import numpy as np; print(np.array([int(input())]).dot([2]))"
EVERY_PACKAGE = """
import gmpy2, matplotlib.pyplot, mpmath, networkx, numba, pandas, scipy.sparse.csgraph, sklearn, sympy
from sortedcontainers import SortedList
print(numba.njit(lambda n: 2 * n)(SortedList([int(input())])[0]))
"""
IN_CPP = "#include <iostream>\nint main() { int n; std::cin >> n; std::cout << 2 * n; }"


def test_right_solutions_pass_once_it_is_built(daemon, client):
    def run(language, code):
        url = variables(daemon)["SANDBOX_FUSION_URL"]
        reply, error = verl_client().utils.call_sandbox_api(url, code, "21", 300, 300, 1024, language)
        assert not error
        return reply["status"], reply["run_result"]["stdout"]

    assert verl_scores(daemon, DOUBLE, {"21": "42"}, memory=16) == (0.0, ["runtime_error"])
    build_preset(client, "run-code")
    assert verl_scores(daemon, DOUBLE, {"21": "42"}, timeout=60) == (1.0, ["success"])

    assert run("pytest", "import numpy\ndef test_it(): assert numpy.pi > 3")[0] == "Success"
    status, report = run("pytest", "def test_it(): assert 1 == 2")
    assert status == "Failed" and "1 failed" in report
    assert run("cpp", IN_CPP) == ("Success", "42")
    assert run("bash", "git init -q && python -m pip --version >&2 && ls .git/HEAD") == (
        "Success",
        ".git/HEAD\n",
    )
    assert run("python", EVERY_PACKAGE) == ("Success", "42\n")
