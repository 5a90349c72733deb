"""Many templates: lazy builds, imports, prefetches and eviction, on the bubblewrap backend."""

import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from sandboxd import AsyncClient, HostOverloaded, InvalidRequest, Recipe, TemplateError, TemplateNotFound
from sandboxd.host.files import remove_tree
from sandboxd.model.template import Imported
from tests.support.images import entry, marked, write_layout
from tests.support.local import BIN
from tests.support.waiting import wait_for

#: What each image adds to the base that they share.
OWN = 1 << 20


def register(client, registry, *names, **recipe):
    images = {name: marked(name, entry("padding", bytes(OWN))) for name in names}
    recipes = {
        n: Recipe(image=registry.push(f"{n}:1", it), **{"pool": 0, **recipe}) for n, it in images.items()
    }
    client.import_templates(recipes)
    return images


def mark_of(client, template, **options):
    with client.create(template, **options) as box:
        return box.exec(["cat", "/mark"]).stdout.decode()


def states(client):
    return {info.name: info.state for info in client.templates()}


def room_for(count, daemon, client, name, more=""):
    """Builds `name`, and sizes the cache for the base and `count` such images."""
    wait_for(lambda: not client.status().cache_used, "an empty cache")
    assert mark_of(client, name) == name
    budget = client.status().cache_used + int((count - 0.5) * OWN)
    daemon.configure(f"images.cache_size = {budget}\n{more}")
    return budget


def test_thousands_of_templates_cost_nothing_until_one_is_used(daemon, client, registry, tmp_path):
    image = marked("many")
    (tmp_path / "list").write_text(
        "".join(f"t{n} {registry.push(f'many:{n}', image)}\n" for n in range(2000))
    )
    client.import_templates({"t7": Recipe(image=f"{registry.address}/many:7", pool=0)})
    done = subprocess.run(
        [BIN / "sandboxctl", "template", "import", tmp_path / "list"], env=daemon.env, capture_output=True
    )
    assert done.stdout == b"1999 added, 0 changed, 1 unchanged\n", done.stderr
    # Had the daemon read it at its start, it would have logged that.
    (daemon.store / "recipes/t9.json").write_text("{")
    daemon.restart(signal.SIGKILL)
    assert client.status().templates == []
    assert "t9.json" not in daemon.log.read_text()
    assert registry.pulls(image) == 0
    assert mark_of(client, "t1999") == "many"
    listed = states(client)
    assert (len(listed), listed["t0"], listed["t9"], listed["t1999"]) == (2000, "cold", "failed", "ready")
    with pytest.raises(TemplateError, match=r"t9\.json"):
        client.create("t9")
    client.remove_template("t9")
    client.remove_template("t1999")
    for path in daemon.store.glob("recipes/t*.json"):
        path.unlink()


def test_an_import_is_all_or_none_and_a_change_takes_effect(client, registry):
    register(client, registry, "first")
    assert mark_of(client, "first") == "first"
    same, other = (
        Recipe(image=f"{registry.address}/first:1", pool=0),
        Recipe(image=registry.push("b:1", marked("b"))),
    )
    with pytest.raises(InvalidRequest, match="not a template name"):
        client.import_templates({"fine": other, "not fine": other})
    assert client.import_templates({"first": same}) == Imported(unchanged=1)
    assert states(client) == {"first": "ready"}
    assert client.import_templates({"first": other}) == Imported(changed=1)
    assert mark_of(client, "first") == "b"


def test_an_image_is_built_once_however_many_ask(client, registry):
    image = register(client, registry, "once")["once"]
    client.import_templates({"twin": client.template("once").recipe})
    with ThreadPoolExecutor(8) as threads:
        assert set(threads.map(lambda name: mark_of(client, name), ["once", "twin"] * 4)) == {"once"}
    assert registry.pulls(image) == 1


def test_with_more_images_than_the_cache_holds_every_create_succeeds(daemon, client, registry):
    names = list(register(client, registry, *(f"n{number}" for number in range(12))))
    budget = room_for(3, daemon, client, "n0")

    def use(name):
        with client.create(name) as box:
            assert client.status().cache_used <= budget
            assert len(list(daemon.store.glob("images/[0-9a-f]*"))) <= 3
            # The base, and one for each image and each build that is under way.
            assert len(list(daemon.store.glob("images/layer-*"))) <= 1 + 3 + 4
            return box.read("/mark").decode()

    with ThreadPoolExecutor(6) as threads:
        assert list(threads.map(use, names)) == names
    assert int(subprocess.check_output(["du", "-sB1", daemon.store / "images"]).split()[0]) <= budget
    assert sorted(states(client).values()) == ["cold"] * 9 + ["ready"] * 3


def test_the_least_recently_used_goes_and_comes_back_as_it_was(daemon, client, registry):
    register(client, registry, "a", "b", "c")
    room_for(2, daemon, client, "a")
    assert [mark_of(client, name) for name in "ba"] == ["b", "a"]
    registry.push("b:1", marked("the tag has moved"))
    daemon.restart()
    assert mark_of(client, "c") == "c"
    assert states(client) == {"a": "ready", "b": "cold", "c": "ready"}
    assert mark_of(client, "b") == "b"


def test_an_image_that_a_create_named_stays_pinned_until_it_is_removed(daemon, client, registry):
    reference = registry.push("open/moving:latest", marked("before"))
    assert mark_of(client, reference) == "before"
    registry.push("open/moving:latest", marked("after"))
    remove_tree(daemon.store / "images" / client.template(reference).key)
    daemon.restart()
    assert mark_of(client, reference.removesuffix(":latest")) == "before"
    client.remove_template(reference)
    assert mark_of(client, reference) == "after"


def test_a_build_waits_for_an_image_in_use_and_a_pool_gives_way(daemon, client, registry):
    register(client, registry, "busy", "next", pool=None)
    room_for(1, daemon, client, "busy")
    with client.create("busy") as box:
        client.prefetch(["next"])
        wait_for(lambda: "images in use fill its" in (client.template("next").detail or ""), "the build")
        with pytest.raises(HostOverloaded, match="making room in the cache"):
            client.create("next", timeout=0)
        assert box.exec("cat /mark").stdout == b"busy"
    assert mark_of(client, "next") == "next"
    assert states(client) == {"busy": "cold", "next": "ready"}


def test_a_create_that_waits_for_room_on_the_host_keeps_its_image(daemon, client, registry):
    register(client, registry, "leased", "waiting", "other", "another")
    room_for(3, daemon, client, "leased", "density = 1")
    with ThreadPoolExecutor(1) as threads:
        with client.create("leased"):
            waiting = threads.submit(mark_of, client, "waiting")
            wait_for(lambda: client.status().queued, "the second create")
            for name in ("other", "another"):
                client.prefetch([name], wait=True)
            assert states(client) == {
                "leased": "ready",
                "waiting": "ready",
                "other": "cold",
                "another": "ready",
            }
        assert waiting.result() == "waiting"


def test_a_create_goes_before_the_prefetches(client, registry):
    stuck = [f"stuck{number}" for number in range(5)]
    register(client, registry, *stuck, "wanted")
    gate = threading.Event()
    registry.gates = dict.fromkeys(stuck, gate)
    try:
        with pytest.raises(TemplateNotFound):
            client.prefetch(["wanted", "unknown"])
        assert client.prefetch([*stuck, "wanted"])[-1].detail == "waiting its turn"
        assert mark_of(client, "wanted") == "wanted"
        assert {states(client)[name] for name in stuck} == {"building"}
    finally:
        gate.set()
    assert {info.state for info in client.prefetch(stuck, wait=True)} == {"ready"}


def test_only_resident_and_recent_templates_have_pools(daemon, client, registry):
    def pooled():
        return {info.name for info in client.status().templates if info.pool_target}

    daemon.configure("pool.templates = 1")
    register(client, registry, "older", "newer", pool=None)
    register(client, registry, "resident", pool=1)
    assert [mark_of(client, name) for name in ("resident", "older", "newer")] == [
        "resident",
        "older",
        "newer",
    ]
    assert pooled() == {"resident", "newer"}
    daemon.restart()
    wait_for(lambda: pooled() == {"resident", "newer"}, "the pools")
    daemon.configure('images.cache_size = "1M"')
    wait_for(lambda: states(client) == {"resident": "ready", "older": "cold", "newer": "cold"}, "evictions")
    with pytest.raises(TemplateError, match=r"raise images\.cache_size"):
        client.create("older")
    pulled = registry.fetches.total()
    daemon.restart()
    assert (mark_of(client, "resident"), registry.fetches.total()) == ("resident", pulled)


def test_a_full_disk_fails_the_build_and_nothing_else(daemon, client, registry):
    register(client, registry, "running", "new")
    with client.create("running") as box:
        daemon.configure('images.keep_free = "1000T"')
        with pytest.raises(HostOverloaded, match="too full for templates"):
            client.create("new")
        with pytest.raises(HostOverloaded, match="too full for templates"):
            client.upload_root([b"files"])
        assert box.exec("cat /mark").stdout == b"running"
        assert mark_of(client, "running") == "running"
    assert not list(daemon.store.glob("work/*"))
    daemon.configure("")
    assert mark_of(client, "new") == "new"


def test_the_config_file_takes_an_image_and_set_up(daemon, client, registry):
    reference = registry.push("configured:1", marked("pulled"))
    text = (
        f'templates.c = {{ image = "{reference}", setup = ["echo >>/mark", {{ run = "echo set >>/mark" }}] }}'
    )
    daemon.configure(text)
    assert mark_of(client, "c") == "pulled\nset\n"
    registry.push("configured:1", marked("moved"))
    daemon.configure(text)
    assert client.wait_for_template("c").state == "ready"
    assert mark_of(client, "c") == "pulled\nset\n"


async def test_the_asyncio_client_does_the_same(daemon, client, registry, tmp_path):
    reference = registry.push("open/async:1", marked("pulled"))
    async with AsyncClient(daemon.url) as other:
        image = await other.upload_image(write_layout(tmp_path, v1=marked("local")))
        assert await other.import_templates({"local": Recipe(image=image, pool=0)}) == Imported(added=1)
        infos = await other.prefetch(["local"], images=[reference], wait=True)
        assert [(info.name, info.state) for info in infos] == [("local", "ready"), (reference, "ready")]
        async with other.create(image=reference) as box:
            assert await box.read("/mark") == b"pulled"
    assert mark_of(client, "local") == "local"


def test_a_prefetch_tells_of_a_batch_that_the_cache_cannot_hold(daemon, client, registry):
    register(client, registry, "first", "second")
    room_for(1, daemon, client, "first")
    argv = [BIN / "sandboxctl", "template", "prefetch", "first", "second"]
    done = subprocess.run(argv, env=daemon.env, capture_output=True, text=True, check=True)
    assert "1 of 2 were evicted again" in done.stderr and "first     cold" in done.stdout
