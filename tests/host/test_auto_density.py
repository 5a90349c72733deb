"""`density = "auto"` and the gate on microVMs, with the probes and on schedstat alone."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from benchmarks.drifting_load import shell_loop
from benchmarks.frame import Bench
from tests.support.waiting import wait_for


@pytest.mark.parametrize(
    "probes", [True, pytest.param(False, marks=pytest.mark.long)], ids=["probes", "schedstat"]
)
def test_sleepers_pass_the_gate_and_a_crowd_lowers_the_limit(client, probes):
    settings = {"density": "auto", "auto_density.start": 40, "trace.probes": probes, "pool.size": 0}
    with Bench(client) as bench, ThreadPoolExecutor(8) as pool:
        bench.wait_for_probes()
        with bench.overriding(settings), client.create_group("python", 6) as boxes:
            results = list(pool.map(lambda box: box.exec(shell_loop(3000)), boxes))
            assert all(result.timing_partial != probes for result in results)

            def crowded():
                assert all(pool.map(lambda box: box.exec(shell_loop(3000)).ok, boxes))
                return all("p99 slowdown" in node.auto.reason for node in client.status().nodes)

            wait_for(crowded)
            assert client.status().density < 40 and client.status().leased == 6

            with bench.overriding({"gate.enabled": True}):
                before = client.status().counters["commands_gated"]
                results = list(pool.map(lambda box: box.exec("sleep 3"), boxes))
                assert client.status().counters["commands_gated"] > before
                # A sleeper that kept its seat would hold the next for all of gate.max_wait.
                assert sum(result.timing["dispatch"] < 1.5 for result in results) > 2
