"""The running daemon clears what belongs to nobody, and nothing else."""

import asyncio
import os

from sandboxd.host.files import remove_tree
from sandboxd.model.checkpoint import CheckpointRequest
from sandboxd.model.template import Recipe
from tests.support.memory.holder import VMM

PASS = 11


def logged(memory, event):
    return [message for name, message in memory.log if name == event]


async def test_each_kind_is_cleared_counted_and_logged(memory):
    box = await memory.create()
    folders = [memory.store / "jails/memory/sb-0a", memory.store / "work/half-made"]
    files = [memory.runtime_dir / "leases" / name for name in ("sb-0b", f"{box.id}.partial")]
    for folder in folders:
        folder.mkdir()
    for file in files:
        file.touch()
    await memory.backend.site.launcher.spawn("sb-0c", [VMM])
    await asyncio.sleep(PASS)
    assert not any(path.exists() for path in (*folders, *files)) and "sb-0c" not in memory.guests
    assert memory.counters["leftovers_cleared"] == len(logged(memory, "leftover_cleared")) == 5
    assert (await memory.exec(box.id, "true")).ok


async def test_a_slot_that_could_not_be_cleaned_is_used_again_only_once_it_has_been(memory):
    box = await memory.create()
    slot, taken = box.info.slot, memory.backend.site.slots.taken
    memory.steps.fail("clean", OSError("busy"), times=4)
    await memory.engine.destroy(box.id)
    await asyncio.sleep(2 * PASS)
    assert slot in taken and len(logged(memory, "leftover_stays")) == 1
    await asyncio.sleep(2 * PASS)
    assert slot not in taken and memory.counters["leftovers_cleared"] == 1


async def test_what_is_being_made_saved_built_or_reaped_is_left_alone(memory):
    memory.configure('timeouts.restore = "600s"')
    root = (await memory.engine.templates.describe("python")).recipe.rootfs
    box, doomed = await memory.create(), await memory.create()
    for step in ("load", "capture", "clean", "agent.PREPARE"):
        memory.steps.delay(step, 2 * PASS)
    await memory.engine.destroy(doomed.id)
    await memory.engine.templates.build("mine", Recipe(rootfs=root, env={"A": "1"}, pool=0))
    calls = asyncio.gather(
        memory.create(template="mine"), memory.engine.checkpoint(box.id, CheckpointRequest(name="saved"))
    )
    await asyncio.sleep(3 * PASS)
    memory.steps.clear()
    await calls
    assert memory.counters["leftovers_cleared"] == memory.counters["restore_failures"] == 0


def test_a_tree_is_deleted_even_where_a_file_has_gone_first(tmp_path, monkeypatch):
    (jail := tmp_path / "jail/root").mkdir(parents=True)
    for name in "abc":
        (jail / name).touch()
    unlink = os.unlink

    def raced(*arguments, **options):
        unlink(*arguments, **options)
        unlink(*arguments, **options)

    with monkeypatch.context() as patched:
        patched.setattr(os, "unlink", raced)
        remove_tree(jail.parent)
    assert not jail.parent.exists()
