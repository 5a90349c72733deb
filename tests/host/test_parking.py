"""Parking and memory pressure on real cgroups and swap. tests/engine/test_memory.py has the policy."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from sandboxd import SandboxLost
from sandboxd.model.units import MIB
from tests.support.heap import Heap
from tests.support.testhost import HOLDER
from tests.support.waiting import wait_for, wait_for_full_pool

PARKED = "/var/lib/sandboxd/parked"


@pytest.fixture
def parks_soon(testhost):
    testhost.configure('leases.park_after = "1s"')
    yield
    testhost.configure("")


def wait_until_parked(client, box):
    wait_for(lambda: (use := client.memory(box.id)).parked > 8 * use.private, "it to be parked", step=0.5)


@pytest.mark.parametrize("crash", [False, pytest.param(True, marks=pytest.mark.long)], ids=["quiet", "crash"])
def test_a_parked_sandbox_keeps_everything_and_its_wake_is_not_held_against_it(
    testhost, client, parks_soon, crash
):
    with client.create("python") as box:
        heap = Heap(box, 32, seed=1)
        terminal = box.start("exec 3<>f; rm f; echo kept >&3; read x; cat /dev/fd/3", terminal=(24, 80))
        usual = max(heap.check().duration for _ in range(2))
        uptime, asked = float(box.exec("cut -d' ' -f1 /proc/uptime").stdout), time.monotonic()
        wait_until_parked(client, box)
        charged = f"cat {box.info.cgroup}/memory.current"
        wait_for(lambda: int(testhost.run(charged)) < 8 * MIB, "its page cache to go too", step=0.5)
        assert testhost.run(f"stat -c '%U %a' {PARKED} {PARKED}/*").split() == ["root", "700", "root", "600"]

        if crash:
            testhost.crash()
        wait_for(lambda: client.status().probes.state == "on", step=0.5)
        woken = heap.check(timeout=4 * usual)
        assert woken.timing["wake"] > 0 and not woken.timed_out
        assert "wake" in [cause.cause for cause in client.why(sandbox=box.id).causes]
        before = time.monotonic()
        passed = float(box.exec("cut -d' ' -f1 /proc/uptime").stdout) - uptime
        assert before - asked - 0.5 < passed < time.monotonic() - asked + 2
        terminal.write_stdin("\n")
        assert b"kept" in terminal.wait().stdout
    wait_for(lambda: not testhost.run(f"ls {PARKED}; sed 1d /proc/swaps"), "the swap files to go", step=1)


@pytest.mark.long
def test_a_parked_guests_timer_fires_and_a_busy_guest_is_left_alone(client, parks_soon):
    with client.create("python") as sleeper, client.create("python") as worker:
        for box in (sleeper, worker):
            Heap(box, 32, seed=2)
        worker.start("while :; do :; done")
        job = sleeper.start("sleep 20; echo rang")
        wait_until_parked(client, sleeper)
        assert job.wait().stdout == b"rang\n"
        assert client.memory(worker.id).parked == 0


@pytest.mark.long
def test_the_wake_is_excused_without_the_probes_too(testhost, client, parks_soon):
    testhost.configure('leases.park_after = "1s"\ntrace.probes = false')
    with client.create("python") as box:
        heap = Heap(box, 32, seed=3)
        wait_until_parked(client, box)
        assert heap.check().timing["wake"] > 0


@pytest.mark.long
@pytest.mark.parametrize("settings", ["", "leases.park_space = 0", "workers = 2"])
def test_guests_that_all_grow_at_once_never_meet_the_oom_killer(testhost, client, settings):
    def grow(seed):
        try:
            with client.create("python") as box:
                heap = Heap(box, 150, seed)
                return heap.check()
        except SandboxLost as error:
            return error

    limit = "systemctl set-property --runtime sandboxd-holder MemoryMax="
    kills = f"grep -w oom_kill {HOLDER}/memory.events"
    testhost.restart(settings)
    wait_for_full_pool(client)
    before = testhost.run(kills)
    testhost.run(f"{limit}500M")
    try:
        with ThreadPoolExecutor(4) as threads:
            outcomes = list(threads.map(grow, range(4)))
    finally:
        testhost.run(f"{limit}90%")
        testhost.restart("")
    lost = [outcome for outcome in outcomes if isinstance(outcome, SandboxLost)]
    assert 0 < len(lost) < 4, outcomes
    assert all("ran out of memory" in error.message and error.retryable for error in lost), lost
    assert testhost.run(kills) == before
