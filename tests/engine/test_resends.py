"""A resent call gets the first one's answer, whatever has happened since."""

import asyncio

import pytest

from sandboxd.errors import Conflict
from sandboxd.model.checkpoint import CheckpointRequest, ForkRequest, ResumeRequest
from sandboxd.model.command import StartRequest
from sandboxd.model.sandbox import CreateRequest
from sandboxd.model.template import Recipe

SINCE = {
    "busy": lambda memory, box: box.start(StartRequest(command="sleep 50", timeout=60)),
    "destroyed": lambda memory, box: memory.engine.destroy(box.id),
    "paused": lambda memory, box: box.pause(),
    "restarted": lambda memory, box: memory.restart(crash=True),
}


def ids(infos):
    return [info.id for info in infos]


@pytest.mark.parametrize("since", SINCE)
async def test_a_fork_and_a_checkpoint(memory, since):
    parent = await memory.create(labels={"a": "b"})
    fork = ForkRequest(count=5, labels={"c": "d"}, idempotency_key="fork")
    save = CheckpointRequest(name="saved", idempotency_key="save")
    children, saved = await parent.fork(fork), await memory.engine.checkpoint(parent.id, save)
    await SINCE[since](memory, parent)
    parent, captures = memory.engine.sandbox(parent.id), memory.steps.visits["capture"]
    assert ids(await parent.fork(fork)) == ids(children)
    assert await memory.engine.checkpoint(parent.id, save) == saved
    assert memory.steps.visits["capture"] == captures
    with pytest.raises(Conflict, match="different request"):
        await parent.fork(ForkRequest(count=5, idempotency_key="fork"))
    with pytest.raises(Conflict, match="exists"):
        await memory.engine.checkpoint(children[0].id, save)


async def test_a_create_from_a_checkpoint_that_has_been_removed(memory):
    await memory.engine.checkpoint((await memory.create(env={"A": "1"})).id, CheckpointRequest(name="saved"))
    request = CreateRequest(checkpoint="saved", idempotency_key="key")
    first = await memory.engine.create(request, 3)
    await memory.engine.remove_checkpoint("saved")
    await memory.restart(crash=True)
    assert ids(await memory.engine.create(request, 3)) == ids(first)


CALLS = {
    "fork": lambda engine, id: engine.sandbox(id).fork(ForkRequest(count=2, idempotency_key="key")),
    "checkpoint": lambda engine, id: engine.checkpoint(id, CheckpointRequest(name="c", idempotency_key="k")),
    "pause": lambda engine, id: engine.sandbox(id).pause(),
    "resume": lambda engine, id: engine.sandbox(id).resume(ResumeRequest()),
}


@pytest.mark.parametrize("cut", ["beside", "hang-up", "crash"])
@pytest.mark.parametrize("call", CALLS)
async def test_a_call_that_is_resent_midway_takes_effect_once(memory, call, cut):
    box = await memory.create()
    await memory.exec(box.id, "echo kept >log")
    if call == "resume":
        await box.pause()
    await memory.settle()
    hold = memory.steps.hold("load" if call == "resume" else "capture", times=1)
    first = asyncio.create_task(CALLS[call](memory.engine, box.id))
    await hold.reached()
    asyncio.get_running_loop().call_later(1, hold.release)
    if cut == "crash":
        await memory.crash(first)
        await memory.start()
    elif cut == "hang-up":
        first.cancel()
    answer = await CALLS[call](memory.engine, box.id)
    if cut == "beside":
        assert await first == answer
    infos = await memory.engine.describe_all({})
    assert len(infos) == (3 if call == "fork" else 1)
    assert len(await memory.engine.checkpoints()) == (call == "checkpoint")
    assert (infos[0].state == "paused") == (call == "pause")
    for info in infos:
        await memory.engine.sandbox(info.id).resume(ResumeRequest())
        assert (await memory.exec(info.id, "cat log")).stdout == b"kept\n"


@pytest.mark.parametrize("crash", [False, True])
async def test_a_build_that_a_restart_cuts_goes_on(memory, crash):
    root = (await memory.engine.templates.describe("python")).recipe.rootfs
    for word in ("old", "new"):
        hold = memory.steps.hold("build", times=1)
        await memory.engine.templates.build(
            "mine", Recipe(rootfs=root, env={"A": word}, warmup="true", pool=0)
        )
        await hold.reached()
        await memory.restart(crash=crash)
        info = await memory.engine.templates.describe("mine", wait=60)
        assert (info.state, info.recipe.env) == ("ready", {"A": word})
        assert (await memory.exec((await memory.create(template="mine")).id, "echo $A")).stdout.split() == [
            word.encode()
        ]
    assert not list(memory.store.glob("recipes/building/*"))
