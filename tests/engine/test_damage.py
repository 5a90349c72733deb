"""Each stored file in turn, on a backend with snapshots: the right result, or an error of the host."""

import asyncio
import os

import pytest

from sandboxd.errors import HostError, SandboxdError, SandboxLost
from sandboxd.model.checkpoint import CheckpointRequest, ResumeRequest


def flip(path):
    with path.open("r+b") as file:
        file.seek(path.stat().st_size // 2)
        file.write(b"\xf9")
    os.utime(path, ns=(0, path.stat().st_mtime_ns + 1))  # the test may be quicker than the kernel's tick


DAMAGE = {"damaged": flip, "truncated": lambda path: os.truncate(path, 0), "deleted": os.unlink}
#: What each file's loss may cost.
FILES = {
    "store/images/*/memory": {"leased"},
    "store/images/[!l]*/note.json": set(),
    "store/images/layer-*/files": {"leased"},
    "store/images/layer-*/note.json": set(),
    "store/images/.digest-*": set(),
    "store/checkpoints/*/memory": {"checkpoint"},
    "store/checkpoints/*/saved.json": {"checkpoint"},
    "store/paused/*/memory": {"paused"},
    "store/paused/*/saved.json": {"paused"},
    "run/leases/.fates": set(),
}


@pytest.mark.parametrize("starting", [False, True], ids=["running", "starting"])
@pytest.mark.parametrize("how", DAMAGE)
@pytest.mark.parametrize("pattern", FILES)
async def test_a_file_costs_no_more_than_what_it_holds(memory, pattern, how, starting):
    leased, paused, _ = await memory.create(), await memory.create(), await memory.create(ttl=0.1)
    await memory.engine.checkpoint(leased.id, CheckpointRequest(name="saved"))
    await paused.pause()
    await memory.settle()
    if starting:
        await memory.stop()
    (path,) = memory.folder.glob(pattern)
    DAMAGE[how](path)
    if starting:
        await memory.start()
    await asyncio.sleep(0.001)  # a real request also comes through the event loop

    async def same():
        return leased

    uses = {
        "new": memory.create,
        "leased": same,
        "checkpoint": lambda: memory.create(checkpoint="saved"),
        "paused": lambda: memory.engine.sandbox(paused.id).resume(ResumeRequest()),
    }
    errors = {}
    for name, use in uses.items():
        try:
            assert (await memory.exec((await use()).id, "echo right")).stdout == b"right\n"
        except SandboxdError as error:
            errors[name] = error
    assert errors.keys() <= FILES[pattern]
    for error in errors.values():
        assert isinstance(error, HostError | SandboxLost) and str(path.parent) in str(error)
    await memory.engine.destroy(paused.id)
    await memory.engine.remove_checkpoint("saved")


async def test_a_checkpoint_lists_its_damage_and_its_running_copies_are_lost(memory):
    await memory.engine.checkpoint((await memory.create()).id, CheckpointRequest(name="saved"))
    copy = await memory.create(checkpoint="saved")
    flip(path := memory.store / "checkpoints/saved/memory")
    with pytest.raises(SandboxLost, match="damaged"):
        await memory.exec(copy.id, "true")
    assert str(path) in (await memory.engine.checkpoints())[0].problem
