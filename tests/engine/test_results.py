"""A result reaches its caller, however late and however often that asks."""

import asyncio

import pytest

from sandboxd.errors import LimitExceeded, SandboxdError
from sandboxd.model.checkpoint import ForkRequest
from sandboxd.model.command import RunRequest, StartRequest

LARGE = "head -c 4000000 /dev/zero; head -c 4000000 /dev/zero >&2"


@pytest.fixture
async def box(memory):
    return await memory.create(ttl=86400)


async def test_large_results_do_not_push_out_a_small_one(memory, box):
    await memory.exec(box.id, "echo ran >>log; cat log", id="small")
    for _ in range(3):
        await memory.exec(box.id, LARGE)
    assert (await memory.exec(box.id, "echo ran >>log; cat log", id="small")).stdout == b"ran\n"


async def test_a_result_that_is_gone_is_a_retryable_error_to_every_resend(memory, box):
    for name in ("first", "second"):
        await memory.exec(box.id, LARGE, id=name)
    for resend in (memory.exec(box.id, LARGE, id="first"), box.wait("first"), box.output("first", 0, 0)):
        with pytest.raises(SandboxdError, match="not kept") as caught:
            await resend
        assert (caught.value.origin, caught.value.retryable) == ("host", True)


async def test_a_result_that_is_being_fetched_is_not_pushed_out(memory, box):
    await memory.exec(box.id, LARGE, id="first")
    sizes = []

    async def slowly(_, pieces):
        async for piece in pieces:
            sizes.append(len(piece))
            await asyncio.sleep(1)

    await asyncio.gather(box.wait("first", slowly), memory.exec(box.id, LARGE))
    assert sum(sizes) == 8000000


async def test_uncollected_results_are_kept_over_a_restart(memory, box):
    jobs = [await box.start(StartRequest(command=f"echo {n}")) for n in range(400)]
    await memory.restart()
    box = memory.engine.sandbox(box.id)
    assert [(await box.wait(job)).stdout for job in jobs] == [b"%d\n" % n for n in range(400)]


async def test_a_start_is_refused_rather_than_a_result_dropped(memory, box):
    jobs = []
    with pytest.raises(LimitExceeded, match="nobody has waited for") as refusal:
        for _ in range(20):
            jobs.append(await box.start(StartRequest(command=LARGE)))
            await memory.settle()
    assert refusal.value.origin == "sandbox"  # or code could escape its score by its output
    assert [len((await box.wait(job)).stderr) for job in jobs] == [4000000] * 9
    await box.start(StartRequest(command="true"))


async def test_calls_that_were_given_up_leave_no_results_behind(memory, box):
    for number in range(50):
        call = asyncio.create_task(memory.exec(box.id, "sleep 100", id=f"c{number}"))
        await memory.settle()
        call.cancel()
        await asyncio.wait([call])
        await box.kill(f"c{number}")
    assert not box.uncollected()


async def test_large_output_is_known_to_be_cut_whichever_way_it_is_had(box):
    job = await box.start(StartRequest(command="head -c 900000 /dev/zero", max_output=400000))
    piece = await box.output(job, 0, 0)
    while piece.result is None:
        piece = await box.output(job, piece.stdout_offset, 0)
    result = await box.wait(job)
    assert (piece.result.truncated, result.truncated, len(result.stdout)) == (True, True, 400000)


async def test_a_resent_run_survives_the_hang_up_of_its_first_attempt(memory):
    request = RunRequest(command="sleep 10; echo done", id="once")
    first, second = (asyncio.create_task(memory.engine.run(request)) for _ in range(2))
    await memory.settle()
    first.cancel()
    assert (await second).stdout == b"done\n"
    await memory.settle()
    assert await memory.engine.describe_all({}) == []


async def test_a_fork_is_allowed_as_soon_as_a_kill_has_returned(memory, box):
    job = await box.start(StartRequest(command="sleep 100", timeout=50))
    command = memory.guests[box.id].commands[job]
    kill = command.kill

    def die_slowly(now):
        command.backstop_at, command.kill = now + 1, kill

    command.kill = die_slowly
    await box.kill(job)
    del command.kill
    assert len(await box.fork(ForkRequest(count=1))) == 1
