"""Guests that misbehave, and a host that runs out, beside a guest whose results must stay right."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from sandboxd import HostOverloaded, SandboxLost
from tests.support.soak import SCALE, rollout
from tests.support.testhost import HOLDER
from tests.support.waiting import wait_for_full_pool

pytestmark = pytest.mark.host

# Borrows each of the agent's descriptors (pidfd_getfd), and writes junk to the sockets among them.
GARBAGE = """
import ctypes, os, stat, time
agent = os.pidfd_open(1)
for number in map(int, os.listdir("/proc/1/fd")):
    try:
        copy = ctypes.CDLL(None).syscall(438, agent, number, 0)
        if stat.S_ISSOCK(os.fstat(copy).st_mode):
            os.write(copy, b"\\xff" * 4096)
    except OSError:
        pass
time.sleep(600)
"""


def fork_bomb(box):
    assert box.exec(
        ["bash", "-c", "f() { f | f & }; f; sleep 600; sleep 600; while :; do :; done"], timeout=8
    ).timed_out
    rollout(box)


def memory_filling(box):
    assert box.exec(["tail", "/dev/zero"]).oom_killed
    rollout(box)


def disk_filling(box):
    result = box.exec("fallocate -l $(($(df -B1 --output=avail . | tail -1) - 9000000)) a; cat /dev/zero >b")
    assert b"No space left" in result.stderr
    assert box.exec(["rm", "a", "b"]).ok
    rollout(box)


def output_flood(box):
    # A first command can spend all of a short time-out in the emulator's page faults.
    assert box.exec("yes | head -n 1").stdout == b"y\n"
    result = box.exec(["yes"], timeout=3, max_output=1 << 16)
    assert result.timed_out and result.truncated and len(result.stdout) == 1 << 16


def console_flood(box):
    assert box.exec("yes >/dev/console", timeout=3).timed_out
    rollout(box)


def killing_the_agent(box):
    assert box.exec("kill -KILL 1; kill -STOP 1; kill -KILL -1; true").exit_code in (0, 137)
    rollout(box)


def reboot(box):
    assert box.exec(["python3", "-S", "-c", "import ctypes; ctypes.CDLL(None).reboot(0x1234567)"]).crashed


def garbage_on_vsock(box):
    with pytest.raises(SandboxLost, match="agent sent"):
        box.exec(["python3", "-S", "-c", GARBAGE])


QUICK = (output_flood, killing_the_agent, garbage_on_vsock)
SLOW = (fork_bomb, memory_filling, disk_filling, console_flood, reboot)


@pytest.fixture
def client(testhost):
    with testhost.client() as client:
        yield client
    testhost.audit()


@contextmanager
def good_neighbours(client):
    """One on each node, so that one shares the bad guest's CPU."""
    done = threading.Event()

    def work(box):
        while True:
            rollout(box)
            assert box.exec(["rm", "turns"], timeout=30).ok
            if done.wait(0.3):
                return

    with client.create_group("python", 2) as group, ThreadPoolExecutor() as pool:
        workers = [pool.submit(work, box) for box in group]
        try:
            yield
        finally:
            done.set()
        for worker in workers:
            worker.result()


@pytest.mark.long
def test_a_bad_guest_harms_only_itself(client):
    with good_neighbours(client):
        for misbehave in QUICK + (SLOW if SCALE > 1 else ()):
            with client.create("python") as box:
                misbehave(box)
            print(f"\n{misbehave.__name__}: contained", end="")


def test_a_full_disk_fails_loudly_and_damages_nothing(testhost, client):
    wait_for_full_pool(client)
    filler = f"{testhost.store}/filler"
    with client.create("python") as box:
        try:
            # Writing to the very end makes XFS give up what it had yet to free.
            testhost.run(f"""
                fallocate -l 20M {filler}.spare
                fallocate -l $(($(df -B1 --output=avail {testhost.store} | tail -1) - 5000000)) {filler}
                cat /dev/zero >>{filler}; rm {filler}.spare""")
            with pytest.raises(HostOverloaded, match="too full to save"):
                box.checkpoint("too-large")
            with pytest.raises(HostOverloaded, match="was full"):
                box.exec("dd if=/dev/zero of=big bs=1M count=40 conv=fsync")
        finally:
            testhost.run(f"rm {filler}")
    assert not client.checkpoints()
    with client.create("python") as box:
        rollout(box)


@pytest.mark.long
def test_the_holders_memory_limit_costs_a_sandbox_and_not_the_holder(testhost, client):
    limit = "systemctl set-property --runtime sandboxd-holder MemoryMax="
    assert int(testhost.run(f"cat {HOLDER}/memory.max")) < client.status().host.memory
    pids = testhost.pids()
    with client.create("python") as box:
        assert box.exec("dd if=/dev/zero of=/dev/null bs=64M count=1").ok
        command = box.start(["sleep", "600"])
        wait_for_full_pool(client)
        # Under what cannot be dropped. Just over it, the kernel would thrash for a time that varies.
        kinds = dict(map(str.split, testhost.run(f"cat {HOLDER}/memory.stat").splitlines()))
        try:
            testhost.run(f"{limit}{int(kinds['anon']) + int(kinds['kernel']) - (20 << 20)}")
            with pytest.raises(SandboxLost, match="signal 9"):
                command.wait()
        finally:
            testhost.run(f"{limit}90%")
    assert testhost.pids() == pids
