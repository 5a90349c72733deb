"""In the test host: the release's debs, sandboxes made with them, and an upgrade to this checkout's debs."""

import json
import os
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.release.release import TODAY, output_of, release
from tests.support.local import CHECKOUT
from tests.support.testhost import Host
from tools.devtools import install, machine, service, ssh
from tools.devtools.wheels import SITE

pytestmark = [pytest.mark.host, pytest.mark.long]

DPKG = "dpkg --force-unsafe-io"
# Each version builds its debs with its own tools. The key is the one that `tools/testhost up` stamps.
BUILD = """
import json, os, pathlib
from tools.devtools import deb
os.umask(0o022)
debs = {}
for package in (deb.guest_package(), deb.daemon_package()):
    path = pathlib.Path(f"build/debs/{package.name}_{package.key()}.deb").absolute()
    if not path.exists():
        for outdated in path.parent.glob(f"{package.name}_*"):
            outdated.unlink()
        deb.build(package, path.parent, "zstd").rename(path)
    debs[package.name] = package.key(), str(path)
print(json.dumps(debs))
"""
# Today's drop-in may have keys that the release would refuse.
DROP_IN = """
import sys, types
from tools.devtools.install import drop_in
print(drop_in(types.SimpleNamespace(token=sys.argv[1], run_code_token=sys.argv[2])), "[pool]\\nsize = 1")
"""
# Each counter lives in a shell's memory alone, and writes its next number to a file.
LEAVE_SANDBOXES = """
import json, time
from sandboxd import Client

def counting(client, name):
    box = client.create("python", labels={"is": name}, env={"NAME": name}, ttl=3600)
    box.write("disk", name)
    script = "n=0; while read _; do n=$((n + 1)); echo $n; echo $n >count.new; mv count.new count; done"
    return box, box.start(f"{script}; echo $NAME", keep_stdin=True)

def tick(box, counter, expected):
    counter.write_stdin("\\n")
    while box.exec(["cat", "count"]).stdout != b"%d\\n" % expected:
        time.sleep(0.2)

with Client(retry_for=180) as client:
    paused, in_paused = counting(client, "paused")
    tick(paused, in_paused, 1)
    paused.checkpoint("released")
    tick(paused, in_paused, 2)
    paused.pause()
    leased, in_leased = counting(client, "leased")
    tick(leased, in_leased, 1)
    print(json.dumps([leased.id, leased.info.pid, in_leased.id, paused.id, in_paused.id]))
"""


@dataclass(frozen=True)
class Deb:
    name: str
    key: str
    path: Path


def debs_of(version):
    if not os.path.lexists(venv := version.tree / ".venv"):
        venv.symlink_to(CHECKOUT / ".venv")
    built = json.loads(output_of(*version.python, "-c", BUILD, cwd=version.tree))
    return [Deb(name, key, Path(path)) for name, (key, path) in built.items()]


class Packages:
    """Installs as a user does. `tools/testhost up` would stop the holder."""

    def __init__(self, host):
        self._host = host
        stamp = host.run(f"cat {install.STAMPS}/sandboxd-guest", check=False).strip()
        self._installed = {"sandboxd-guest": stamp}

    def purge(self):
        """A host of the release has no config or store of a later version."""
        self._host.run(f"rm -f {install.STAMPS}/sandboxd*; {DPKG} --purge sandboxd")

    def install(self, debs):
        """Leaves out a package that is there already: the guest's is slow to unpack, and seldom changes."""
        new = [deb for deb in debs if self._installed.get(deb.name) != deb.key]
        for deb in new:
            self._installed.pop(deb.name, None)
            ssh.script(
                machine.recorded(), f"cat >/var/tmp/{deb.name}.deb", doing="copy a deb", stdin=deb.path
            )
        if files := " ".join(f"/var/tmp/{deb.name}.deb" for deb in new):
            self._host.run(f"{DPKG} --install {files} && rm {files}")
        self._installed |= {deb.name: deb.key for deb in new}

    def hand_back(self):
        """With the release's holder stopped, the stamps are true again, and spare `up` an install."""
        stamps = (f"echo {key} >{install.STAMPS}/{name}" for name, key in self._installed.items())
        saved = f"{self._host.store}/checkpoints/* {self._host.store}/paused/*"
        self._host.run("; ".join((install.STOP, f"rm -rf {saved}", *stamps)))
        output_of(CHECKOUT / "tools/testhost", "up")


@pytest.fixture
def host():
    return Host()


@pytest.fixture
def packages(host):
    packages = Packages(host)
    yield packages
    packages.hand_back()


def assert_installed(host, version):
    installed = host.run(f"cd /{SITE} && find sandboxd -name '*.py'").split()
    assert set(installed) == {
        str(it.relative_to(version.tree)) for it in version.tree.glob("sandboxd/**/*.py")
    }


def finish_counting(box, command_id):
    """One more number, and then all that the counter has printed, before the upgrade too."""
    counter = box.command(command_id)
    counter.write_stdin("\n", close=True)
    return counter.wait().stdout.decode().split()


def test_a_lease_a_checkpoint_and_a_paused_sandbox_outlive_the_upgrade(host, packages):
    old, new, qemu = debs_of(release()), debs_of(TODAY), machine.recorded()
    packages.purge()
    packages.install(old)
    drop_in = output_of(*release().python, "-c", DROP_IN, qemu.token, qemu.run_code_token)
    host.run(f"install -m 600 /dev/stdin {install.DROP_IN}", stdin=drop_in)
    service.start(qemu)
    assert_installed(host, release())
    left = output_of(*release().python, "-c", LEAVE_SANDBOXES, env=host.env)
    leased_id, vmm, in_leased, paused_id, in_paused = json.loads(left)
    daemon, holder = host.pids()

    packages.install(new)

    new_daemon, same_holder = host.pids()
    assert new_daemon not in (0, daemon) and same_holder == holder
    assert_installed(host, TODAY)
    assert host.run("curl -s --unix-socket /run/sandboxd/docker.sock localhost/_ping") == "OK"
    with host.client() as client:
        states = {box.id: (box.labels["is"], box.info.state) for box in client.list()}
        assert states == {leased_id: ("leased", "running"), paused_id: ("paused", "paused")}
        with client.get(leased_id) as leased:
            assert leased.info.pid == vmm
            # Today's daemon saves a guest that has the release's agent.
            with leased.fork() as (child,):
                assert finish_counting(child, in_leased) == ["1", "2", "leased"]
            assert finish_counting(leased, in_leased) == ["1", "2", "leased"]
            assert leased.exec("cat disk; echo $NAME").stdout == b"leasedleased\n"
        paused = client.get(paused_id)
        paused.resume()
        with paused:
            assert finish_counting(paused, in_paused) == ["1", "2", "3", "paused"]
            assert paused.exec("cat disk; echo $NAME").stdout == b"pausedpaused\n"
        assert [(it.name, it.problem) for it in client.checkpoints()] == [("released", None)]
        with client.create(checkpoint="released") as copy:
            assert finish_counting(copy, in_paused) == ["1", "2", "paused"]
            assert copy.exec("cat disk; echo $NAME").stdout == b"pausedpaused\n"
        client.remove_checkpoint("released")

        client.wait_for_template("python")
        assert client.run(["echo", "new"]).stdout == b"new\n"
    host.audit()
    assert "Traceback" not in host.run(f"journalctl --no-pager _PID={new_daemon}")
