"""A container and its execs on a scripted sandbox, for the moments that a real one makes rare."""

import asyncio
import errno
from contextlib import aclosing
from unittest.mock import AsyncMock, Mock

import pytest

from sandboxd.api.docker.container import Container
from sandboxd.api.docker.log import Log
from sandboxd.api.docker.options import Config, ExecConfig, HostConfig
from sandboxd.api.docker.record import VERSION, Record
from sandboxd.background import Background
from sandboxd.errors import Conflict, HostError
from sandboxd.model.command import ExecResult, Output


@pytest.fixture
async def container(tmp_path):
    record = Record(
        version=VERSION,
        sandbox_id="sb-0123456789abcdef",
        name="job",
        image_id="",
        config=Config(cmd=["false"]),
        host_config=HostConfig(),
        ports=[],
        folders=[],
        created=0,
        expires=1e12,
    )
    sandboxes, work = AsyncMock(sandbox=Mock(return_value=AsyncMock(id=record.sandbox_id))), Background()
    yield Container(record, tmp_path / "record", Log(tmp_path / "log"), sandboxes, work, Mock())
    await work.cancel()


async def test_a_log_is_read_to_where_it_ended_however_fast_it_grows(container):
    await container.log.append(1, Output(stdout=b"old"), 10**6)
    with container.log.reading(from_start=True) as cursor:
        async with aclosing(container.output(cursor, lambda: True)) as batches:
            assert [it.stdout for it in await anext(batches)] == [b"old"]
            await container.log.append(1, Output(stdout=b"new"), 10**6)
            assert await anext(batches, None) is None


async def test_a_start_that_a_removal_overtakes_fails(container):
    """Its waiter has been given the exit code of a container that never ran, which is 0."""

    async def start(_):
        await container.remove()

    container.box.start, container.box.output = start, lambda *_: asyncio.Future()
    with pytest.raises(Conflict, match="removed"):
        await container.start()


@pytest.mark.parametrize("attached", [False, True])
async def test_an_exec_that_the_host_cannot_record_is_an_error(container, attached):
    container.box.start.side_effect = OSError(errno.ENOSPC, "No space left on device")
    with pytest.raises(HostError, match="No space"):
        await container.execs.add(ExecConfig(cmd=["true"]), from_cli=False).start(attached=attached)


async def test_an_exec_whose_caller_never_listens_runs_to_its_end(container):
    container.box.output.return_value = Output(stdout=b"unheard", result=ExecResult(exit_code=3))
    it = container.execs.add(ExecConfig(cmd=["cat"], attach_stdin=True), from_cli=False)
    await it.start(attached=True)
    it.leave()
    for _ in range(10):
        await asyncio.sleep(0)
    assert it.exit_code == 3


@pytest.mark.parametrize("turns", range(1, 12))
@pytest.mark.parametrize("call", ["restart", "commit"])
async def test_a_caller_that_hangs_up_leaves_the_container_running(container, call, turns):
    ends = asyncio.Queue()
    container.box.output = lambda *_: ends.get()
    container.box.signal.side_effect = lambda *_: ends.put_nowait(Output(result=ExecResult(exit_code=143)))
    await container.start()
    caller = asyncio.create_task(
        container.restart(15, None) if call == "restart" else container.while_paused(AsyncMock())
    )
    for turn in range(100):
        await asyncio.sleep(0)
        if turn + 1 == turns:
            caller.cancel()
    assert (container.record.status, container.record.runs) == ("running", 1 + (call == "restart"))
