"""A program written against the release, and today's daemon."""

from pathlib import Path

import pytest

from tests.release.release import TODAY, output_of, release
from tests.support.fronts import variables

PROGRAM = Path(__file__).with_name("program.py")


@pytest.mark.parametrize("find", [release, lambda: TODAY], ids=["the release's client", "today's client"])
def test_the_program_runs(find, local_daemon):
    version = find()
    imported = output_of(*version.python, PROGRAM, env=local_daemon.env | variables(local_daemon))
    assert imported == f"{version.tree}/sandboxd/__init__.py\n"
