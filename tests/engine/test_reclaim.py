"""The balloon never costs a command anything. tests/host/test_branching.py has it give memory back."""

import asyncio

import pytest

from sandboxd.engine.leases import reclaim
from sandboxd.errors import SandboxLost
from sandboxd.model.command import StartRequest
from sandboxd.model.units import MIB


@pytest.fixture
async def box(memory, monkeypatch):
    """Its guest has freed memory that the host still holds."""
    monkeypatch.setattr(reclaim, "private_memory", lambda _: 200 * MIB)
    box = await memory.create(ttl=86400)
    memory.guests[box.id].files["/proc/meminfo"] = b"MemFree: 200000 kB\n"
    return box


async def test_a_command_with_no_time_out_is_not_squeezed(memory, box):
    job = await box.start(StartRequest(command="sleep 100"))
    await box.wait(job)
    assert memory.steps.visits["balloon"] == 0
    await asyncio.sleep(30)
    assert memory.steps.visits["balloon"] == 2


async def test_a_command_starts_only_once_the_balloon_is_empty(memory, box):
    guest, sizes = memory.guests[box.id], []
    while not guest.balloon:
        await asyncio.sleep(0.1)
    memory.steps.delay("balloon", 3)
    memory.steps.on("agent.START", lambda _: sizes.append(guest.balloon))
    assert (await memory.exec(box.id, "sleep 1", timeout=2)).ok
    assert sizes == [0]


async def test_a_deflate_that_fails_is_tried_again(memory, box):
    memory.steps.fail("balloon", skip=1)
    await asyncio.sleep(30)
    assert (memory.steps.visits["balloon"], memory.guests[box.id].balloon) == (3, 0)
    assert (await memory.exec(box.id, "true")).ok


async def test_a_sandbox_that_cannot_have_its_memory_back_is_lost(memory, box):
    memory.steps.fail("balloon", skip=1, times=100)
    await asyncio.sleep(30)
    with pytest.raises(SandboxLost, match="memory back") as caught:
        await memory.exec(box.id, "true")
    assert caught.value.retryable


async def test_so_is_one_whose_balloon_the_next_daemon_cannot_empty(memory, box):
    while not memory.guests[box.id].balloon:
        await asyncio.sleep(0.1)
    memory.steps.fail("thaw")
    await memory.restart(crash=True)
    await memory.settle()
    with pytest.raises(SandboxLost):
        await memory.exec(box.id, "true")
