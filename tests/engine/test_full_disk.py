"""To a guest, the host's full disk looks like a failure of its own. It must never be scored as one."""

import asyncio

import pytest

from sandboxd.errors import FileNotFound, HostOverloaded
from sandboxd.model.checkpoint import CheckpointRequest, ForkRequest, ResumeRequest
from sandboxd.model.command import StartRequest


async def fill_for_a_while(memory):
    free, memory.free_disk = memory.free_disk, 0
    await asyncio.sleep(1.5)
    memory.free_disk = free
    await asyncio.sleep(1.5)


async def same(memory, box):
    return box.id


async def restarted(memory, box):
    await memory.restart(crash=True)
    return box.id


async def resumed(memory, box):
    await box.pause()
    await memory.restart()
    return (await memory.engine.sandbox(box.id).resume(ResumeRequest())).id


async def forked(memory, box):
    (child,) = await box.fork(ForkRequest())
    (grandchild,) = await memory.engine.sandbox(child.id).fork(ForkRequest())
    await memory.restart(crash=True)
    return grandchild.id


async def from_a_checkpoint(memory, box):
    await memory.engine.checkpoint(box.id, CheckpointRequest(name="saved"))
    await memory.restart()
    return (await memory.create(checkpoint="saved")).id


@pytest.mark.parametrize("way", [same, restarted, resumed, forked, from_a_checkpoint])
async def test_the_mark_follows_the_sandboxs_state(memory, way):
    box = await memory.create()
    await fill_for_a_while(memory)
    marked = await way(memory, box)
    assert (await memory.exec(marked, "true")).ok
    with pytest.raises(HostOverloaded, match="was full") as caught:
        await memory.exec(marked, "false")
    assert (caught.value.origin, caught.value.retryable) == ("host", True)
    assert (await memory.exec((await memory.create()).id, "false")).exit_code == 1


async def test_neither_a_crash_nor_a_missing_file_is_put_down_to_the_code(memory):
    box = await memory.create()
    with pytest.raises(FileNotFound):
        await anext(box.read_file("lost"))
    await fill_for_a_while(memory)
    with pytest.raises(HostOverloaded, match="was full"):
        await anext(box.read_file("lost"))
    for command in ("reboot", "true"):
        with pytest.raises(HostOverloaded, match="was full"):
            await memory.exec(box.id, command)


async def test_nor_is_a_crash_between_two_daemons(memory):
    box = await memory.create()
    await fill_for_a_while(memory)
    job = await box.start(StartRequest(command="sleep 5; reboot"))
    await memory.restart(after=10)
    with pytest.raises(HostOverloaded, match="was full"):
        await memory.engine.sandbox(box.id).wait(job)


async def test_a_disk_that_is_full_when_the_daemon_starts_marks_its_leases(memory):
    box = await memory.create()
    await memory.stop()
    free, memory.free_disk = memory.free_disk, 0
    await memory.start()
    memory.free_disk = free
    with pytest.raises(HostOverloaded, match="was full"):
        await memory.exec(box.id, "false")


async def test_a_pooled_clone_that_saw_it_is_not_handed_out(memory):
    pooled = set(memory.guests)
    await fill_for_a_while(memory)
    assert (await memory.create()).id not in pooled
