"""What sandboxctl shows while a create waits for its image."""

import os
import subprocess
import threading

import requests

from sandboxd import Recipe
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
