"""A template from a real registry, set up in a microVM."""

import pytest

from sandboxd import Recipe, Step
from sandboxd.model.units import MIB
from tests.support import images
from tests.support.host_registry import host_registry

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


def test_an_image_and_its_set_up_are_in_every_microvm(testhost, client, listener):
    files = client.upload_root([images.tar(images.entry("copied", b"copied\n"))])
    setup = [
        f"{FETCH} >/fetched; busybox uname -r >/kernel; rm /bin/mkdir; (sleep 600; echo late >/kernel) &",
        "busybox dd if=/dev/urandom of=/big bs=1M count=4",
        Step(copy=files, user="app"),
    ]
    with host_registry(testhost) as push:
        recipe = Recipe(
            image=push("app:1", images.detailed()),
            setup=setup,
            setup_network=[listener],
            warmup=f"! {FETCH}",
            memory=128 * MIB,
            disk=32 * MIB,
            pool=0,
        )
        info = client.build_template("from-image", recipe)
    try:
        with client.create_group("from-image", 2) as group:
            for box in group:
                images.check_detailed(box)
                script = (
                    f'[ "$(cat /kernel)" = "$(busybox uname -r)" ] && ! {FETCH} && ! [ -e /bin/mkdir ] &&'
                )
                result = box.exec(f"{script} cat /fetched copied && stat -c %s /big && rm /big", user="root")
                assert result.stdout.split() == [b"fetched", b"copied", b"4194304"], result
            assert group[0].read("/kernel").decode() != testhost.run("uname -r")
        folder = f"/var/lib/sandboxd/images/{info.key}"
        assert testhost.run(f"stat -c '%u %a' {folder}/root.ext4") == "0 444\n"
        assert 'user.kind (1) = "x"' in testhost.run(f"debugfs -R 'ea_list /srv/app/own' {folder}/root.ext4")
        # What the set-up wrote is shared, and not copied for each clone.
        assert int(testhost.run(f"du -k {folder}/scratch.ext4").split()[0]) < 4096
    finally:
        client.remove_template("from-image")
