"""Every call, disturbed at every turn of the event loop and at every step. Each try ends in a leak audit.

A call is sent with a key and checks its own result, so it can be sent again as the clients do.
"""

import asyncio
import hashlib
import io
import itertools
import secrets
import tarfile
from contextlib import suppress

import pytest

from sandboxd.errors import SandboxdError, SandboxLost, SandboxNotFound
from sandboxd.model.checkpoint import CheckpointRequest, ForkRequest, ResumeRequest
from sandboxd.model.command import RunRequest, StartRequest
from sandboxd.model.sandbox import CreateRequest

LARGE = bytes(range(256)) * 1200


async def used_sandbox(memory):
    sandbox_id = (await memory.create(ttl=86400)).id
    await memory.exec(sandbox_id, "echo before >log")
    return sandbox_id


async def assert_works(memory, infos, log, *, leased):
    for info in infos:
        assert (await memory.exec(info.id, "cat log; hostname")).stdout == log + f"{info.id}\n".encode()
    assert len(await memory.engine.describe_all({})) == leased


# Each of these sets the scene, and gives the call and what must hold after it.


async def create(memory, key, count=1, **request):
    async def check(infos):
        await assert_works(memory, infos, b"before\n" if request else b"", leased=count)

    return lambda: memory.engine.create(CreateRequest(idempotency_key=key, **request), count), check


async def create_with_an_empty_pool(memory, key):
    memory.configure("pool.size = 0")
    return await create(memory, key)


async def create_on_a_full_host(memory, key):
    memory.configure("density = 1")
    await memory.create(ttl=0.5)
    return await create(memory, key)


async def create_a_group(memory, key):
    return await create(memory, key, 5)


async def create_from_a_checkpoint(memory, key):
    await memory.engine.checkpoint(source := await used_sandbox(memory), CheckpointRequest(name="saved"))
    await memory.engine.destroy(source)
    return await create(memory, key, 2, checkpoint="saved")


async def run_once(memory, key):
    async def check(result):
        assert (result.exit_code, result.stdout) == (3, b"once\n")
        await memory.settle()
        assert await memory.engine.describe_all({}) == []

    return lambda: memory.engine.run(RunRequest(command="echo once >>log; cat log; exit 3", id=key)), check


async def command(memory, key, then="", expected=(0, b"", False), **request):
    box = await used_sandbox(memory)

    async def check(result):
        if result.truncated:  # a time-out stands, although the sandbox was then lost with its output
            assert expected[2] and result.timed_out and box not in memory.engine.leases.live
            return
        assert (result.exit_code, result.stdout, result.timed_out) == expected
        assert (await memory.exec(box, "cat log")).stdout == b"before\nonce\n"

    return lambda: memory.exec(box, f"echo once >>log; sleep 0.1; {then}", id=key, **request), check


async def command_with_large_stdin(memory, key):
    digest = f"{hashlib.sha256(LARGE).hexdigest()}  -\n".encode()
    return await command(memory, key, "sha256sum", (0, digest, False), stdin=LARGE)


async def command_with_large_output(memory, key):
    return await command(memory, key, "head -c 300000 /dev/zero", (0, bytes(300000), False))


async def command_that_times_out(memory, key):
    return await command(memory, key, "echo so far; sleep 9999", (137, b"so far\n", True), timeout=2)


async def background_command(memory, key):
    box = await used_sandbox(memory)

    async def call():
        sandbox = memory.engine.sandbox(box)
        return await sandbox.wait(
            await sandbox.start(StartRequest(command="echo once >>log; cat log", id=key))
        )

    async def check(result):
        assert (result.exit_code, result.stdout) == (0, b"before\nonce\n")

    return call, check


async def write_and_read(memory, key):
    box = await used_sandbox(memory)

    async def chunks():
        yield LARGE

    async def call():
        await memory.engine.sandbox(box).write_file("large", chunks())
        return b"".join([piece async for piece in memory.engine.sandbox(box).read_file("large")])

    async def check(data):
        assert data == LARGE

    return call, check


async def changes(memory, key):
    box = await used_sandbox(memory)
    await memory.exec(box, "echo new >/file")

    async def call():
        return b"".join([piece async for piece in memory.engine.sandbox(box).changes()])

    async def check(layer):
        with tarfile.open(fileobj=io.BytesIO(layer)) as archive:
            assert archive.extractfile("file").read() == b"new\n"

    return call, check


async def fork(memory, key):
    box = await used_sandbox(memory)

    async def check(infos):
        await assert_works(memory, [memory.engine.sandbox(box).info, *infos], b"before\n", leased=3)

    return lambda: memory.engine.sandbox(box).fork(ForkRequest(count=2, idempotency_key=key)), check


async def checkpoint(memory, key):
    box = await used_sandbox(memory)

    async def check(saved):
        copy = await memory.create(checkpoint=saved.name)
        await assert_works(memory, [memory.engine.sandbox(box).info, copy.info], b"before\n", leased=2)

    return lambda: memory.engine.checkpoint(box, CheckpointRequest(name="saved", idempotency_key=key)), check


async def pause(memory, key):
    box = await used_sandbox(memory)

    async def check(info):
        assert info.state == "paused"
        resumed = await memory.engine.sandbox(box).resume(ResumeRequest())
        await assert_works(memory, [resumed], b"before\n", leased=1)

    return lambda: memory.engine.sandbox(box).pause(), check


async def resume(memory, key):
    await memory.engine.sandbox(box := await used_sandbox(memory)).pause()

    async def check(info):
        assert (info.id, info.state) == (box, "running")
        await assert_works(memory, [info], b"before\n", leased=1)

    return lambda: memory.engine.sandbox(box).resume(ResumeRequest()), check


every_call = pytest.mark.parametrize(
    "scene",
    [
        *(create, create_with_an_empty_pool, create_on_a_full_host, create_a_group, create_from_a_checkpoint),
        *(run_once, command, command_with_large_stdin, command_with_large_output, command_that_times_out),
        *(background_command, write_and_read, changes, fork, checkpoint, pause, resume),
    ],
)


async def at_every_turn(memory, scene):
    """Gives `(task, call, check)`, each time with the call's task one turn further, until that is its end."""
    for turns in itertools.count():
        call, check = await scene(memory, secrets.token_hex(8))
        task = asyncio.ensure_future(call())
        await memory.clock.turns(turns)
        over = task.done()
        print(f"after {turns} turns")
        yield task, call, check
        await memory.audit()
        if over:
            return


@every_call
async def test_a_call_that_is_cancelled_can_be_sent_again(memory, scene):
    async for task, call, check in at_every_turn(memory, scene):
        task.cancel()
        await asyncio.wait([task])
        await check(await call() if task.cancelled() else task.result())


@every_call
async def test_a_resend_may_overtake_the_end_of_the_first_try(memory, scene):
    async for task, call, check in at_every_turn(memory, scene):
        again = asyncio.ensure_future(call())
        await asyncio.sleep(0)
        task.cancel()
        await check(await again)


@every_call
async def test_a_call_that_a_crash_cuts_can_be_sent_again(memory, scene):
    async for task, call, check in at_every_turn(memory, scene):
        await memory.crash(task)
        await memory.start()
        await check(await call())


@every_call
@pytest.mark.long
async def test_a_call_that_a_stop_cuts_can_be_sent_again(memory, scene):
    async for task, call, check in at_every_turn(memory, scene):
        task.cancel()
        await asyncio.wait([task])
        await memory.restart()
        await check(await call())


@every_call
async def test_a_call_does_not_notice_dropped_connections(memory, scene):
    async for task, _, check in at_every_turn(memory, scene):
        for guest in memory.guests.values():
            guest.drop_connection()
        await check(await task)


@every_call
async def test_a_call_gives_its_result_or_sandbox_lost_when_every_vmm_dies(memory, scene):
    async for task, _, check in at_every_turn(memory, scene):
        for guest in list(memory.guests.values()):
            guest.die()
        with suppress(SandboxLost):
            await check(await task)


@every_call
async def test_a_sandbox_that_is_destroyed_under_a_call_stays_gone(memory, scene):
    async for task, _, _ in at_every_turn(memory, scene):
        destroyed = await memory.engine.destroy_labelled({})
        with suppress(SandboxNotFound):
            await task
        await memory.settle()
        assert not {info.id for info in await memory.engine.describe_all({})} & set(destroyed)
        assert not memory.guests.keys() & set(destroyed)


@every_call
@pytest.mark.parametrize("fault", ["fails", "hangs"])
async def test_a_step_that_goes_wrong_gives_the_result_or_a_fault_of_the_host(memory, scene, fault):
    call, _ = await scene(memory, "counted")
    before = memory.steps.visits.copy()
    await call()
    await memory.settle()
    visits = memory.steps.visits - before
    await memory.audit()
    assert visits
    for step, visit in [(step, visit) for step, count in visits.items() for visit in range(count)]:
        print(f"visit {visit} of {step}")
        call, check = await scene(memory, secrets.token_hex(8))
        if fault == "fails":
            memory.steps.fail(step, skip=visit)
        else:
            memory.steps.delay(step, 45, times=1, skip=visit)
        try:
            await check(await call())
        except SandboxdError as error:
            assert (error.origin, error.retryable) == ("host", True), repr(error)
        await memory.audit()
