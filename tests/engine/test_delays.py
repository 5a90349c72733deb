"""Time-outs of commands that wait for the daemon, under the first release's agent."""

import asyncio
import time

import pytest

from sandboxd.errors import HostOverloaded
from sandboxd.model.command import StartRequest
from sandboxd.model.units import MIB

STDIN = bytes(MIB)
TALKER = {"command": "echo hello; sleep 1; head -c 3000000 /dev/zero", "max_output": 4096}


@pytest.fixture
async def box(memory):
    return await memory.create(ttl=86400)


async def start_lossless(box, **request):
    return await box.start(StartRequest(lossless=True, timeout=5, **request))


async def read_on(box, job, offset=0):
    while (piece := await box.output(job, offset, 0)).result is None:
        offset = piece.stdout_offset
    return piece.stdout_offset, piece.result


async def test_a_stall_of_the_daemon_does_not_count_while_stdin_is_sent(memory, box):
    memory.steps.on("agent.STDIN", lambda _: memory.clock.stall(20), skip=2)
    result = await memory.exec(box.id, "wc -c; sleep 4", stdin=STDIN, timeout=5)
    assert (result.stdout, result.ok) == (b"1048576\n", True)


async def test_nor_while_a_large_write_to_stdin_is_sent(memory, box):
    job = await box.start(StartRequest(command="wc -c; sleep 4", keep_stdin=True, timeout=5))
    memory.steps.on("agent.STDIN", lambda _: memory.clock.stall(20), skip=2)
    await box.write_stdin(job, STDIN, True)
    assert (await box.wait(job)).ok


async def test_many_short_stalls_do_not_count_either(memory, box):
    memory.steps.on("agent.STDIN", lambda _: memory.clock.stall(0.015), times=1000)
    assert (await memory.exec(box.id, "wc -c", stdin=STDIN * 20, timeout=1)).ok


@pytest.mark.parametrize("command", ["sleep 1000", "wc -c; sleep 1000"])
async def test_a_large_stdin_gains_no_time(memory, box, command):
    result = await memory.exec(box.id, command, stdin=STDIN, timeout=5)
    assert (result.timed_out, result.duration) == (True, pytest.approx(5, abs=0.1))


@pytest.mark.parametrize(("command", "timed_out"), [("sleep 3; wc -c", False), ("sleep 1000", True)])
async def test_a_restart_while_stdin_is_sent_leaves_the_verdict_to_the_code(memory, box, command, timed_out):
    request = {"stdin": STDIN, "timeout": 5, "id": "job"}
    call = asyncio.create_task(memory.exec(box.id, command, **request))
    await memory.settle()
    await memory.crash(call)
    await asyncio.sleep(10)
    await memory.start()
    await asyncio.sleep(10)
    assert (await memory.exec(box.id, command, **request)).timed_out is timed_out


async def test_a_reader_who_is_late_costs_a_lossless_command_nothing(box):
    job = await start_lossless(box, **TALKER)
    first = await box.output(job, 0, 0)
    await asyncio.sleep(20)
    size, result = await read_on(box, job, first.stdout_offset)
    assert (size, result.ok) == (3000006, True)


async def test_nor_does_a_restart(memory, box):
    job = await start_lossless(box, **TALKER)
    await memory.restart(crash=True, after=20)
    await asyncio.sleep(20)
    size, result = await read_on(memory.engine.sandbox(box.id), job)
    assert (size, result.ok) == (3000006, True)


async def test_a_reader_who_stays_away_makes_it_an_error_of_the_host(memory, box):
    memory.configure('commands.max_host_delay = "10s"')
    job = await start_lossless(box, **TALKER)
    await box.output(job, 0, 0)
    await asyncio.sleep(20)
    with pytest.raises(HostOverloaded):
        await box.wait(job)


@pytest.mark.parametrize("command", ["echo hello; sleep 1000", "head -c 3000000 /dev/zero"])
async def test_a_lossless_command_that_is_only_waited_for_times_out(box, command):
    result = await box.wait(await start_lossless(box, command=command, max_output=4096))
    assert (result.timed_out, result.duration) == (True, pytest.approx(5, abs=0.5))


async def test_a_flood_for_a_slow_reader_is_a_time_out_and_no_error(memory, box):
    memory.configure('commands.max_host_delay = "10s"')
    job, began = await start_lossless(box, **TALKER), time.monotonic()
    piece = await box.output(job, 0, 0)
    while time.monotonic() - began < 20:
        await asyncio.sleep(0.5)
        piece = await box.output(job, piece.stdout_offset, 0)
    assert (await box.wait(job)).timed_out


async def test_a_stall_of_the_daemon_does_not_let_a_slow_program_pass(memory, box):
    call = asyncio.create_task(memory.exec(box.id, "sleep 8", timeout=5))
    await memory.settle()
    memory.clock.stall(20)
    assert (await call).timed_out


async def test_a_time_out_stands_if_the_sandbox_is_lost_to_its_kill(memory, box):
    memory.steps.fail("agent.KILL")
    assert (await memory.exec(box.id, "sleep 1000", timeout=5)).timed_out


@pytest.mark.parametrize("turns", range(4))
async def test_a_stall_just_after_the_agent_was_asked_does_not_let_a_slow_program_pass(memory, box, turns):
    def stall_soon(_):
        memory.clock.after_turns(turns, lambda: memory.clock.stall(20))

    memory.steps.on("agent.DESCRIBE", stall_soon)
    assert (await memory.exec(box.id, "sleep 8", timeout=5)).timed_out


async def test_a_stall_while_a_killed_commands_output_is_read_loses_no_sandbox(memory, box):
    job = await box.start(StartRequest(command="head -c 3000000 /dev/zero; sleep 1000", timeout=5))
    memory.steps.on("agent.READ", lambda _: memory.clock.stall(100))
    await asyncio.sleep(200)
    assert (await box.wait(job)).timed_out and (await memory.exec(box.id, "true")).ok
