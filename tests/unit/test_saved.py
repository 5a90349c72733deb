from types import SimpleNamespace

import pytest

from sandboxd.engine.snapshots.saved import Saved


@pytest.mark.parametrize(
    ("needs", "host", "loads"),
    [
        ({"host kernel": "6.12"}, "6.12", True),
        ({"host kernel": "6.2"}, "6.12", True),
        ({"host kernel": "6.12"}, "6.2", False),
        ({}, "5.15", True),  # as the first release saved it
    ],
)
def test_a_saved_sandbox_needs_the_hosts_kernel_or_a_later_one(needs, host, loads):
    problem = Saved.problem(SimpleNamespace(needs=needs), {"host kernel": host})
    assert problem == (None if loads else "it needs Linux 6.12 or later on the host, which has 6.2")
