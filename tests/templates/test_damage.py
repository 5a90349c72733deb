"""Stored files that are damaged or deleted: a cache heals, and anything else is a typed error."""

import json
import os
import signal
import subprocess
import sys

import pytest

from sandboxd import Recipe, SandboxLost, TemplateError
from sandboxd.host.files import remove_tree
from tests.support.fleet import tiny_root
from tests.support.waiting import wait_for


def flip(path):
    with path.open("r+b") as file:
        file.seek(path.stat().st_size // 2)
        file.write(b"\xf9")


DAMAGE = {"damaged": flip, "truncated": lambda path: os.truncate(path, 0), "deleted": remove_tree}


def word(client):
    with client.create("t") as box:
        return box.read("/word")


def make(daemon, client, text=b"right"):
    upload = client.upload_root(tiny_root(text))
    client.import_templates({"t": Recipe(rootfs=upload, pool=1)})
    note = daemon.store / "images" / client.wait_for_template("t").key / "note.json"
    return daemon.store / "images" / json.loads(note.read_text())["layers"][0], upload


@pytest.mark.parametrize("how", DAMAGE)
def test_an_image_is_built_again_and_its_sandboxes_are_lost(daemon, client, how):
    image, _ = make(daemon, client)
    box = client.create("t")
    DAMAGE[how](image / "files/word")
    with pytest.raises(SandboxLost, match="damaged or deleted"):
        box.read("/word")
    assert word(client) == b"right"


def test_a_starting_daemon_meets_damage_in_every_cache_at_once(daemon, client):
    image, _ = make(daemon, client)
    box = client.create("t")
    wait_for(lambda: client.template("t").pooled)
    daemon.stop()
    (daemon.folder / "run/leases/.fates").write_text('["sb-0", "sandbox_lost", "lost", null]\n')
    kept = (daemon.store / "recipes/t.json", daemon.folder / "run/leases" / box.id)
    for folder in (daemon.store, daemon.folder / "run"):
        for path in folder.rglob("*"):
            spared = path in kept or path.suffix == ".tar" or image in path.parents
            if path.is_file() and not spared:
                flip(path)
    flip(image / "files/word")
    daemon.start()
    with pytest.raises(SandboxLost, match="damaged or deleted"):
        box.read("/word")
    assert word(client) == b"right"


def test_the_stores_folders_come_back(daemon, client):
    make(daemon, client)
    daemon.process.send_signal(signal.SIGSTOP)  # or it would refill a folder that is being deleted
    try:
        for folder in (*daemon.store.iterdir(), daemon.folder / "run/leases"):
            remove_tree(folder)
    finally:
        daemon.process.send_signal(signal.SIGCONT)
    make(daemon, client, b"again")
    assert word(client) == b"again"


def test_a_damaged_upload_is_never_unpacked(daemon, client):
    image, upload = make(daemon, client)
    archive = daemon.store / f"roots/{upload.partition(':')[2]}.tar"
    archive.write_bytes(archive.read_bytes().replace(b"right\0", b"wrong\0"))
    remove_tree(image)
    with pytest.raises(TemplateError, match="is damaged; upload it again") as caught:
        word(client)
    assert (caught.value.origin, caught.value.retryable) == ("host", True)
    client.upload_root(tiny_root(b"right"))
    assert word(client) == b"right"


def test_a_bubblewrap_that_is_nobodys_child_is_ended(daemon):
    """A stand-in with its arguments, since the real one needs a kill within microseconds of its fork."""
    link = ["--bind", f"{daemon.store}/jails/bubblewrap/sb-0123", "/link"]
    with subprocess.Popen([sys.executable, "-c", "input()", *link], stdin=subprocess.PIPE) as stray:
        assert stray.wait(60) == -9
