"""Admission, groups and idempotency keys."""

import asyncio
import itertools

import pytest

from sandboxd.errors import Conflict, HostOverloaded, LimitExceeded
from sandboxd.model.sandbox import CreateRequest


async def in_line(memory, count=1, **request):
    task = asyncio.create_task(memory.engine.create(CreateRequest(**request), count))
    await memory.settle()
    return task


async def test_a_full_host_serves_in_order_and_a_group_whole(memory):
    memory.configure("density = 3")
    held = await memory.engine.create(CreateRequest(), 3)
    group, single = await in_line(memory, 2), await in_line(memory)
    served = []
    for info in held:
        await memory.engine.destroy(info.id)
        await memory.settle()
        served.append((group.done(), single.done()))
    assert served == [(False, False), (True, False), (True, True)]


async def test_a_group_that_gives_up_lets_those_behind_it_in(memory):
    memory.configure("density = 2")
    await memory.create()
    group, single = await in_line(memory, 2, timeout=10), await in_line(memory)
    assert not single.done()
    with pytest.raises(HostOverloaded, match="no room within 10"):
        await group
    assert len(await single) == 1


async def test_what_cannot_fit_or_wait_is_refused_at_once(memory):
    memory.configure("density = 2\nlimits.queue = 1")
    with pytest.raises(LimitExceeded, match="at most 2"):
        await memory.engine.create(CreateRequest(), 3)
    await memory.engine.create(CreateRequest(), 2)
    waiting = await in_line(memory)
    with pytest.raises(HostOverloaded, match=r"limits\.queue"):
        await memory.create()
    waiting.cancel()


async def test_a_drain_refuses_those_who_wait_and_outlasts_a_restart(memory):
    memory.configure("density = 1")
    box = await memory.create()
    waiting = await in_line(memory)
    memory.engine.host.drain(True)
    with pytest.raises(HostOverloaded, match="draining"):
        await waiting
    await memory.engine.destroy(box.id)
    await memory.restart()
    with pytest.raises(HostOverloaded, match="draining"):
        await memory.create()


async def test_one_key_sent_many_times_at_once_makes_one_group(memory):
    memory.steps.delay("load", 1)
    request = CreateRequest(idempotency_key="key")
    answers = await asyncio.gather(*(memory.engine.create(request, 8) for _ in range(20)))
    assert len({tuple(info.id for info in infos) for infos in answers}) == 1
    assert len(await memory.engine.describe_all({})) == 8
    with pytest.raises(Conflict, match="different request"):
        await memory.engine.create(request, 7)


async def test_a_member_that_dies_while_its_group_waits_is_replaced(memory):
    memory.steps.delay("load", 3)
    first = list(memory.guests)
    group = await in_line(memory, 6)
    memory.guests[first[0]].die()
    infos = await group
    assert len(infos) == 6
    assert all([(await memory.exec(info.id, "true")).ok for info in infos])


@pytest.mark.parametrize("count", [1, 5])
async def test_a_create_with_no_key_leaves_all_or_none_wherever_it_is_cancelled(memory, count):
    memory.configure("pool.size = 0")
    for turns in itertools.count():
        task = asyncio.create_task(memory.engine.create(CreateRequest(), count))
        await memory.clock.turns(turns)
        task.cancel()
        await memory.settle()
        assert len(await memory.engine.describe_all({})) == (0 if task.cancelled() else count)
        await memory.audit()
        if not task.cancelled():
            break


async def test_seats_are_never_shared_and_come_back(memory):
    memory.configure("placement = 'core'")
    for _ in range(2):
        await memory.engine.create(CreateRequest(), 96)
        with pytest.raises(HostOverloaded, match="placement"):
            await memory.create(timeout=1)
        await memory.engine.destroy_labelled({})
