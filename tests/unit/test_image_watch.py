import asyncio

from sandboxd.engine.pool.image_watch import ImageWatch
from sandboxd.host import inotify
from sandboxd.host.stamps import stamp


async def test_copies_that_two_numa_nodes_add_at_once_are_no_damage(tmp_path, monkeypatch):
    names = ["memory.node0", "memory.node1"]
    for name in ("memory", *(f"{it}.partial" for it in names)):
        (tmp_path / name).touch()
    watch, events = ImageWatch(), inotify.Inotify.events
    assert await watch.is_intact(tmp_path, {"memory": stamp(tmp_path)["memory"]})
    # The kernel does not keep the two halves of a move together.
    monkeypatch.setattr(inotify.Inotify, "events", lambda self: sorted(events(self), key=lambda it: it.mask))
    for name in names:
        (tmp_path / f"{name}.partial").rename(tmp_path / name)
    await asyncio.sleep(0.01)
    assert not watch.unusable
    (tmp_path / names[0]).rename(tmp_path / "memory")
    await asyncio.sleep(0.01)
    assert watch.unusable == {tmp_path}
    await watch.close()
