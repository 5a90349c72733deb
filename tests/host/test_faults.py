"""What the guest does to itself is a result. What happens to it is a typed error."""

import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from sandboxd import HostOverloaded, SandboxCrashed, SandboxLost
from tests.support.testhost import HOLDER, JAILS
from tests.support.waiting import wait_for, wait_for_full_pool


@pytest.fixture
def impatient(testhost):
    testhost.configure('timeouts = { guest = "8s", restore = "24s" }\npool.size = 0')
    yield
    testhost.configure("")


@pytest.mark.parametrize("trigger", ["b", "c"], ids=["reboot", "panic"])
def test_a_guest_that_brings_itself_down_gets_a_result(client, trigger):
    with client.create("python") as box:
        assert box.exec(f"echo {trigger} >/proc/sysrq-trigger; sleep 600").crashed
        assert box.exec(["true"]).crashed
        with pytest.raises(SandboxCrashed):
            box.read("/etc/passwd")


def test_a_killed_vmm_is_an_error_and_never_a_result(testhost, client):
    with client.create("python") as box:
        command = box.start(["sleep", "600"])
        testhost.run(f"kill -KILL {box.info.pid}")
        with pytest.raises(SandboxLost, match="signal 9") as caught:
            command.wait()
        assert caught.value.retryable


def test_a_hung_vmm_is_an_error_within_the_deadline(testhost, client, impatient):
    with client.create("python") as box:
        testhost.run(f"kill -STOP {box.info.pid}")
        with pytest.raises(SandboxLost, match="did not answer within 8 s") as caught:
            box.exec(["true"])
        assert caught.value.origin == "host"


@pytest.mark.long
def test_code_that_stops_or_kills_the_agent_is_blamed_for_it(client, impatient):
    # PTRACE_ATTACH stops it. With no address space, it cannot keep any output.
    stop = "import ctypes, time; ctypes.CDLL(None).ptrace(16, 1, 0, 0); time.sleep(600)"
    kill = "import resource; resource.prlimit(1, resource.RLIMIT_AS, (1, 1)); print('x' * 900000)"
    with client.create("python") as box, pytest.raises(SandboxLost) as caught:
        box.exec(["python3", "-S", "-c", stop])
    assert (caught.value.origin, caught.value.retryable) == ("sandbox", False)
    with client.create("python") as box:
        assert box.exec(["python3", "-S", "-c", kill]).crashed


def test_a_late_reader_does_not_time_out_a_lossless_command(client):
    with client.create("python") as box:
        job = box.start(["head", "-c", "200000", "/dev/zero"], lossless=True, max_output=65536, timeout=5)
        time.sleep(7)
        assert list(job.output())[-1].result.ok


def test_broken_pool_members_are_never_handed_out(testhost, client):
    wait_for_full_pool(client)
    before = client.status().counters["pool_discards"]
    broken = testhost.run("pids=$(pgrep -x firecracker); kill -KILL $pids; echo $pids").split()
    wait_for(lambda: client.status().counters["pool_discards"] - before == len(broken))
    with client.create("python") as box:
        assert str(box.info.pid) not in broken and box.exec(["true"]).ok


def test_output_is_whole_when_the_daemon_is_slow_to_take_it(testhost, client):
    """The host's end of vsock fills up, which is where Firecracker can repeat bytes."""
    data = random.Random(3).randbytes(1 << 20)
    daemon = testhost.pids()[0]
    stutter = f"for i in $(seq 20); do kill -STOP {daemon}; sleep 0.1; kill -CONT {daemon}; sleep 0.03; done"
    with client.create("python") as box, ThreadPoolExecutor() as pool:
        box.write("data", data)
        stuttering = pool.submit(testhost.run, stutter)
        while not stuttering.done():
            assert box.read("data") == data
            assert box.exec(["cat", "data"]).stdout == data
        stuttering.result()


def test_each_node_has_a_restorer_whose_death_costs_no_sandbox(testhost, client):
    def restorers():
        return testhost.run(f"cat {HOLDER}/node*/restorer/cgroup.procs").split()

    wait_for_full_pool(client)
    with client.create("python") as old:
        before = restorers()
        allowed = [testhost.run(f"grep Cpus_allowed_list /proc/{pid}/status").split()[1] for pid in before]
        assert allowed == [node.cpus for node in client.status().nodes]
        testhost.run(f"kill -KILL {' '.join(before)}")
        with client.create_group("python", 2 * len(before) + 1) as boxes:
            assert all(box.exec(["true"]).ok for box in (old, *boxes))
    wait_for(lambda: len(set(restorers()) - set(before)) == len(before))


@pytest.mark.long
def test_what_a_restart_must_keep_and_what_the_audit_must_clear(testhost, client):
    """A full disk's mark, a capture's memory limit, a jail that nobody owns, and the store's own programs."""
    filler = f"{testhost.store}/filler"
    with client.create("python") as box:
        limit = f"{box.info.cgroup}/memory.max"
        usual = testhost.run(f"cat {limit}")
        try:
            free = f"$(df -B1 --output=avail {testhost.store} | tail -1)"
            testhost.run(f"fallocate -l $(({free} - 30000000)) {filler}")
            with pytest.raises(HostOverloaded, match="full"):
                box.exec(["false"])
        finally:
            testhost.run(f"rm -f {filler}; echo {3 * box.info.memory} >{limit}")
        testhost.crash()
        with pytest.raises(HostOverloaded, match="was full"):
            box.exec(["false"])
        wait_for(lambda: testhost.run(f"cat {limit}") == usual, "the usual memory limit")
    client.wait_for_template("python")
    testhost.run(f"mkdir -p {JAILS}/firecracker/sb-0123/root; rm -r {testhost.store}/bin")
    with client.create_group("python", len(client.status().nodes) + 1) as boxes:
        assert boxes[-1].exec(["false"]).exit_code == 1
    wait_for(lambda: client.status().counters["leftovers_cleared"], "the audit")
