"""Images without a snapshot of their own: blank pools, sizes, promotion, and the layers that they share."""

import asyncio
from contextlib import suppress
from unittest.mock import patch

import pytest

from sandboxd.errors import HostOverloaded, InvalidRequest, LimitExceeded, SandboxLost, TemplateError
from sandboxd.guestlink.files import in_one_piece
from sandboxd.host.files import remove_tree
from sandboxd.model.checkpoint import CheckpointRequest, ForkRequest, ResumeRequest
from sandboxd.model.sandbox import CreateRequest
from sandboxd.model.template import Recipe, Step
from sandboxd.model.units import GIB, MIB, TIB
from sandboxd.templates.sources.contents import verified
from tests.support.images import entry, oci_archive, tar, tiny


async def register(memory, *names, setup=(), padding=0, **recipe):
    """Each is the python template's root files, and a layer with its name in /mark."""
    root = str(memory.folder / "root.tar")
    for name in names:
        files = tar(entry("mark", name.encode()), entry("padding", bytes(padding)))
        layer = Step.of_layer(await memory.engine.templates.upload(in_one_piece(files)))
        recipes = {name: Recipe(rootfs=root, setup=[layer, *setup], **{"pool": 0, **recipe})}
        await memory.engine.templates.register(recipes)


async def mark(memory, box, path="/mark"):
    return (await memory.exec(box.id, f"cat {path}")).stdout.decode()


async def use(memory, name, **request):
    box = await memory.create(template=name, **request)
    assert await mark(memory, box) == name
    info = box.info
    await memory.engine.destroy(box.id)
    await memory.settle()
    return info


def pools(memory):
    return {(pool.template, pool.memory): pool.pool_target for pool in memory.engine.host.status().pools}


def layers(memory):
    return set(memory.store.glob("images/layer-*"))


async def test_new_images_take_pooled_blanks_and_only_their_own_layers(memory):
    await register(memory, *"abcd")
    await use(memory, "a")
    memory.steps.visits.clear()
    for name in "bcd":
        info = await use(memory, name)
        assert info.pool_hit and "mount" in info.stages
    assert (memory.steps.visits["build"], memory.steps.visits["convert"]) == (0, 3)
    assert len(layers(memory)) == 5
    assert pools(memory) == {(None, 256 * MIB): 3}
    assert (await memory.engine.templates.describe("d")).pooled == 3


@pytest.mark.parametrize("name", ["a", "python"])
async def test_a_create_has_the_size_that_it_names(memory, name):
    await register(memory, "a")
    request = {"template": name, "vcpus": 3, "memory": 10**9, "disk": GIB}
    boxes = await asyncio.gather(*(memory.create(**request) for _ in range(5)))
    assert {(box.info.template, box.info.vcpus, box.info.memory) for box in boxes} == {(name, 3, 954 * MIB)}
    assert boxes[0].recipe.disk == GIB
    await memory.settle()
    boots = memory.steps.visits["build"]
    assert (await memory.create(**request)).info.pool_hit
    assert (await memory.create(template=name)).info.memory == 256 * MIB
    await memory.restart()
    assert (await memory.create(**request)).info.vcpus == 3
    assert memory.steps.visits["build"] == boots
    assert [info.name for info in await memory.engine.templates.describe_all()] == ["a", "python"]


async def test_a_size_that_cannot_be_is_refused_before_any_boot(memory):
    await memory.engine.checkpoint((await memory.create()).id, CheckpointRequest(name="saved"))
    memory.steps.visits.clear()
    with pytest.raises(LimitExceeded, match="memory"):
        await memory.create(memory=4 * TIB)
    with pytest.raises(InvalidRequest, match="size that it was saved with"):
        await memory.create(checkpoint="saved", vcpus=2)
    assert not memory.steps.visits["build"]


async def test_a_create_does_not_outwait_its_timeout_for_a_boot(memory):
    memory.steps.delay("build", 30)
    with pytest.raises(HostOverloaded, match="still booting"):
        await memory.create(vcpus=2, timeout=5)
    assert (await memory.create(vcpus=2)).info.stages["build"] == pytest.approx(25, abs=1)


async def test_a_blank_pool_follows_demand(memory):
    memory.configure("pool.size = 16\nimages.promote_after = 0")
    await register(memory, "a")
    await use(memory, "a")
    assert pools(memory) == {(None, 256 * MIB): 12}
    await memory.engine.create(CreateRequest(template="a"), 36)
    assert 36 <= pools(memory)[None, 256 * MIB] <= 39
    await asyncio.sleep(200)
    assert pools(memory) == {(None, 256 * MIB): 12}
    await asyncio.sleep(900)
    assert not pools(memory)


async def test_where_creates_may_name_images_their_size_always_has_blanks(memory):
    memory.configure('images.registries = ["registry.example"]')
    await asyncio.sleep(2000)
    assert pools(memory) == {(None, GIB): 3}


async def test_a_popular_image_gets_a_snapshot_in_the_background(memory):
    memory.configure("images.promote_after = 8")
    await register(memory, "a")
    await use(memory, "a")
    hold = memory.steps.hold("build")
    await memory.engine.create(CreateRequest(template="a"), 7)
    await hold.reached()
    assert "mount" in (await use(memory, "a")).stages
    memory.steps.clear()
    await memory.settle()
    assert "mount" not in (await use(memory, "a")).stages
    assert (await use(memory, "a")).pool_hit
    await memory.engine.destroy_labelled({})
    await memory.engine.templates.remove("a")
    await memory.settle()
    assert ("a", 256 * MIB) not in pools(memory)
    assert len(layers(memory)) == 1


async def test_a_failed_promotion_costs_no_create(memory):
    memory.configure("images.promote_after = 2")
    await register(memory, "a")
    await use(memory, "a")
    memory.steps.fail("build", times=100)
    for _ in range(4):
        assert "mount" in (await use(memory, "a")).stages


@pytest.mark.parametrize("step", ["insert", "agent.MOUNT"])
async def test_a_blank_that_is_lost_while_it_mounts_is_replaced(memory, step):
    await register(memory, "a")
    await use(memory, "a")
    memory.steps.fail(step, SandboxLost("gone"), times=2)
    await use(memory, "a")
    memory.steps.fail(step, SandboxLost("gone"), times=3)
    with pytest.raises(SandboxLost) as caught:
        await memory.create(template="a")
    assert caught.value.origin == "host"


async def test_a_create_cancelled_at_any_turn_leaks_nothing(memory):
    await register(memory, "a")
    for turns in range(0, 400, 3):
        call = asyncio.create_task(memory.create(template="a", vcpus=1 + turns % 2))
        await memory.clock.turns(turns % 61)
        call.cancel()
        await asyncio.gather(call, return_exceptions=True)
    await use(memory, "a")


async def test_such_a_sandbox_forks_pauses_and_outlives_its_daemon_and_its_template(memory):
    await register(memory, "a")
    box = await memory.create(template="a", ttl=3600)
    (child,) = await box.fork(ForkRequest(count=1))
    await memory.engine.checkpoint(box.id, CheckpointRequest(name="saved"))
    await memory.engine.sandbox(child.id).pause()
    await memory.restart(crash=True)
    await memory.engine.templates.remove("a")
    await memory.settle()
    assert len(layers(memory)) == 2
    await memory.engine.sandbox(child.id).resume(ResumeRequest())
    for each in (box, child, await memory.create(checkpoint="saved")):
        assert await mark(memory, each) == "a"


async def test_eviction_takes_an_images_own_layers_and_spares_what_is_shared_or_in_use(memory):
    await register(memory, *"abcd", padding=MIB)
    used = await memory.create(template="a")
    kept = layers(memory)
    memory.configure(f"images.cache_size = {memory.engine.host.status().cache_used + 3 * MIB // 2}")
    for name in "bcdb":
        await use(memory, name)
        assert kept < layers(memory) and len(layers(memory)) == 3
    assert await mark(memory, used) == "a"


@pytest.mark.parametrize("restart", [False, True])
async def test_a_layer_that_is_written_to_takes_only_its_own_sandboxes(memory, restart):
    await register(memory, "a", "b")
    other = await memory.create(template="a")
    before = layers(memory)
    box = await memory.create(template="b")
    (layer,) = layers(memory) - before
    if restart:
        await memory.stop()
    (layer / "files").write_bytes(b"damaged")
    if restart:
        await memory.start()
    await asyncio.sleep(0.001)
    with pytest.raises(SandboxLost, match="damaged"):
        await mark(memory, box)
    assert await mark(memory, other) == "a"
    await use(memory, "b")


async def test_a_deleted_blank_is_booted_again(memory):
    await register(memory, "a")
    await use(memory, "a")
    remove_tree(*memory.store.glob("images/blank-*"))
    await asyncio.sleep(0.001)
    await use(memory, "a")


async def test_a_set_up_step_runs_once_for_all_that_share_it_and_all_below_it(memory):
    first, second = "echo 1 >>/log", "echo 2 >>/log"
    await register(memory, "a", setup=[first])
    await use(memory, "a")
    recipe = (await memory.engine.templates.describe("a")).recipe

    async def conversions(name, *more):
        memory.steps.visits.clear()
        await memory.engine.templates.build(name, Recipe(rootfs=recipe.rootfs, setup=[*recipe.setup, *more]))
        if error := await memory.engine.templates.follow_build(name, lambda _: None):
            raise TemplateError(error)
        return memory.steps.visits["convert"]

    with pytest.raises(TemplateError, match="step 4 of 4"):
        await conversions("b", second, "false")
    assert await conversions("b", second, "echo 3 >>/log") == 1
    assert await conversions("c", second) == 0
    assert await conversions("d", "echo 3 >>/log") == 1
    logs = [await mark(memory, await memory.create(template=name), "/log") for name in "bcd"]
    assert logs == ["1\n2\n3\n", "1\n2\n", "1\n3\n"]


async def test_more_layers_than_drives(memory):
    await register(memory, "a", setup=[f"echo {n} >/f{n}" for n in range(15)])
    box = await memory.create(template="a")
    assert len(memory.guests[box.id].drives) <= 12
    assert [await mark(memory, box, f"/f{n}") for n in range(15)] == [f"{n}\n" for n in range(15)]


async def test_a_layer_that_is_deleted_while_a_create_stands_in_line_is_made_again(memory):
    memory.configure("density = 1")
    await register(memory, "a", "b")
    await use(memory, "b")
    before = layers(memory)
    await use(memory, "a")
    ahead = await memory.create(template="b")
    waiting = asyncio.create_task(use(memory, "a"))
    await asyncio.sleep(1)
    (layer,) = layers(memory) - before
    remove_tree(layer)
    await asyncio.sleep(1)
    await memory.engine.destroy(ahead.id)
    await waiting
    assert layer.exists()


@pytest.mark.parametrize("warmup", [None, ["true"]])
async def test_a_layer_that_is_damaged_while_a_create_waits_for_a_boot_is_made_again(memory, warmup):
    await register(memory, "a", "b", warmup=warmup)
    await use(memory, "b")
    before = layers(memory)
    await use(memory, "a")
    hold = memory.steps.hold("build")
    waiting = asyncio.create_task(use(memory, "a", vcpus=2))
    await hold.reached()
    remove_tree(*(layers(memory) - before))
    await asyncio.sleep(1)
    memory.steps.clear()
    await waiting


async def test_a_template_that_is_never_evicted_runs_its_steps_however_full_the_cache(memory):
    await memory.create()
    memory.configure(f"images.cache_size = {MIB}")
    memory.steps.delay("slot", 1)
    memory.steps.visits.clear()
    await register(memory, "a", setup=["echo 1 >/one", "echo 2 >/two"], padding=MIB, pool=1)
    await use(memory, "a")
    assert memory.steps.visits["build"] == 2


async def test_promotions_keep_no_create_waiting(memory):
    memory.configure("images.promote_after = 2")
    await register(memory, *"abcdef")
    await use(memory, "a")
    memory.steps.delay("build", 30)
    for name in "abcdef" * 2:
        await memory.create(template=name)
    await memory.create(template="a", vcpus=2, timeout=35)
    for name in "abcdef":
        await use(memory, name)
        await asyncio.sleep(35)
        assert "mount" not in (await use(memory, name)).stages


@pytest.mark.parametrize("later", [["false"], [f"echo >/f{n}" for n in range(15)]], ids=["failed", "merged"])
async def test_the_steps_of_a_removed_template_run_again(memory, later):
    async def steps_run():
        await register(memory, "a", setup=["echo >/first", *later])
        memory.steps.visits.clear()
        with suppress(TemplateError):
            await use(memory, "a")
        return memory.steps.visits["convert"]

    first = await steps_run()
    await memory.restart()
    await memory.engine.templates.remove("a")
    await memory.settle()
    assert await steps_run() >= first - 1  # the uploaded layer is no step


async def test_the_standing_blanks_follow_a_change_of_what_guests_boot_from(memory):
    memory.configure('images.registries = ["registry.example"]')
    await memory.settle()
    (old,) = memory.store.glob("images/blank-*")
    memory.backend.version = "a later one"
    memory.engine.host.reload()
    await memory.settle()
    (new,) = memory.store.glob("images/blank-*")
    assert new != old and pools(memory) == {(None, GIB): 3}


async def test_an_archive_is_not_read_again_for_each_step(memory):
    archive = oci_archive(only=tiny("a", compress=bytes, suffix=""))
    upload = await memory.engine.templates.upload(in_one_piece(archive))
    await memory.engine.templates.register({"a": Recipe(image=upload, setup=["echo >/1", "echo >/2"])})
    with patch("sandboxd.templates.sources.uploads.verified", wraps=verified) as read:
        await use(memory, "a")
    assert read.call_count == 3  # its config and its two layers


async def test_builds_that_each_fit_the_cache_do_not_wait_for_each_others_layers(memory):
    await memory.create()
    memory.configure(f"images.cache_size = {5 * MIB // 2}")
    for name in "abc":
        upper = await memory.engine.templates.upload(in_one_piece(tar(entry(name, bytes(MIB)))))
        await register(memory, name, setup=["echo >/between", Step.of_layer(upper)], padding=MIB)
    memory.steps.delay("convert", 1)
    await asyncio.gather(*(use(memory, name, timeout=60) for name in "abc"))
    assert memory.engine.host.status().cache_used <= 5 * MIB // 2


async def test_a_removed_template_keeps_no_pool_though_only_its_snapshot_was_left(memory):
    memory.configure("images.promote_after = 1")
    await register(memory, "a")
    for _ in range(2):
        await use(memory, "a")
    assert ("a", 256 * MIB) in pools(memory)
    remove_tree(memory.engine.catalog.templates["a"].image.path)
    await memory.settle()
    await memory.engine.templates.remove("a")
    await memory.settle()
    assert ("a", 256 * MIB) not in pools(memory)
    assert len(layers(memory)) == 1


async def test_a_create_that_stood_in_line_gets_the_image_that_was_built_meanwhile(memory):
    memory.configure("density = 1")
    await register(memory, "a", "b")
    first = await memory.create(template="a")
    waiting = asyncio.create_task(memory.create(template="a"))
    await memory.settle()
    await memory.engine.templates.build("a", (await memory.engine.templates.describe("b")).recipe)
    await memory.settle()
    await memory.engine.destroy(first.id)
    assert await mark(memory, await waiting) == "b"
