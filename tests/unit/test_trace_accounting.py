import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandboxd.model.command import CAUSES
from sandboxd.trace import accounting as a
from sandboxd.trace.kernel_stats import Stats, Tree

HOLDERS = ("wakeup", "sandbox", "refill", "daemon", "process", "own_vmm")


def reading(parts, **held):
    return [
        round(1e9 * s)
        for s in (*(parts.get(i, 0) for i in range(a.PARTS)), *(held.get(h, 0) for h in HOLDERS))
    ]


def causes(parts):
    return {cause: round(seconds, 6) for cause, seconds in a.by_cause(parts).items() if seconds > 1e-9}


def test_a_wake_takes_the_disk_and_the_faults_that_its_pages_could_explain():
    parts = {"guest": 1.0, "kvm_exit": 0.5, "page_fault/disk": 2.0, "page_fault/cpu": 3.0, "guest_idle": 1.0}
    a.name_wake(parts, read_back=4000 * 4096)
    assert (parts["wake"], parts["page_fault/disk"], parts["page_fault/cpu"]) == (4, 0, 1)
    assert a.taken_by_host(parts) == a.taken_by_wake(parts) == 5.5
    a.name_shortage(parts, 7.5, stalled=5.25)
    assert (parts["memory_pressure"], parts["kvm_exit"], sum(parts.values())) == (1.25, 0.25, 7.5)


def test_a_quota_is_taken_out_of_the_run_queue():
    parts = a.probe_parts(reading({a.GUEST: 1, a.QUEUE: 3}, wakeup=2, sandbox=1), 4, throttled=2)
    assert causes(parts) == {"guest": 1, "throttled": 2, "run_queue": 1}
    assert parts["run_queue/sandbox"] == pytest.approx(1)
    assert a.taken_by_host(parts) == pytest.approx(3)


def test_the_throttling_of_other_threads_is_not_the_vcpus():
    parts = a.probe_parts(reading({a.QUEUE: 1, a.HALTED: 3}, wakeup=1), 4, throttled=3.5)
    assert causes(parts) == {"throttled": 1, "guest_idle": 3}


def test_an_unknown_is_left_out():
    assert "throttled" not in a.probe_parts(reading({a.GUEST: 1}), 1, None)
    assert a.fallback_parts(Stats(), 1) == {}
    assert a.fallback_parts(Stats(ran=0.5, waited=0.25), 1) == {"run_queue": 0.25}


def test_an_idle_vcpu_does_not_dilute_a_busy_one():
    parts = a.probe_parts(reading({a.GUEST: 1, a.QUEUE: 1, a.HALTED: 4}, sandbox=1), 3, 0)
    assert causes(parts) == {"guest": 1, "run_queue": 1, "guest_idle": 1}


def test_vcpus_that_wait_side_by_side_earn_the_time_once():
    parts = a.probe_parts(reading({a.GUEST: 2, a.QUEUE: 6}, sandbox=6), 2, 0)
    assert a.taken_by_host(parts) == pytest.approx(1.5)
    assert a.fallback_parts(Stats(ran=2, waited=6), 2) == {"run_queue": 1.5}


def test_transport_comes_out_of_idleness_only():
    parts = {"guest": 1.0, "guest_idle": 0.5}
    a.add_dispatch(parts, duration=1.6, window=1.5, guest_seconds=1.3)
    assert causes(parts) == {"guest": 1, "guest_idle": 0.3, "dispatch": 0.3}
    liar = {"guest": 1.0, "guest_idle": 0.5}
    a.add_dispatch(liar, duration=1.6, window=1.5, guest_seconds=0)
    assert causes(liar) == {"guest": 1, "dispatch": 0.6}


def test_dispatch_is_not_the_remainder():
    parts = {"run_queue": 1.0}
    a.add_dispatch(parts, duration=5.1, window=5, guest_seconds=1)
    assert causes(parts) == {"run_queue": 1, "dispatch": 0.1, "unattributed": 4}


@given(
    st.lists(st.integers(0, 10**11), min_size=a.PARTS + len(HOLDERS), max_size=a.PARTS + len(HOLDERS)),
    st.floats(1e-6, 100),
    st.none() | st.floats(0, 100),
    st.floats(0, 1e9),
)
def test_parts_are_never_negative_and_add_up(counts, window, throttled, guest_seconds):
    parts = a.probe_parts(counts, window, throttled)
    assert a.taken_by_host(parts) <= window + 1e-9
    a.add_dispatch(parts, window + 0.01, window, guest_seconds)
    assert min(parts.values()) >= 0
    assert sum(parts.values()) == pytest.approx(window + 0.01)
    assert set(a.by_cause(parts)) <= set(CAUSES)


@pytest.mark.parametrize(
    ("threads", "reaped", "host_busy", "taken"),
    [
        pytest.param([(2.0, 8.0)], 0.0, 20.0, 8.0, id="behind other processes"),
        pytest.param([(2.0, 8.0)], 0.0, 2.0, 8.0, id="behind a quota around the daemon"),
        pytest.param([(0.01, 0.04)], 1.99, 20.0, 8.0, id="processes that have ended"),
        pytest.param([(0.004, 0.996)] * 500, 0.0, 2.0, 0.0, id="a crowd of its own, then sleep"),
        pytest.param([(0.01, 1.0)], 1.99, 2.0, 0.0, id="a crowd of its own that has ended"),
    ],
)
def test_without_a_cgroup_only_waits_that_others_caused_are_the_hosts(threads, reaped, host_busy, taken):
    now = Tree(reaped + sum(ran for ran, _ in threads), dict(enumerate(threads)), host_busy)
    assert a.estimate_waiting(Tree(), now, 10.0, 1, 2) == pytest.approx(taken, abs=0.01)
