"""A new engine over the holder that the last one left."""

import asyncio
import time

import pytest

from sandboxd.engine.records import Began
from sandboxd.errors import SandboxCrashed, SandboxLost
from sandboxd.model.command import StartRequest

both_ends = pytest.mark.parametrize("crash", [False, True], ids=["stop", "crash"])


@both_ends
async def test_a_running_command_is_joined_and_runs_once(memory, crash):
    box = await memory.create()
    await box.start(StartRequest(command="echo once >>log; sleep 20; cat log", id="job"))
    await memory.restart(crash=crash, after=5)
    result = await memory.exec(box.id, "echo once >>log; sleep 20; cat log", id="job")
    assert (result.exit_code, result.stdout) == (0, b"once\n")
    assert memory.counters["recovered"] == 1


@both_ends
async def test_a_death_between_daemons_keeps_its_reason(memory, crash):
    crashed, lost = await memory.create(), await memory.create()
    await (memory.crash() if crash else memory.stop())
    memory.guests[crashed.id].crash()
    memory.guests[lost.id].die()
    await memory.start()
    with pytest.raises(SandboxCrashed):
        memory.engine.sandbox(crashed.id).renew(None)
    with pytest.raises(SandboxLost):
        memory.engine.sandbox(lost.id).renew(None)


async def test_a_lease_that_ran_out_between_daemons_gets_time_to_be_renewed(memory):
    box = await memory.create(ttl=60)
    await memory.restart(crash=True, after=600)
    await asyncio.sleep(14)
    assert [info.id for info in await memory.engine.describe_all({})] == [box.id]
    await asyncio.sleep(2)
    assert await memory.engine.describe_all({}) == []


async def test_a_command_that_never_reached_the_agent_runs_whenever_it_is_resent(memory):
    for turns in range(12):
        box = await memory.create()
        memory.engine.leases.find(box.id).note(Began("job", "sh", time.monotonic(), 60, False, False))
        hold = memory.steps.hold("agent.WAIT", times=1)
        await memory.restart(crash=True)
        await hold.reached()
        hold.release()
        for _ in range(turns):  # the agent's "no such command" is on its way
            await asyncio.sleep(0)
        assert (await memory.exec(box.id, "echo ran", id="job")).stdout == b"ran\n"
