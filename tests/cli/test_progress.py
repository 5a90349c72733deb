"""What sandboxctl shows while a create waits for its image."""

import subprocess
import threading

from tests.support.images import marked
from tests.support.local import BIN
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
