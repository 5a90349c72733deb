import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandboxd.trace.diagnosis import diagnose
from tests.support.operations import operation


def usual(count, extra=(), **fields):
    noise = random.Random(count)
    return [
        operation(
            {"guest": noise.uniform(0.09, 0.11), "run_queue/sandbox": noise.uniform(0, 0.005), **dict(extra)},
            **fields,
        )
        for _ in range(count)
    ]


@pytest.mark.parametrize(
    ("part", "verdict", "culprit", "setting"),
    [
        ("run_queue/sandbox", "host", "other sandboxes", "`density`"),
        ("run_queue/refill", "host", "pool refill", "`pool.refill_concurrency`"),
        ("run_queue/daemon", "host", "the daemon", "`host.reserved_cpus`"),
        ("run_queue/process", "host", "the host process backup", "`host.reserved_cpus`"),
        ("throttled", "host", "the CPU quota", "`limits.cpu_quota`"),
        ("page_fault/disk", "host", "snapshot pages read back from disk", "`host.memory_overcommit`"),
        ("device_io/limit", "host", "the sandbox's disk or network rate limit", "`limits.disk_bandwidth`"),
        ("device_io/disk", "host", "the host's disk", "`store`"),
        ("page_fault/cpu", "workload", "memory touched for the first time", "`prefault`"),
        ("kvm_exit", "workload", "the guest's cpuid exits", "`sandboxctl trace`"),
        ("guest_idle", "workload", "the code sleeps or waits", "sleeps"),
        ("unattributed", "unknown", "not measured", "`sandboxctl status`"),
    ],
)
def test_a_tail_is_put_down_to_its_cause(part, verdict, culprit, setting):
    slow = usual(5, {part: 0.5}, process="backup", exit_reason="cpuid")
    found = diagnose(usual(95) + slow)
    first = found.causes[0]
    assert (found.verdict, first.cause, first.culprit) == (verdict, part.split("/")[0], culprit)
    assert first.excess == pytest.approx(0.5, rel=0.02)
    assert setting in first.advice
    assert ("host is innocent" in found.summary) == (verdict == "workload")
    assert {example.sandbox for example in found.slowest} == {op.sandbox for op in slow}


def test_one_sandboxs_waits_are_all_told_though_another_command_was_slower():
    parts = [{"guest": 0.1}, {"guest": 0.1, "wake": 0.6}, {"guest": 9.0, "run_queue/sandbox": 0.2}]
    found = diagnose([operation(it, sandbox="sb-one") for it in parts])
    assert found.causes[0].cause == "guest"
    assert "The host's part in all 3 operations: wake 600 ms, run_queue 200 ms." in found.notes


def test_a_storms_switching_is_not_taken_for_computing():
    found = diagnose(usual(95) + usual(5, {"guest": 1.1, "kvm_exit": 0.4}, exit_reason="cpuid"))
    assert (found.causes[0].cause, found.causes[0].excess) == ("kvm_exit", pytest.approx(1.4, rel=0.02))
    assert diagnose(usual(95) + usual(5, {"guest": 1.1, "kvm_exit": 0.1})).causes[0].cause == "guest"


def test_noise_blames_nobody():
    creates = [operation({"pool/hit": seconds}, kind="create") for seconds in [0.001] * 90 + [0.02] * 10]
    assert diagnose(usual(100) + creates).verdict == "none"


def test_the_host_is_not_called_innocent_when_it_added_much():
    found = diagnose(usual(95) + usual(5, {"guest": 1.0, "throttled": 0.4}))
    assert found.verdict == "workload"
    assert "innocent" not in found.summary
    assert "The host added 40" in found.summary


def test_a_long_program_is_no_tail_of_short_ones():
    assert diagnose(usual(95, program="ls") + usual(5, {"guest": 9}, program="pytest")).verdict == "none"


def test_a_host_that_slows_everything_is_blamed_without_a_baseline():
    found = diagnose(usual(50, {"run_queue/sandbox": 0.7}))
    assert (found.verdict, found.causes[0].cause) == ("host", "run_queue")


def test_a_step_that_is_slow_throughout_is_compared_with_others():
    found = diagnose(usual(50, {"guest_idle": 0.7}), usual(50))
    assert (found.verdict, found.baseline, found.causes[0].cause) == ("workload", "others", "guest_idle")


def test_a_lighter_workload_of_the_same_name_does_not_hide_a_tail():
    step = usual(45, {"guest": 2}) + usual(5, {"guest": 2, "throttled": 1})
    assert diagnose(step, usual(50)).causes[0].cause == "throttled"


def test_one_sandbox_is_compared_with_others():
    assert diagnose(usual(1, {"guest": 0.5}), usual(20)).causes[0].cause == "guest"


def test_rollouts_add_up_a_sandboxes_operations():
    def rollout(name, wait):
        return [operation({"pool": wait}, kind="create", sandbox=name), *usual(3, sandbox=name)]

    operations = [op for i in range(20) for op in rollout(f"box{i}", 2.0 if i == 7 else 0.001)]
    found = diagnose(operations, rollouts=True)
    assert (found.count, found.unit, found.slowest[0].sandbox) == (20, "rollout", "box7")
    assert found.causes[0].culprit == "an empty pool"


def test_caveats_are_counted():
    found = diagnose(usual(3, partial=True) + usual(2, overlapped=True) + usual(1, outcome="timed_out"))
    assert [note[:6] for note in found.notes] == ["3 of 6", "2 of 6", "1 of 6"]


PARTS = st.dictionaries(
    st.sampled_from(["guest", "throttled", "pool", "of/a_later_version"]), st.floats(0, 100)
)
OPERATIONS = st.lists(
    st.builds(
        operation, PARTS, kind=st.sampled_from(["create", "command"]), sandbox=st.sampled_from(["", "a", "b"])
    )
)


@given(OPERATIONS, OPERATIONS, st.booleans())
def test_any_history_has_a_diagnosis(selected, others, rollouts):
    found = diagnose(selected, others, rollouts=rollouts)
    excesses = [cause.excess for cause in found.causes]
    assert excesses == sorted(excesses, reverse=True)
    assert not excesses or sum(cause.share for cause in found.causes) == pytest.approx(1)
    assert found.verdict in ("none", *(cause.side for cause in found.causes[:1]))
