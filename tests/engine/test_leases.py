"""How a lease ends, and what its id says afterwards."""

import asyncio

import pytest

from sandboxd.errors import SandboxLost, SandboxNotFound
from sandboxd.model.checkpoint import ResumeRequest


async def test_a_lease_lasts_its_ttl_from_the_last_renewal(memory):
    box = await memory.create(ttl=10)
    await asyncio.sleep(9)
    box.renew(20)
    await asyncio.sleep(19.9)
    assert box.info.ttl == 20
    with pytest.raises(SandboxNotFound, match="expired after 20"):
        await memory.exec(box.id, "sleep 1")
    assert memory.counters["expired"] == 1


async def test_thousands_of_renewals_keep_the_record_small_and_the_last_one_counts(memory):
    box = await memory.create(ttl=10)
    for ttl in range(5000, 99, -1):
        box.renew(ttl)
    assert len((memory.runtime_dir / "leases" / box.id).read_text().split("Renewed")) < 1100
    await memory.restart(crash=True, after=50)
    await asyncio.sleep(49)
    assert memory.counters["expired"] == 0
    await asyncio.sleep(2)
    assert memory.counters["expired"] == 1


async def test_a_destroy_returns_and_makes_room_before_the_process_has_ended(memory):
    memory.configure("density = 1")
    box = await memory.create()
    memory.steps.hold("exit")
    for _ in range(2):
        await memory.engine.destroy(box.id)
    await memory.create(timeout=0)
    assert box.id in memory.guests
    assert memory.counters["destroyed"] == 1


async def test_labels_select_what_is_destroyed_paused_or_not(memory):
    boxes = [await memory.create(labels={"run": run, "task": "t"}) for run in "aab"]
    await boxes[1].pause()
    assert set(await memory.engine.destroy_labelled({"run": "a"})) == {boxes[0].id, boxes[1].id}
    assert [info.id for info in await memory.engine.describe_all({"task": "t"})] == [boxes[2].id]


async def test_an_ended_sandbox_gives_its_reason_after_a_restart(memory):
    expired, lost, destroyed = await memory.create(ttl=1), await memory.create(), await memory.create()
    memory.guests[lost.id].die()
    await memory.engine.destroy(destroyed.id)
    await memory.settle()
    await memory.restart(crash=True)
    for box, kind, words in (
        (expired, SandboxNotFound, "expired"),
        (lost, SandboxLost, "signal 9"),
        (destroyed, SandboxNotFound, "gone"),
    ):
        with pytest.raises(kind, match=words):
            await memory.exec(box.id, "true")


async def test_a_lease_expires_neither_while_it_is_saved_nor_while_it_is_paused(memory):
    box = await memory.create(ttl=5)
    memory.steps.delay("capture", 20)
    await box.pause()
    await asyncio.sleep(100)
    assert (await memory.engine.sandbox(box.id).resume(ResumeRequest())).state == "running"
    await asyncio.sleep(6)
    assert memory.counters["expired"] == 1


async def test_a_restart_keeps_the_room_that_leases_take(memory):
    memory.configure("density = 2")
    first, _ = await memory.create(), await memory.create()
    await memory.restart(crash=True)
    waiting = asyncio.create_task(memory.create())
    await memory.settle()
    assert not waiting.done()
    await memory.engine.destroy(first.id)
    await waiting
