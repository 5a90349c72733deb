import asyncio
import random
import time
from collections import Counter

import pytest

from sandboxd.config import schema
from sandboxd.engine.density.gate import Gate, Ticket


def gate_of(seats, max_wait=3600.0):
    gate = Gate(Counter())
    gate.follow(schema.Gate(enabled=True, max_wait=max_wait), {0: seats, 1: seats})
    return gate


def computing(group, node=0):
    return Ticket(node, group, time.monotonic)


async def test_a_burst_is_served_group_by_group_on_every_node():
    gate, order = gate_of(1), {0: [], 1: []}

    async def run(ticket):
        await gate.enter(ticket)
        order[ticket.node].append(ticket.group)
        await asyncio.sleep(0)
        gate.leave(ticket)

    arrivals = [*((group, 0) for group in "abcabc"), *((group, 1) for group in "acbcba")]
    await asyncio.gather(*(run(computing(*arrival)) for arrival in arrivals))
    assert order == {0: list("aabbcc"), 1: list("aabbcc")}


@pytest.mark.parametrize(
    ("demand", "max_wait"), [(lambda: 0.0, 3600), (time.monotonic, 0.02)], ids=["asleep", "spinning"]
)
async def test_commands_that_wait_for_each_other_all_get_through(demand, max_wait):
    gate, barrier = gate_of(2, max_wait), asyncio.Barrier(5)

    async def run(ticket):
        await gate.enter(ticket)
        await barrier.wait()
        gate.leave(ticket)
        return ticket.waited

    waits = await asyncio.gather(*(run(Ticket(0, str(n), demand)) for n in range(5)))
    assert [wait > 0 for wait in waits] == [False, False, True, True, True]


async def test_turning_it_off_lets_everyone_through():
    gate = gate_of(1)
    await gate.enter(computing("a"))
    waiter = asyncio.create_task(gate.enter(computing("b")))
    await asyncio.sleep(0)
    assert gate.waiting(0) == 1
    gate.follow(schema.Gate(), {0: 1})
    await waiter


@pytest.mark.parametrize("seed", range(20))
async def test_cancelled_calls_lose_no_seat_and_take_none_too_many(seed):
    gate, chance, inside = gate_of(3), random.Random(seed), set()

    async def run(ticket):
        await gate.enter(ticket)
        try:
            inside.add(ticket)
            assert len(inside) <= 3
            for _ in range(chance.randrange(4)):
                await asyncio.sleep(0)
        finally:
            inside.remove(ticket)
            gate.leave(ticket)

    tasks = [asyncio.create_task(run(computing(chance.choice("abcd")))) for _ in range(40)]
    for task in chance.sample(tasks, 20):
        await asyncio.sleep(0)
        task.cancel()
    ends = await asyncio.gather(*tasks, return_exceptions=True)
    assert not [end for end in ends if isinstance(end, Exception)]
    for _ in range(3):
        await gate.enter(ticket := computing("e"))
        assert not ticket.waited
