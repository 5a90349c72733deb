import queue
import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from sandboxd import HostOverloaded, SandboxLost
from tests.support.soak import SCALE, assert_level, census, list_workers, rollout
from tests.support.waiting import wait_for

CALLERS = 4


def is_firecracker(client):
    return client.status().backend == "firecracker"


@pytest.fixture(params=[1, pytest.param(3, marks=pytest.mark.long)], ids="{} workers".format)
def workers(request, daemon):
    # The probes' compiler would take most of each short life of the daemon.
    daemon.configure(f"workers = {request.param}\ntrace.probes = false\npool.size = 1")
    if request.param > 1:
        daemon.crash()
    yield request.param
    if request.param > 1:
        daemon.configure("")
        daemon.crash()


def test_kills_lose_nothing_acknowledged(daemon, workers):
    dice, done = random.Random(5), threading.Event()
    handed_out, victims, losses = [], set(), {}
    wanted, volunteers = threading.Semaphore(0), queue.SimpleQueue()

    def work():
        while not done.is_set():
            with client.create("python") as box:
                handed_out.append(box.id)
                try:
                    rollout(box, turns=3)
                    if wanted.acquire(blocking=False):  # it works on until the kill lands
                        volunteers.put(box.info.pid)
                        while not done.is_set():
                            assert box.exec(["rm", "turns"]).ok
                            rollout(box)
                except SandboxLost as error:
                    losses[box.info.pid] = error

    before = census(daemon)
    with daemon.client(retry_for=600) as client, ThreadPoolExecutor(CALLERS) as pool:
        pace = 1.5 if is_firecracker(client) else 0.2
        callers = [pool.submit(work) for _ in range(CALLERS)]
        try:
            for _ in range(SCALE):
                time.sleep(dice.uniform(0, pace))
                wanted.release()
                victims.add(pid := volunteers.get(timeout=300))
                daemon.run(f"kill -KILL {pid}")
                time.sleep(dice.uniform(0, pace))
                if workers > 1:
                    victim = dice.choice(daemon.run(list_workers(daemon.pids()[0])).split())
                    daemon.run(f"kill -KILL {victim}")
                    client.list()  # which waits for every worker
                    time.sleep(dice.uniform(0, pace))
                daemon.crash()
                assert not any(caller.done() and caller.result() for caller in callers)
        finally:
            done.set()
        for caller in callers:
            caller.result()
    print(
        f"\n{SCALE} kills of each kind in {len(handed_out)} rollouts; {len(losses)} saw their sandbox killed"
    )
    assert len(set(handed_out)) == len(handed_out)
    assert not {pid: error for pid, error in losses.items() if pid not in victims}
    assert_level(before, census(daemon))


def test_ten_times_capacity_is_served_or_refused_cleanly(daemon):
    density, rounds = 3, 1 + SCALE // 25
    daemon.configure(f"density = {density}\nlimits.queue = {density}")
    outcomes, gate = Counter(), threading.Event()

    def offer():
        try:
            with client.create("python") as box:
                gate.wait()
                rollout(box)
                return "served"
        except HostOverloaded as error:
            assert error.retryable and "try again" in error.hint
            return "refused"

    with daemon.client() as client, ThreadPoolExecutor(10 * density) as pool:
        for _ in range(rounds):
            gate.clear()
            offers = [pool.submit(offer) for _ in range(10 * density)]
            try:
                wait_for(lambda offers=offers: sum(offer.done() for offer in offers) == 8 * density)
                wait_for(lambda: (status := client.status()).leased == status.queued == density)
            finally:
                gate.set()
            outcomes.update(offer.result() for offer in offers)
    assert outcomes == {"served": 2 * density * rounds, "refused": 8 * density * rounds}
