from pathlib import Path

import pytest

pytestmark = pytest.mark.long


def test_the_e2b_runtime_builds_and_runs_a_sandbox(run_in, image, client):
    said = run_in("verifiers", "python", Path(__file__).with_name("in_verifiers.py"), image)
    assert said.splitlines() == [r"b'\xff\x00'", "3 /app set", "program", r"b'\xfe\n'", "-1"]
    assert client.list() == []
