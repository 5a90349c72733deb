"""A fault of the host fails no more than it must, and what it fails can be tried again."""

import asyncio
import errno
import math

import pytest

from sandboxd.engine import records
from sandboxd.errors import SandboxdError, SandboxLost
from sandboxd.model.checkpoint import ResumeRequest
from sandboxd.model.sandbox import CreateRequest
from sandboxd.model.template import Recipe


async def host_fault(call):
    with pytest.raises(SandboxdError) as caught:
        await call
    assert (caught.value.origin, caught.value.retryable) == ("host", True), repr(caught.value)
    return caught.value


async def test_one_fault_under_many_restores_counts_once(memory):
    died = asyncio.Event()

    async def die(_):
        await died.wait()
        raise OSError(None, "the restorer died")

    # Each of the three NUMA nodes has 64 CPUs, and so 16 restores under way.
    memory.steps.on("load", die, times=48)
    creates = asyncio.gather(*(memory.create() for _ in range(90)))
    await memory.settle()
    died.set()
    assert len(await creates) == 90
    assert memory.counters["restore_failures"] == 48


async def test_a_resume_outlasts_one_lost_restore(memory):
    box = await memory.create()
    await box.pause()
    await memory.settle()
    memory.steps.fail("load", OSError(None, "the restorer died"))
    assert (await memory.engine.sandbox(box.id).resume(ResumeRequest())).state == "running"


@pytest.mark.parametrize("step", ["slot", "launch", "spawn", "load", "agent.PREPARE"])
async def test_a_lasting_fault_is_retryable_in_a_create_and_in_a_build(memory, step):
    root = (await memory.engine.templates.describe("python")).recipe.rootfs
    memory.steps.fail(step, times=math.inf)
    await host_fault(memory.engine.create(CreateRequest(), 20))
    await memory.engine.templates.register({"cold": Recipe(rootfs=root, env={"A": "1"}, pool=0)})
    await host_fault(memory.create(template="cold"))
    memory.steps.clear()
    assert await memory.engine.create(CreateRequest(), 20) and await memory.create(template="cold")


async def test_a_full_runtime_folder_is_retryable(memory, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patched:
        patched.setattr(records, "_put", full)
        assert "No space left" in str(await host_fault(memory.engine.create(CreateRequest(), 3)))
    assert await memory.create()


async def test_a_lease_does_not_expire_while_the_daemon_stands_still(memory):
    box = await memory.create(ttl=10)
    memory.clock.stall(60)
    await asyncio.sleep(0.1)
    box.renew(10)


@pytest.mark.parametrize("damage", [b"", b"\xf9", None], ids=["truncated", "damaged", "deleted"])
async def test_a_record_is_mended_while_the_daemon_runs(memory, damage):
    box = await memory.create()
    record = memory.runtime_dir / "leases" / box.id
    record.unlink() if damage is None else record.write_bytes(damage)
    assert (await memory.exec(box.id, "echo once >>log", id="once")).ok
    await asyncio.sleep(11)
    await memory.restart(crash=True)
    await memory.exec(box.id, "echo once >>log", id="once")
    assert (await memory.exec(box.id, "cat log")).stdout == b"once\n"


async def test_a_record_that_a_new_daemon_cannot_read_is_a_loss(memory):
    box = await memory.create()
    await memory.stop()
    (memory.runtime_dir / "leases" / box.id).write_bytes(b"\xf9")
    await memory.start()
    assert isinstance(await host_fault(memory.exec(box.id, "true")), SandboxLost)
