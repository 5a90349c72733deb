"""What `why` and the journal tell an operator can be acted on, and does not contradict itself."""

import os
import subprocess

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandboxd.cli.sandboxctl.why import _explain
from sandboxd.trace.diagnosis import diagnose
from sandboxd.trace.processes import KERNEL, HostProcess, identify
from sandboxd.trace.slow_log import SlowLog
from tests.support.operations import operation


def blamed(*processes):
    slow = [
        operation({"run_queue/process": 1.0}, process=name, process_pid=pid, process_owner=owner)
        for name, pid, owner in processes
    ]
    return diagnose([operation({"guest": 0.1}) for _ in range(60)] + slow).causes[0]


def test_a_process_to_stop_has_its_pid_and_owner():
    cause = blamed(identify(os.getpid(), "fc_vcpu 0"))
    assert f"pid {os.getpid()}, user {psutil.Process().username()}" in cause.culprit
    assert "fc_vcpu" not in cause.culprit and "stop it" in cause.advice


def test_nobody_is_told_to_stop_what_has_ended_or_is_the_kernel():
    with subprocess.Popen(["true"]) as child:
        child.wait()
    for process in (identify(child.pid, "fc_vcpu 0"), identify(0, "cc1"), HostProcess("kswapd0", 90, KERNEL)):
        cause = blamed(process)
        assert "stop" not in cause.advice and "fc_vcpu" not in cause.culprit


def test_processes_of_one_name_count_together():
    assert "cc1 (pid 8" in blamed(("backup", 7, "user a"), ("cc1", 0, ""), ("cc1", 8, "user b")).culprit


def test_one_sandboxes_slowest_is_its_longest(capsys):
    _explain(diagnose([operation({"pool/hit": 0.0027}, kind="create"), operation({"guest": 1.1})]))
    assert "p99 1.1 s.\nThe slowest took 1.1 s.\n" in capsys.readouterr().out


def test_a_delayed_short_operation_is_not_called_the_slowest(capsys):
    _explain(diagnose([operation({"pool": 0.5}, kind="create"), operation({"guest": 1.1})]))
    printed = capsys.readouterr().out
    assert "The most delayed took 500 ms" in printed and "slowest" not in printed.lower()


@given(
    st.lists(
        st.tuples(st.sampled_from("abc"), st.sampled_from(["guest", "pool"]), st.floats(0, 9)), min_size=1
    )
)
def test_those_called_the_slowest_are_the_longest(made):
    found = diagnose([operation({part: seconds}, program=program) for program, part, seconds in made])
    assert found.slow_are_longest or found.verdict != "none"
    if found.slow_are_longest:
        longest = sorted(seconds for _, _, seconds in made)[-found.slow_count :]
        assert found.slow == pytest.approx(sum(longest) / len(longest))


def test_a_warning_carries_the_callers_labels(capsys):
    SlowLog(1.0).add(operation({"build": 5.0}, kind="create", labels={"step": "412\n"}))
    assert capsys.readouterr().err.endswith("""(the template's build) {"step":"412\\n"}\n""")
