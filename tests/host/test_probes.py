"""The probes in a real kernel. The emulator is noisy, so each bound holds however slowly it runs."""

import json
from dataclasses import replace
from functools import partial

import pytest

from benchmarks import blind_trial, injections, timing_accuracy
from benchmarks.frame import Bench
from sandboxd.model.command import CAUSES
from tests.support.waiting import wait_for

SPIN = "while :; do :; done"


@pytest.fixture
def bench(client):
    with Bench(client) as bench:
        bench.wait_for_probes()
        yield bench


def test_a_sleep_is_idleness_and_nothing_is_unattributed(bench):
    _, _, result = timing_accuracy.sleep(bench)
    assert set(result.timing) == set(CAUSES)
    assert not result.timing_partial
    assert sum(result.timing.values()) == pytest.approx(result.duration)
    assert result.timing["unattributed"] < 0.05 * result.duration
    assert 1 < result.timing["guest_idle"] < 2.4
    assert min(result.timing[cause] for cause in ("guest", "kvm_exit", "page_fault", "dispatch")) > 0


def test_waiting_agrees_with_schedstat(bench):
    known, shown, result = timing_accuracy.against_schedstat(bench)
    assert shown == pytest.approx(known, rel=0.1)
    assert min(result.timing["run_queue"], result.timing["throttled"]) > 0.1


@pytest.mark.parametrize(
    "measure",
    [
        timing_accuracy.slow_disk,
        pytest.param(partial(timing_accuracy.slow_faults, rate=8 << 20), marks=pytest.mark.long),
    ],
    ids=["device", "faults"],
)
def test_a_wait_for_the_disk_is_not_idleness(bench, measure):
    with bench.overriding({"pool.size": 1}):
        _, shown, result = measure(bench)
    assert shown > max(0.5, 2 * result.timing["guest_idle"])


@pytest.mark.parametrize(
    "name",
    [
        "tight quota",
        *(pytest.param(it, marks=pytest.mark.long) for it in ("host hog", "rate limit", "guest sleeps")),
    ],
)
def test_why_names_what_was_injected(bench, name):
    injection = injections.INJECTIONS[name]
    if injection.code:
        injection = replace(injection, code="time.sleep(5)")
    diagnosis = blind_trial.trial(bench, injection, 1)
    assert blind_trial.answer(diagnosis) == name, diagnosis


def test_a_hog_makes_a_command_late_but_not_wrong(testhost, client, bench):
    # Busy for four seconds by the clock, of which the hog leaves it a quarter at most.
    busy = ["timeout", "4", "sh", "-c", SPIN]
    with client.create("python") as box:
        box.exec(["timeout", "0.1", "sh", "-c", SPIN])
        bench.wait_for_pool()
        with injections.host_hog(bench):
            fair = box.exec(busy, timeout=3)
            assert box.exec(busy, timeout=3, wall_clock=True).timed_out
            assert box.exec(SPIN, timeout=0.2).timed_out
    assert (fair.exit_code, fair.timed_out) == (124, False)
    entries = testhost.run(f"journalctl -o json EVENT=slow_operation SANDBOX_ID={box.id} OPERATION=command")
    logged = {entry["RUN_QUEUE_USEC"]: entry["CULPRIT"] for entry in map(json.loads, entries.splitlines())}
    assert logged[str(round(fair.timing["run_queue"] * 1e6))] == f"the host process {injections.HOG}"


def test_top_trace_and_metrics_show_a_busy_sandbox(testhost, client, bench):
    with client.create("python") as box:
        box.start(SPIN)
        (activity,) = json.loads(testhost.sandboxctl("top", "--json"))["sandboxes"]
        trace = testhost.sandboxctl("trace", "--interval", "1", box.id)
    assert (activity["id"], activity["commands"]) == (box.id, 1)
    assert activity["shares"]["guest"] > activity["shares"]["guest_idle"]
    assert f"{box.id}: run queue" in trace
    assert "*" * 40 in trace
    metrics = bench.shell.run("curl -sf --unix-socket /run/sandboxd/sandboxd.sock localhost/metrics")
    assert 'reason="npf"' in metrics or 'reason="ept_violation"' in metrics
    assert 'sandboxd_memory_bytes{of="sandboxes"}' in metrics


@pytest.mark.long
def test_sandboxes_outlive_the_probes_which_come_back(client, bench):
    with client.create("python") as box:
        command = box.start(["cat"], keep_stdin=True)
        bench.shell.run("kill -KILL $(pgrep -P $(systemctl show -P MainPID sandboxd) -f loader.py)")
        assert "signal 9" in wait_for(lambda: client.status().probes.reason)
        command.write_stdin(b"still here", close=True)
        during = command.wait()
        bench.wait_for_probes()
        after = box.exec(["true"])
    assert (during.stdout, during.timing_partial) == (b"still here", True)
    assert set(during.timing) == {"run_queue", "throttled", "dispatch", "unattributed"}
    assert (set(after.timing), after.timing_partial) == (set(CAUSES), False)
