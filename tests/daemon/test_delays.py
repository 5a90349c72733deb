"""Waits for the daemon or a reader, as the agent counts them, and code that tries to gain by them."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from sandboxd import SandboxdError
from tests.support.waiting import wait_for

MIB = 1 << 20
SPIN = "while :; do :; done"


@pytest.fixture
def box(local_daemon):
    with local_daemon.client() as client, client.create("python") as box:
        yield box


def agent_of(box):
    return psutil.Process(box.info.pid).children()[0]


def read_on(pieces):
    size = 0
    for piece in pieces:
        size += len(piece.stdout)
    return size, piece.result


def test_a_stalled_daemon_times_out_only_code_that_was_not_waiting_for_it(local_daemon, box):
    gate = "touch $0; until test -e go; do sleep 0.05; done; "
    scripts = {"reads": "wc -c", "ignores": "sleep 4", "sips": "head -c 100 >/dev/null; sleep 4"}
    with ThreadPoolExecutor() as pool:
        calls = {
            name: pool.submit(box.exec, ["sh", "-c", gate + script, name], stdin=bytes(MIB), timeout=3)
            for name, script in scripts.items()
        }
        workspace = f"/proc/{agent_of(box).pid}/root/workspace"
        wait_for(lambda: box.exec(["ls", *scripts]).ok)
        local_daemon.process.send_signal(signal.SIGSTOP)
        try:
            open(f"{workspace}/go", "w").close()
            time.sleep(3.5)
        finally:
            local_daemon.process.send_signal(signal.SIGCONT)
        assert (calls["reads"].result().stdout, calls["reads"].result().ok) == (b"1048576\n", True)
        assert calls["ignores"].result().timed_out and calls["sips"].result().timed_out


def test_a_late_reader_excuses_only_a_command_that_is_blocked(box):
    def start(script):
        pieces = box.start(f"echo; {script}", lossless=True, max_output=MIB, timeout=1).output()
        next(pieces)
        return pieces

    blocked, idle = start("head -c 3000000 /dev/zero"), start("head -c 500000 /dev/zero; sleep 600")
    spinning = start(f"yes & {SPIN}")
    wait_for(lambda: not box.exec(["pgrep", "-f", "^sleep 600|^yes"]).ok, step=0.2)
    time.sleep(1)
    assert read_on(blocked)[1].ok
    assert read_on(idle)[1].timed_out and read_on(spinning)[1].timed_out


def test_a_lossless_flood_times_out_read_or_not(box):
    assert read_on(box.start(["yes"], lossless=True, timeout=0.1).output())[1].timed_out
    assert box.start(["yes"], lossless=True, timeout=0.1).wait().timed_out


def test_waiting_for_stdin_that_the_caller_has_not_sent_counts(box):
    job = box.start(["cat"], stdin=bytes(MIB // 8), keep_stdin=True, timeout=0.5)
    job.write_stdin(bytes(MIB // 4))
    assert job.wait().timed_out


def test_a_sandbox_whose_processes_sleep_is_sampled_seldom(box):
    box.start("for i in $(seq 50); do sleep 600 & done; wait")
    agent = agent_of(box)

    def wakes_in_a_second():
        before = agent.num_ctx_switches().voluntary
        time.sleep(1)
        return agent.num_ctx_switches().voluntary - before

    wait_for(lambda: wakes_in_a_second() < 12)
    assert box.exec(["tail", "/dev/zero"], memory_limit=32 * MIB).oom_killed


def test_a_silent_agent_is_blamed_on_whoever_stopped_it(start_daemon):
    with start_daemon('timeouts.guest = "1s"').client() as client:
        box = client.create("python")
        assert box.exec(["true"]).ok
        agent_of(box).suspend()
        with pytest.raises(SandboxdError, match="did not answer") as caught:
            box.exec(["true"])
        assert (caught.value.origin, caught.value.retryable) == ("host", True)


def test_code_cannot_get_the_agent_killed_by_lowering_its_limits(box):
    assert b"not permitted" in box.exec("prlimit --pid 1 --cpu=0").stderr
    assert box.exec("prlimit --pid 1 --cpu && prlimit --pid $$ --cpu=100").ok
