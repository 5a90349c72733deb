"""The warm pool, on three NUMA nodes of 64 CPUs."""

import asyncio

import pytest

from sandboxd.errors import HostError
from sandboxd.model.sandbox import CreateRequest


def pooled(memory):
    return [node.pooled for node in memory.engine.host.status().nodes]


async def test_each_numa_node_fills_its_own_pool_with_a_quarter_of_its_cpus(memory):
    hold = memory.steps.hold("load")
    memory.configure("pool.size = 40")
    await memory.settle()
    assert len(hold.sandboxes) == 3 * 16
    hold.release()
    await memory.settle()
    assert pooled(memory) == [40, 40, 40]
    memory.configure("pool.size = 2")
    await memory.settle()
    assert (pooled(memory), len(memory.guests)) == ([2, 2, 2], 6)


async def test_a_hit_waits_for_no_restore_and_a_miss_for_one(memory):
    memory.steps.delay("load", 1)
    infos = [(await memory.create()).info for _ in range(4)]
    assert [info.pool_hit for info in infos] == [True, True, True, False]
    assert [round(info.stages["pool"]) for info in infos] == [0, 0, 0, 1]


async def test_a_burst_gets_sandboxes_and_slots_that_nobody_else_has(memory):
    memory.steps.delay("load", 0.05)
    boxes = await asyncio.gather(*(memory.create() for _ in range(300)))
    assert len({box.id for box in boxes}) == len({box.info.slot for box in boxes}) == 300
    assert [node.leased for node in memory.engine.host.status().nodes] == [100, 100, 100]
    assert all(memory.guests[box.id].hostname == box.id for box in boxes)


async def test_a_clone_that_dies_in_the_pool_is_replaced(memory):
    dead = list(memory.guests)
    for name in dead:
        memory.guests[name].die()
    await memory.settle()
    assert (pooled(memory), memory.counters["pool_discards"]) == ([1, 1, 1], 3)
    assert (await memory.create()).id not in dead


async def test_a_clone_that_has_fallen_silent_is_not_handed_out(memory):
    silent = list(memory.guests)
    for name in silent:
        memory.guests[name].stop()
    await asyncio.sleep(10)
    infos = await memory.engine.create(CreateRequest(), 3)
    assert not {info.id for info in infos} & set(silent)
    assert memory.counters["pool_discards"] == 3


async def test_one_failed_restore_costs_no_create(memory):
    memory.configure("pool.size = 0")
    memory.steps.fail("load")
    assert (await memory.exec((await memory.create()).id, "true")).ok
    assert memory.counters["restore_failures"] == 1


async def test_restores_that_keep_failing_are_reported_and_tried_ever_less_often(memory):
    await memory.engine.create(CreateRequest(), 3)
    memory.steps.fail("load", HostError("no more KVM"), times=10**6)
    with pytest.raises(Exception, match="no more KVM"):
        await memory.engine.create(CreateRequest(), 6)
    await asyncio.sleep(200)
    before = memory.steps.visits["load"]
    await asyncio.sleep(120)
    assert 0 < memory.steps.visits["load"] - before <= 3 * 3
    assert "no more KVM" in (await memory.engine.templates.describe("python")).error


async def test_a_slot_is_not_used_again_before_its_process_and_files_are_gone(memory):
    memory.configure("pool.size = 0\nplacement = 'unpinned'")
    await memory.settle()
    for step in ("exit", "clean"):
        hold, first = memory.steps.hold(step), (await memory.create()).info
        await memory.engine.destroy(first.id)
        await hold.reached()
        others = await memory.engine.create(CreateRequest(), 12)
        assert first.slot not in {info.slot for info in others}
        await memory.audit()


async def test_prefault_waits_until_the_pool_is_full_and_warm_clones_go_first(memory):
    memory.configure("pool.size = 0\ntemplates.python.prefault = 'sleep 1'")
    await memory.settle()
    memory.steps.delay("load", 1)
    memory.configure("pool.size = 2\npool.refill_concurrency = 1\ntemplates.python.prefault = 'sleep 1'")
    await asyncio.sleep(3.5)
    infos = await memory.engine.create(CreateRequest(), 3)
    assert [(info.pool_hit, round(info.stages["warm"])) for info in infos] == [(True, 1)] * 3
