"""Sandboxes are parked, woken and forked, and the daemon is killed, at random. No byte of a heap is lost."""

import os
import random
import time
from collections import Counter

import pytest

from tests.support.heap import Heap
from tests.support.soak import SCALE
from tests.support.waiting import wait_for

pytestmark = [pytest.mark.host, pytest.mark.long]

MOST_ALIVE = 4


@pytest.mark.parametrize("workers", [1, 2])
def test_no_byte_of_any_heap_is_lost(testhost, workers):
    dice, done = random.Random(int(os.environ.get("SOAK_SEED", workers))), Counter()

    def park(heap):
        heap.check(20 << 20, change=True)  # enough of its own to be parked
        # Half of the time the next step comes while the parking is under way.
        least = dice.choice([0.01, 8])
        wait_for(lambda: (use := client.memory(heap.box.id)).parked > least * use.private, step=0.3)

    def fork(heap):
        if len(heaps) == MOST_ALIVE:
            (ended := dice.choice([other for other in heaps if other is not heap])).check()
            ended.box.destroy()
            heaps.remove(ended)
        (child,) = heap.box.fork(1, ttl=86400)
        heaps.append(heap.in_fork(child))

    def kill_the_daemon(_):
        time.sleep(dice.uniform(0, 3))
        testhost.crash()

    def touch(heap):
        heap.check(1 << 20, change=True)

    testhost.restart(f'leases.park_after = "1s"\nworkers = {workers}')
    with testhost.client() as client:
        heaps = [Heap(client.create("python", ttl=86400), 24, seed=0)]
        try:
            for _ in range(3 + SCALE // 2):
                heap, after = dice.choice(heaps), [fork, kill_the_daemon, touch]
                for step in (park, *dice.sample(after, 2)):
                    step(heap)
                    done[step.__name__] += 1
            for heap in heaps:
                heap.check()
        finally:
            for heap in heaps:
                heap.box.destroy()
            testhost.restart("")
    print(done)
    testhost.audit()
