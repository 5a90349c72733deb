"""Saved and running sandboxes across a real change of Firecracker, whose snapshot format changes with it."""

import pytest

from sandboxd.host.install.versions import firecracker_version
from tests.host.test_branching import COUNTER, assert_right_time_and_name, tick
from tools.devtools import image, install, machine, ssh

pytestmark = [pytest.mark.long, pytest.mark.timeout(1200)]


@pytest.fixture
def releases(testhost, client):
    """Two functions, which install the old or the new Firecracker and jailer, and return its version."""
    folders = image.pinned_firecracker(), image.firecracker()[0].parent
    versions = [firecracker_version(folder / "firecracker", str(folder)) for folder in folders]
    if versions[0] == versions[1]:
        pytest.skip(f"set {image.FIRECRACKER_VARIABLE} to a folder with another Firecracker")

    def switch_to(index):
        for name in image.SHA256:
            steps = f"install /dev/stdin {install.PROGRAMS}/{name}"
            ssh.script(machine.recorded(), steps, doing=f"install {name}", stdin=folders[index] / name)
        testhost.run("systemctl restart sandboxd")
        client.wait_for_template("python")
        return versions[index]

    yield lambda: switch_to(0), lambda: switch_to(1)
    for info in client.checkpoints():
        client.remove_checkpoint(info.name)


def test_what_one_firecracker_saved_goes_on_under_another(testhost, client, releases):
    def version_of(box):
        said = testhost.run(f"/proc/{client.get(box.id).info.pid}/exe --version")
        return said.split()[1].removeprefix("v")

    install_old, install_new = releases
    try:
        old = install_old()
        running = client.create("python", ttl=1200)
        counter = running.start(COUNTER, keep_stdin=True)
        tick(running, counter.id, 1)
        running.checkpoint("before")
        (paused,) = running.fork(1)
        paused.pause()
    finally:
        new = install_new()

    paused.resume()
    with running, paused, client.create(checkpoint="before") as copy, running.fork(1) as (child,):
        for box in (running, paused, copy, child):
            tick(box, counter.id, 2)
            assert_right_time_and_name(box)
            assert version_of(box) == old
        copy.checkpoint("after")
    with client.create(checkpoint="after") as second_copy:
        tick(second_copy, counter.id, 3)
    with client.create("python") as fresh:
        assert version_of(fresh) == new
