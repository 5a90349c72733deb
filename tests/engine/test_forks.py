"""Fork, checkpoint, pause and resume."""

import asyncio
import errno
import shutil
from unittest.mock import AsyncMock, patch

import pytest

from sandboxd.errors import Conflict, HostError, HostOverloaded, SandboxNotFound, SandboxPaused
from sandboxd.model.checkpoint import CheckpointRequest, ExportRequest, ForkRequest, ResumeRequest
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


async def test_a_command_that_comes_during_a_capture_waits_and_is_in_no_child(memory):
    parent = await memory.create()
    await memory.exec(parent.id, "echo before >log")
    hold = memory.steps.hold("capture")
    forking = asyncio.create_task(parent.fork(ForkRequest()))
    await hold.reached()
    command = asyncio.create_task(memory.exec(parent.id, "echo after >>log; sleep 1; cat log", timeout=2))
    await asyncio.sleep(100)
    hold.release()
    assert (await command).stdout == b"before\nafter\n"
    assert (await memory.exec((await forking)[0].id, "cat log")).stdout == b"before\n"


async def test_a_command_with_a_time_out_forbids_a_fork(memory):
    parent = await memory.create()
    job = await parent.start(StartRequest(command="sleep 5", timeout=10))
    with pytest.raises(Conflict, match="time-out"):
        await parent.fork(ForkRequest())
    await parent.wait(job)
    assert len(await parent.fork(ForkRequest())) == 1


async def test_a_fork_that_finds_no_room_never_stops_its_parent(memory):
    memory.configure("density = 3")
    parent, _ = await memory.create(), await memory.create()
    with pytest.raises(HostOverloaded):
        await parent.fork(ForkRequest(count=2, timeout=5))
    assert memory.steps.visits["capture"] == 0


async def test_at_most_eight_sandboxes_stand_still_at_once(memory):
    parents = [await memory.create() for _ in range(20)]
    hold = memory.steps.hold("capture")
    forks = asyncio.gather(*(parent.fork(ForkRequest()) for parent in parents))
    await memory.settle()
    assert sum(guest.stopped for guest in memory.guests.values()) == 8
    hold.release()
    assert [child.parent for (child,) in await forks] == [parent.id for parent in parents]


async def test_a_checkpoint_cannot_be_removed_under_a_create_and_its_copies_outlive_it(memory):
    source = await memory.create()
    await memory.exec(source.id, "echo saved >log")
    await memory.engine.checkpoint(source.id, CheckpointRequest(name="saved"))
    hold = memory.steps.hold("launch")
    creating = asyncio.create_task(memory.create(checkpoint="saved"))
    await memory.settle()
    with pytest.raises(Conflict, match="being started"):
        await memory.engine.remove_checkpoint("saved")
    hold.release()
    copy = await creating
    await memory.engine.remove_checkpoint("saved")
    assert (await memory.exec(copy.id, "cat log")).stdout == b"saved\n"


async def test_a_lease_that_runs_out_pauses_each_time_and_traffic_resumes_it(memory):
    made = await memory.create(ttl=10, on_expiry="pause", auto_resume=True)
    await memory.exec(made.id, "echo kept >log")
    await memory.restart(crash=True)
    for lifetime in (20, 301):
        await asyncio.sleep(lifetime)
        await memory.settle()
        box = memory.engine.sandbox(made.id)
        assert box.info.state == "paused" and box.id not in memory.guests
        await asyncio.gather(box.wake(), box.wake())
        assert (await memory.exec(box.id, "cat log")).stdout == b"kept\n"
    await memory.engine.destroy(box.id)


async def test_a_pause_at_expiry_that_fails_loses_nothing_and_is_tried_again(memory):
    box = await memory.create(ttl=10, on_expiry="pause")
    memory.steps.fail("capture")
    await asyncio.sleep(12)
    await memory.settle()
    assert (await memory.exec(box.id, "echo alive")).stdout == b"alive\n"
    await asyncio.sleep(31)
    await memory.settle()
    await box.wake()
    assert box.info.state == "paused"
    await memory.engine.destroy(box.id)


async def test_what_has_an_expiry_goes_at_it_even_after_a_restart(memory):
    brief, extended, resumed, lasting = [await memory.create(ttl=1000) for _ in range(4)]
    await memory.engine.checkpoint(brief.id, CheckpointRequest(name="brief", keep_for=100))
    await memory.engine.checkpoint(brief.id, CheckpointRequest(name="lasting"))
    assert brief.info.kept_until is None
    for box in (brief, extended, resumed):
        await box.pause(keep_for=100)
    await lasting.pause()
    assert (await extended.pause(keep_for=500)).kept_until > brief.info.kept_until + 399
    assert (await resumed.resume(ResumeRequest())).kept_until is None
    await memory.restart(crash=True, after=90)
    assert len(await memory.engine.checkpoints()) == 2 and len(await memory.engine.describe_all({})) == 4
    await asyncio.sleep(20)
    assert [info.name for info in await memory.engine.checkpoints()] == ["lasting"]
    assert {info.id for info in await memory.engine.describe_all({})} == {extended.id, resumed.id, lasting.id}
    with pytest.raises(SandboxNotFound, match="expired"):
        await memory.engine.sandbox(brief.id).resume(ResumeRequest())


async def test_a_destroy_during_an_export_outlasts_a_crash(memory, monkeypatch):
    await (box := await memory.create()).pause()
    monkeypatch.setattr(memory.engine.machinery.artifacts, "push", lambda *_, **__: asyncio.sleep(1000))
    export = asyncio.create_task(
        memory.engine.export_paused(box.id, ExportRequest(reference="127.0.0.1:1/a:b"))
    )
    await asyncio.sleep(1)
    await memory.engine.destroy(box.id)
    await memory.crash(export)
    await memory.start()
    assert not await memory.engine.describe_all({})
    await asyncio.sleep(3)
    assert not any((memory.store / "paused").iterdir())


async def test_a_saved_folder_that_will_not_move_fails_no_call_and_goes_later(memory):
    resumed, expired = [await memory.create(ttl=1000) for _ in range(2)]
    await resumed.pause()
    await expired.pause(keep_for=5)
    with patch.object(memory.engine.store.work, "take", side_effect=OSError(errno.ENOSPC, "full")):
        await resumed.resume(ResumeRequest())
        await asyncio.sleep(10)
    assert (await resumed.pause()).state == "paused"
    assert [folder.name for folder in (memory.store / "paused").iterdir()] == [resumed.id]


async def test_a_late_sweep_spares_what_another_worker_has_saved_under_the_name(memory):
    await memory.engine.checkpoint((await memory.create()).id, CheckpointRequest(name="c", keep_for=5))
    folder = memory.store / "checkpoints/c"
    theirs = shutil.copytree(folder, memory.folder / "theirs")
    with patch.object(memory.engine.store.work, "take", side_effect=OSError(errno.ENOSPC, "full")):
        await asyncio.sleep(10)
    shutil.rmtree(folder)
    theirs.rename(folder)
    await asyncio.sleep(10)
    memory.engine.machinery.checkpoints.read("c")
    assert memory.engine.snapshots.has_checkpoint("c")


async def test_the_only_copy_that_has_its_old_firecracker_is_not_removed_by_an_export(memory, monkeypatch):
    await memory.engine.checkpoint((await memory.create()).id, CheckpointRequest(name="old"))
    monkeypatch.setattr(memory.backend, "saved_by", AsyncMock(return_value="1.12.1"))
    with pytest.raises(Conflict, match=r"needs Firecracker 1\.12\.1"):
        await memory.engine.transfers.export_checkpoint(
            "old", ExportRequest(reference="127.0.0.1:1/a:b", remove=True)
        )
    assert len(await memory.engine.checkpoints()) == 1
