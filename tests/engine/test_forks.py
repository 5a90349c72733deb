"""Fork, checkpoint, pause and resume."""

import pytest

from sandboxd.errors import HostError, SandboxPaused
from sandboxd.model.checkpoint import ForkRequest, ResumeRequest
from sandboxd.model.command import StartRequest


async def test_children_have_the_parents_files_and_commands_and_go_their_own_ways(memory):
    parent = await memory.create()
    job = await parent.start(StartRequest(command="echo parent >log; sleep 5; hostname"))
    children = await parent.fork(ForkRequest(count=96))
    assert {info.node for info in children} == {0, 1, 2}
    for info in (parent.info, *children):
        assert (await memory.engine.sandbox(info.id).wait(job)).stdout == f"{info.id}\n".encode()
        result = await memory.exec(info.id, f"echo {info.id} >>log; cat log")
        assert result.stdout == f"parent\n{info.id}\n".encode()


async def test_a_failed_capture_leaves_the_parent_running(memory):
    parent = await memory.create()
    memory.steps.fail("capture")
    with pytest.raises(HostError, match="capture"):
        await parent.fork(ForkRequest())
    assert (await memory.exec(parent.id, "echo alive")).stdout == b"alive\n"


async def test_a_paused_sandbox_has_no_process_and_resumes_after_a_restart(memory):
    box = await memory.create()
    await memory.exec(box.id, "echo kept >log")
    await box.pause()
    await memory.restart(crash=True)
    assert box.id not in memory.guests
    with pytest.raises(SandboxPaused):
        await memory.exec(box.id, "true")
    await memory.engine.sandbox(box.id).resume(ResumeRequest())
    assert (await memory.exec(box.id, "cat log")).stdout == b"kept\n"
