"""verl's client at its own defaults: 1024 MB, 10 s, and 512 requests at once."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.fronts import verl_client, verl_scores
from tests.support.local import LocalDaemon
from tests.support.waiting import wait_for

pytestmark = pytest.mark.long

RIGHT = "print(2 * int(input()))"
PROGRAMS = {
    f"import time; time.sleep(4); {RIGHT}": (1.0, ["success"]),
    "import time; time.sleep(4); print(0)": (0.0, ["wrong_answer"]),
    "import time; time.sleep(600)": (0.0, ["timeout"]),
    "import os, time; time.sleep(4); os.abort()": (0.0, ["runtime_error"]),
}


@pytest.mark.host
@pytest.mark.parametrize("daemon", ["firecracker"], indirect=True)
def test_a_restart_changes_no_score(daemon, client):
    """Only under systemd, which holds the listening socket meanwhile."""
    client.create(memory=1280 << 20).destroy()  # the emulator may need longer for the boot than verl waits
    assert verl_scores(daemon, RIGHT, {"21": "42"}) == (1.0, ["success"])
    with ThreadPoolExecutor(4) as threads:
        scores = threads.map(lambda code: verl_scores(daemon, code, {"21": "42"}), PROGRAMS)
        wait_for(lambda: client.status().leased >= 3)
        daemon.run("systemctl restart sandboxd")
        assert list(scores) == list(PROGRAMS.values())
    assert client.status().counters["run_code_requests"] >= 3, "the new daemon ran them"


@pytest.mark.parametrize("daemon", ["bubblewrap"], indirect=True)
def test_no_right_program_scores_as_wrong_at_512_at_once():
    verl_client()
    with LocalDaemon() as daemon, daemon.client() as client, ThreadPoolExecutor(512) as threads:
        began = time.monotonic()
        scores = list(threads.map(lambda n: verl_scores(daemon, RIGHT, {str(n): str(2 * n)}), range(512)))
        counters = client.status().counters
        print(f"{time.monotonic() - began:.0f} s, {counters['run_code_deferred']} answers of 504")
    assert scores == [(1.0, ["success"])] * 512
    assert counters["creates"] == 512
