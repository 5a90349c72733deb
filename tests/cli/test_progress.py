"""What a user is told while a template builds, and when a size or a base will not do."""

import os
import subprocess
import threading

import pytest
import requests

from sandboxd import LimitExceeded, Recipe
from sandboxd.cli.sandboxctl import progress
from tests.support.images import entry, marked, tar
from tests.support.local import ADMIN_TOKEN, BIN
from tests.support.registry import Registry


def test_a_create_tells_of_the_pull_that_it_waits_for(start_daemon):
    with Registry() as registry:
        daemon = start_daemon(f'images.registries = ["{registry.address}"]')
        image, opened = registry.push("slow:1", marked("slow")), threading.Event()
        registry.gates["slow"] = opened
        argv, pipe = [BIN / "sandboxctl", "create", "--image", image], subprocess.PIPE
        with subprocess.Popen(argv, env=daemon.env, stdout=pipe, stderr=pipe, text=True) as create:
            said = create.stderr.readline()
            opened.set()
            assert create.communicate()[0].startswith("sb-")
        assert said.startswith("sandboxctl: [") and f"looking up {image}" in said


def test_a_conversion_is_named_in_stages_why_and_metrics(local_daemon, ctl, client):
    root = client.upload_root([tar(entry("noise", os.urandom(1 << 20)))])
    client.import_templates({"unconverted": Recipe(rootfs=root, pool=0)})
    with client.create("unconverted") as box:
        assert box.info.stages["convert"] > 0 and "pull" not in box.info.stages
        assert b"converting the image's layers" in ctl("why", box.id).stdout
    client.remove_template("unconverted")
    metrics = requests.get(
        f"{local_daemon.tcp_url}/metrics", headers={"Authorization": f"Bearer {ADMIN_TOKEN}"}
    )
    assert 'sandboxd_wait_seconds_total{cause="convert"' in metrics.text


def test_layers_that_are_fetched_and_converted_by_turns_are_one_step(monkeypatch):
    said, steps = [], progress._Steps()
    monkeypatch.setattr(progress.output, "note", said.append)
    monkeypatch.setattr(progress, "_COUNTING", 1e9)
    for left in (3, 2, 1):
        for verb in ("fetching", "converting"):
            steps.show(f"{verb} {left} of 3 layers: 1 MiB of {left} MiB")
    steps.show("converting a set-up step's changes")
    assert [line.partition("] ")[2] for line in said] == [
        "fetching 3 of 3 layers: 1 MiB of 3 MiB",
        "converting a set-up step's changes",
    ]


@pytest.mark.parametrize(("option", "size"), [("--memory", "2048"), ("--disk", "9T")])
def test_an_impossible_size_is_refused_in_the_words_of_its_option(ctl, option, size):
    said = ctl("create", option, size, status=2).stderr.decode()
    assert option in said and "MiB to 8 TiB, with the unit" in said


def test_a_base_that_failed_is_pointed_out(ctl, client):
    ctl("template", "build", "broken", "--from", "python", "--setup", "false", status=1)
    said = ctl("template", "build", "broken", "--from", "broken", "--setup", "true", status=1).stderr
    client.remove_template("broken")
    assert b"the last build of 'broken' failed" in said and b"step 1 of 2 (false)" in said


def test_more_memory_than_the_host_has_is_named_as_the_cause(client):
    with pytest.raises(LimitExceeded, match="this much memory does not fit"):
        client.create(memory=8 << 40)
