"""The released deb in the test host: an upgrade, a purge, and from a first install to a first sandbox."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from sandboxd.version import __version__
from tests.support.releases import mirror, write_release
from tests.support.waiting import wait_for
from tools.devtools import image, install, machine, ssh

pytestmark = [pytest.mark.host, pytest.mark.long]

DEB = "/var/tmp/sandboxd.deb"
INSTALL = f"dpkg --force-unsafe-io --install {DEB}"
CONFIG = "/etc/sandboxd/sandboxd.toml"
LEFT = """
pgrep -a 'firecracker|jailer|sandboxd$|sandboxd-holder'
ls -d /etc/sandboxd /run/sandboxd* /usr/lib/sandboxd /usr/bin/sandbox* /var/lib/sandboxd/* 2>/dev/null
ls -d /sys/fs/cgroup/sandboxd.slice /usr/share/doc/sandboxd 2>/dev/null
find /etc/systemd /lib/systemd -name 'sandboxd*'
nft list tables | grep sandboxd
ip -o link show type veth
"""


@pytest.fixture(autouse=True)
def _deb(built):
    (deb,) = built(f"sandboxd_{__version__}_*.deb")
    # Without its stamp, the next `tools/testhost up` installs the checkout again.
    steps = f"rm -f {install.STAMPS}/sandboxd; cat >{DEB}"
    ssh.script(machine.recorded(), steps, doing="copy the deb", stdin=deb)


def test_an_upgrade_keeps_live_sandboxes_and_the_edited_config(testhost):
    with testhost.client() as client, client.create("python") as box, ThreadPoolExecutor() as pool:
        call = pool.submit(box.exec, "echo run >>count; until test -e go; do sleep 1; done; cat count")
        wait_for(lambda: box.exec("test -e count").ok)
        daemon, holder = testhost.pids()
        testhost.run(f"echo '# edited' >>{CONFIG}; {INSTALL}")

        assert testhost.pids()[0] not in (0, daemon) and testhost.pids()[1] == holder
        assert testhost.run(f"tail -n 1 {CONFIG}") == "# edited\n"
        assert client.get(box.id).info.pid == box.info.pid
        box.write("go", b"")
        assert call.result().stdout == b"run\n"
    testhost.audit()


def test_a_purge_leaves_nothing_and_setup_then_reaches_a_first_sandbox(testhost, tmp_path):
    host = machine.recorded()
    with testhost.client() as client:
        client.create("python", network="internet")
    before = testhost.run(f"systemctl enable sandboxd; {LEFT}")
    assert all(word in before for word in ("firecracker", "wants", "table inet", "@if", "/images"))
    try:
        testhost.run("dpkg --force-unsafe-io --purge sandboxd")
        assert testhost.run(LEFT) == ""
    finally:
        testhost.run(f"{INSTALL}; rm /usr/local/bin/firecracker /usr/local/bin/jailer")
        install.configuration(host)
    assert testhost.run("systemctl is-active sandboxd", check=False) == "inactive\n"
    assert "sandboxctl setup" in testhost.run("sandboxctl doctor", check=False)

    _, sha256 = write_release(
        tmp_path, "1.12.1", {path.name: path.read_bytes() for path in image.firecracker()}
    )
    with mirror(tmp_path) as port, ssh.forwarded(host, port):
        said = testhost.run(
            f"sandboxctl setup --from http://127.0.0.1:{port} --firecracker 1.12.1 --sha256 {sha256}"
        )
    print(said, testhost.run("sandboxctl doctor"))
    assert "installed 1.12.1" in said and "ran python3" in said
    assert testhost.run("systemctl is-enabled sandboxd") == "enabled\n"
    testhost.run("rm /etc/sandboxd/conf.d/10-setup.toml; systemctl disable sandboxd")
