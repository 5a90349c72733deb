"""Images from a real registry, on blank microVMs."""

import pytest

from sandboxd import Recipe, Step
from sandboxd.model.units import MIB
from tests.support import images
from tests.support.host_registry import host_registry
from tests.support.testhost import JAILS

LISTEN = """
ip link add setup-test type veth peer name setup-peer
ip address add 203.0.113.9/32 dev setup-test
ip link set setup-test up
busybox nc -ll -p 8009 -e echo fetched >/dev/null 2>&1 </dev/null &
echo $!
"""
FETCH = "nc -w 30 203.0.113.9 8009"


@pytest.fixture
def listener(testhost):
    pid = int(testhost.run(LISTEN))
    testhost.configure('network.open = ["203.0.113.9:8009"]')
    yield "203.0.113.9:8009"
    testhost.run(f"kill {pid}; ip link delete setup-test")
    testhost.configure("")


# One blank serves all of these tests.
SIZE = {"memory": 128 * MIB, "disk": 32 * MIB}


@pytest.fixture(scope="module")
def push(testhost):
    with host_registry(testhost) as push:
        yield push


@pytest.mark.long
def test_an_image_and_its_set_up_are_in_every_microvm(testhost, client, listener, push):
    files = client.upload_root([images.tar(images.entry("copied", b"copied\n"))])
    setup = [
        f"{FETCH} >/fetched; busybox uname -r >/kernel; rm /bin/mkdir; (sleep 600; echo late >/kernel) &",
        Step(copy=files, user="app"),
    ]
    recipe = Recipe(image=push("app:1", images.detailed()), setup=setup, setup_network=[listener], **SIZE)
    client.build_template("from-image", recipe)
    try:
        with client.create_group("from-image", 2) as group:
            for box in group:
                assert "mount" in box.info.stages
                images.check_detailed(box)
                script = f'[ "$(cat /kernel)" = "$(busybox uname -r)" ] && ! {FETCH} && ! [ -e /bin/mkdir ]'
                result = box.exec(f"{script} && cat /fetched copied && rm /fetched", user="root")
                assert result.stdout.split() == [b"fetched", b"copied"], result
            assert group[0].read("/kernel").decode() != testhost.run("uname -r")
    finally:
        client.remove_template("from-image")


def test_a_guest_has_its_own_images_layers_and_no_others_through_all_its_life(testhost, client, push):
    deep = [images.tar(images.entry(f"layers/{n}", b"%d\n" % n)) for n in range(14)]
    made = {"deep": images.Image([images.shell_layer(), *deep]), "secret": images.marked("do" + "ssier")}
    client.import_templates({n: Recipe(image=push(f"{n}:1", it), pool=0, **SIZE) for n, it in made.items()})
    search = "cat /dev/vd[b-z] | busybox grep -c 'do[s]sier'"
    try:
        with client.create("secret") as other, client.create("deep") as box:
            assert (other.exec(search).stdout, box.exec(search).stdout) == (b"1\n", b"0\n")
            jail = f"{JAILS}/firecracker/{box.id}/root"
            assert set(testhost.run(f"stat -c '%u %a' {jail}/layer*").splitlines()) == {"0 444"}
            box.pause()
            client.remove_template("deep")
            box.resume()
            (child,) = box.fork(1)
            with child:
                assert sorted(map(int, child.exec("cat /layers/*").stdout.split())) == list(range(14))
    finally:
        client.remove_template("secret")
