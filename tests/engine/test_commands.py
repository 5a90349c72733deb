"""A command runs at most once, and only its own doing decides its result."""

import asyncio

import pytest

from sandboxd.errors import CommandNotFound, Conflict, HostOverloaded, LimitExceeded, SandboxLost
from sandboxd.model.command import ExecRequest, StartRequest


@pytest.fixture
async def box(memory):
    return await memory.create(ttl=86400)


async def test_commands_at_once_each_get_their_own_result(box):
    requests = [ExecRequest(command=f"sleep {n % 7}; echo {n}; exit {n}") for n in range(200)]
    results = await asyncio.gather(*map(box.run, requests))
    assert [(r.exit_code, r.stdout) for r in results] == [(n, b"%d\n" % n) for n in range(200)]


async def test_one_id_sent_many_times_at_once_runs_once(box):
    request = ExecRequest(command="echo ran >>log; sleep 1; cat log", id="same")
    assert {r.stdout for r in await asyncio.gather(*(box.run(request) for _ in range(20)))} == {b"ran\n"}


async def test_an_id_whose_result_is_no_longer_kept_does_not_run_again(memory, box):
    for number in range(100):
        await memory.exec(box.id, "echo ran >>log", id=f"c{number}")
    await memory.restart(crash=True)
    with pytest.raises(Conflict, match="has run") as caught:
        await memory.exec(box.id, "echo ran >>log", id="c0")
    assert (caught.value.origin, caught.value.retryable) == ("host", True)
    assert (await memory.exec(box.id, "cat log")).stdout == b"ran\n" * 100
    assert len(memory.guests[box.id].commands) < 40


async def test_a_kill_that_overtakes_its_command_keeps_it_from_running(memory, box):
    with pytest.raises(CommandNotFound):
        await box.kill("late")
    with pytest.raises(Conflict, match="cancelled"):
        await memory.exec(box.id, "true", id="late")


@pytest.mark.parametrize(("command_id", "runs_on"), [(None, False), ("mine", True)])
async def test_a_cancelled_call_ends_its_command_unless_the_caller_can_come_back(
    memory, box, command_id, runs_on
):
    call = asyncio.create_task(memory.exec(box.id, "sleep 100", id=command_id))
    await memory.settle()
    call.cancel()
    await memory.settle()
    assert [command.running for command in memory.guests[box.id].commands.values()] == [runs_on]


@pytest.mark.parametrize(("seconds", "timed_out"), [(9.9, False), (10.1, True)])
async def test_a_time_out_falls_where_it_was_set(memory, box, seconds, timed_out):
    result = await memory.exec(box.id, f"sleep {seconds}", timeout=10)
    assert (result.timed_out, result.duration) == (timed_out, pytest.approx(min(seconds, 10), abs=0.05))


async def test_a_command_that_reaches_the_agent_late_gets_its_whole_time(memory, box):
    memory.steps.delay("agent.START", 4, times=1)
    assert (await memory.exec(box.id, "sleep 4", timeout=5)).ok


async def test_a_stall_of_the_daemon_is_neither_a_time_out_nor_a_lost_guest(memory, box):
    call = asyncio.create_task(memory.exec(box.id, "sleep 4; echo done", timeout=5))
    await memory.settle()
    memory.clock.stall(100)
    assert ((result := await call).stdout, result.ok) == (b"done\n", True)


async def test_a_crash_is_a_result_and_a_dead_vmm_is_not(memory, box):
    assert (await memory.exec(box.id, "reboot -f")).crashed
    assert (await memory.exec(box.id, "true")).crashed
    other = await memory.create()
    memory.steps.fail("agent.START")
    with pytest.raises(SandboxLost):
        await memory.exec(other.id, "true")


async def test_a_silent_guest_loses_its_lease(memory, box):
    memory.guests[box.id].stop()
    with pytest.raises(SandboxLost, match="did not answer within 30"):
        await memory.exec(box.id, "true")
    assert await memory.engine.describe_all({}) == []


async def test_a_failure_after_the_hosts_disk_was_full_is_no_result(memory, box):
    memory.free_disk, free = 0, memory.free_disk
    await memory.settle()
    memory.free_disk = free
    assert (await memory.exec(box.id, "true")).ok
    with pytest.raises(HostOverloaded, match="full"):
        await memory.exec(box.id, "false")


async def test_the_limit_counts_only_commands_that_run(memory, box):
    memory.configure("limits.commands = 2")
    first, _ = [await box.start(StartRequest(command="sleep 100")) for _ in range(2)]
    with pytest.raises(LimitExceeded):
        await memory.exec(box.id, "true")
    await box.kill(first)
    assert (await box.wait(first)).exit_code == 137
    assert (await memory.exec(box.id, "true")).ok


async def test_output_over_the_limit_keeps_its_head_and_its_tail(memory, box):
    result = await memory.exec(box.id, "echo head; head -c 900000 /dev/zero; echo tail", max_output=10)
    assert (result.stdout, result.truncated) == (b"head\ntail\n", True)


async def test_lossless_output_and_stdin_pass_whole_through_a_small_buffer(box):
    data, offset, pieces = bytes(range(251)) * 4000, 0, []
    job = await box.start(StartRequest(command="cat", keep_stdin=True, lossless=True, max_output=65536))
    writing = asyncio.create_task(box.write_stdin(job, data, True))
    while not pieces or pieces[-1].result is None:
        pieces.append(await box.output(job, offset, 0))
        offset = pieces[-1].stdout_offset
    await writing
    assert b"".join(piece.stdout for piece in pieces) == data
