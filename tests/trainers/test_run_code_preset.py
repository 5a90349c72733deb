"""The run-code preset, through verl's own client."""

import io
import re
import tarfile

import pytest
from msgspec.structs import replace

from sandboxd import Step
from tests.support.fronts import variables, verl_client, verl_scores
from tests.support.presets import build_preset, preset_root

pytestmark = [pytest.mark.long, pytest.mark.timeout(3600)]

DOUBLE = "import numpy as np; print(np.array([int(input())]).dot([2]))"
EVERY_PACKAGE = """
import gmpy2, matplotlib.pyplot, mpmath, networkx, numba, pandas, scipy.sparse.csgraph, sklearn, sympy
from sortedcontainers import SortedList
print(numba.njit(lambda n: 2 * n)(SortedList([int(input())])[0]))
"""
IN_CPP = "#include <iostream>\nint main() { int n; std::cin >> n; std::cout << 2 * n; }"


NUMPY_AND_PYTEST = (
    r"\./usr/local/(bin/pytest|lib/[^/]+/dist-packages/(numpy|_?pytest/|py\.py|pluggy|iniconfig|packaging))"
)


def run(daemon, language, code):
    url = variables(daemon)["SANDBOX_FUSION_URL"]
    reply, error = verl_client().utils.call_sandbox_api(url, code, "21", 300, 300, 1024, language)
    assert not error
    return reply["status"], reply["run_result"]["stdout"]


def build_a_part(client):
    """All of the preset's 1.2 GB would take the emulator too long."""
    layer = io.BytesIO()
    with tarfile.open(preset_root("run-code")) as root, tarfile.open(fileobj=layer, mode="w") as part:
        for member in root:
            if member.isfile() and re.match(NUMPY_AND_PYTEST, member.name) and "/tests/" not in member.name:
                part.addfile(member, root.extractfile(member))
    setup = [Step.of_layer(client.upload_root([layer.getvalue()]))]
    recipe = replace(client.template("python").recipe, setup=setup, memory=1280 << 20, warmup=None, pool=0)
    client.build_template("run-code", recipe)


def test_right_solutions_pass_once_it_is_built(daemon, client):
    whole = client.status().backend == "bubblewrap"
    assert verl_scores(daemon, DOUBLE, {"21": "42"}, memory=16, timeout=60) == (0.0, ["runtime_error"])
    if whole:
        build_preset(client, "run-code")
    else:
        build_a_part(client)
    assert verl_scores(daemon, DOUBLE, {"21": "42"}, timeout=120) == (1.0, ["success"])

    assert run(daemon, "pytest", "def test_it(): assert 1 == 1")[0] == "Success"
    status, report = run(daemon, "pytest", "def test_it(): assert 1 == 2")
    assert status == "Failed" and "1 failed" in report
    if whole:
        assert run(daemon, "python", EVERY_PACKAGE) == ("Success", "42\n")
        assert run(daemon, "cpp", IN_CPP) == ("Success", "42")
        assert run(daemon, "bash", "git init -q && ls .git/HEAD") == ("Success", ".git/HEAD\n")
