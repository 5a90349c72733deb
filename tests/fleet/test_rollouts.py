"""A fleet at full size: 1,000 rollouts, while nodes die and restart. With -s it prints its figures."""

import asyncio
import itertools
import signal
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from sandboxd import AsyncClient, Client, NodeLost
from tests.support.fleet import Balancer, Fleet
from tests.support.fronts import verl_client
from tests.support.local import RUN_CODE_TOKEN, SANDBOXES_TOKEN
from tests.support.waiting import wait_for

pytestmark = [pytest.mark.long, pytest.mark.timeout(3600)]
ROLLOUTS = 1000
DENSITIES = (4, 8, 12)
# The model's turn. Without it the two cores, and not the densities, would be the nodes' capacity.
THINKING = 1.0


async def roll_out(url, at_once, midway=None):
    """Each rollout's sandbox, when its create returned, and its error. A create that fails raises."""
    done, numbers = [], iter(range(ROLLOUTS))

    async def worker(client):
        for number in numbers:
            async with client.create("python") as box:
                leased, error = time.monotonic(), None
                try:
                    await box.write("n", str(number))
                    if number >= ROLLOUTS // 2 and midway:
                        midway(box.id)
                    await asyncio.sleep(THINKING)
                    assert (await box.exec("echo $(($(cat n) * 7))")).stdout == b"%d\n" % (number * 7)
                except NodeLost as lost:
                    error = lost
            done.append((box.id, leased, error))

    async with AsyncClient(url, SANDBOXES_TOKEN) as client, asyncio.TaskGroup() as group:
        for _ in range(at_once):
            group.create_task(worker(client))
    return done


@pytest.mark.parametrize("at_once", [12, 48], ids=["half full", "twice the room"])
def test_three_daemons_share_rollouts_by_capacity(local_daemon, at_once):
    with Fleet(local_daemon, DENSITIES) as fleet, Balancer(fleet.start().nodes) as balancer:
        began, done = time.monotonic(), asyncio.run(roll_out(balancer.url, at_once))
        counts = Counter(fleet.owner(sandbox) for sandbox, _, error in done if not error)
        shares = [counts[node] for node in fleet.nodes]
        print(f"\ndensities {DENSITIES}, {at_once} at once: {shares} in {time.monotonic() - began:.0f} s")
        assert sum(shares) == ROLLOUTS
        assert shares == pytest.approx([ROLLOUTS * it / sum(DENSITIES) for it in DENSITIES], abs=50)


def test_a_killed_daemon_fails_only_its_own_sandboxes(local_daemon):
    with (
        Fleet(local_daemon, DENSITIES, 'fleet.lost_after = "10s"') as fleet,
        Balancer(fleet.start().nodes) as balancer,
    ):
        victim, killed = fleet.nodes[1], []

        def kill(sandbox):
            if victim.owns(sandbox) and not killed:
                victim.stop(signal.SIGKILL)
                killed.append(time.monotonic())

        done = asyncio.run(roll_out(balancer.url, 32, kill))
        failed = [sandbox for sandbox, _, error in done if error]
        later = [(sandbox, error) for sandbox, leased, error in done if leased > killed[0] + 1]
        print(f"\n{len(failed)} of {len(done)} failed, and none of the {len(later)} created after the kill")
        assert len(done) == ROLLOUTS
        assert 1 <= len(failed) <= DENSITIES[1] and all(map(victim.owns, failed))
        assert len(later) > ROLLOUTS // 3 and not any(error or victim.owns(it) for it, error in later)
        with Client(balancer.url, SANDBOXES_TOKEN) as client:
            assert client.list() == []


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=lambda number: number.name)
def test_restarting_each_in_turn_fails_no_one_shot_request(local_daemon, number):
    """verl scores a broken connection as a failed test, so it takes part only in orderly restarts."""
    with (
        Fleet(local_daemon, DENSITIES) as fleet,
        Balancer(fleet.start().nodes) as balancer,
        Client(balancer.url, SANDBOXES_TOKEN) as client,
    ):

        def run(n):
            return client.run(f"sleep 0.2; echo {n}").stdout.decode()

        def in_three_calls(n):
            with client.create("python") as box:
                return box.exec(f"sleep 0.2; echo {n}").stdout.decode()

        def as_verl(n):
            url, code = f"{balancer.url}/run_code?token={RUN_CODE_TOKEN}", f"sleep 0.2; echo {n}"
            reply, error = verl.call_sandbox_api(url, code, "", 10, 10, 64, "bash")
            assert error is None
            return reply["run_result"]["stdout"]

        def keep_asking(way):
            while not stop.is_set():
                n = next(numbers)
                assert way(n) == f"{n}\n"
                answered.append(way.__name__)

        def wait_for_answers():
            enough = len(answered) + 100
            wait_for(lambda: len(answered) >= enough or any(it.done() for it in callers), timeout=600)

        verl = verl_client().utils
        stop, numbers, answered = threading.Event(), itertools.count(), []
        ways = [run, in_three_calls, *([as_verl] if number == signal.SIGTERM else [])] * 4
        with ThreadPoolExecutor(len(ways)) as threads:
            callers = [threads.submit(keep_asking, way) for way in ways]
            try:
                for node in fleet.nodes:
                    wait_for_answers()
                    balancer.withdraw(node)
                    node.restart(number)
                    balancer.ready.append(node)
                wait_for_answers()
            finally:
                stop.set()
        for caller in callers:
            caller.result()
        # Those of one-shots that a kill cut off would stay for twenty minutes.
        wait_for(lambda: not [box for box in client.list() if box.info.ttl > 300], "the one-shots' sandboxes")
        print(f"\n{number.name}: {dict(Counter(answered))} answered, and none failed")
