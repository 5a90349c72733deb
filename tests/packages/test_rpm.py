"""rpm itself installs, upgrades and erases the packages in a root of Debian's, with no systemd running.

systemd-sysusers is the real one. systemctl only writes down what it is asked.
"""

import os
import subprocess

import pytest

from sandboxd.host.files import remove_tree
from sandboxd.version import __version__
from tests.support.local import CHECKOUT

pytestmark = [pytest.mark.long, pytest.mark.skipif(os.geteuid(), reason="rpm --root needs root")]

# In namespaces of its own, and by pivot_root, since bubblewrap does not work under chroot.
ENTER = """
mount --bind "$0" "$0" && cd "$0"
mount -t proc proc proc && mount --rbind /dev dev && mount --rbind /sys sys
pivot_root . mnt && umount -l /mnt && exec sh -ec "$1"
"""
MAIN_JOB = """
sandboxd 2>/tmp/log &
until sandboxctl status >/dev/null 2>&1; do kill -0 $! || { cat /tmp/log; exit 1; }; sleep 0.2; done
sandboxctl run -- python3 -c 'print(6 * 7)'
labsweep run --densities 1,2 --rounds 3 --out /tmp/sweep >/dev/null
ls /tmp/sweep/report.html
kill $! && wait $!
"""


@pytest.fixture
def root(tmp_path):
    base = subprocess.check_output([CHECKOUT / "tools/build", "rpm-test-root"], text=True).strip()
    (root := tmp_path / "root").mkdir()
    subprocess.run(["tar", "-xf", base, "-C", root], check=True)
    (root / "run/systemd/system").mkdir(parents=True)
    (root / "usr/bin/systemctl").write_text('#!/bin/sh\necho "$*" >>/asked\n')
    yield root
    remove_tree(root)


def inside(root, script):
    argv = [
        "unshare",
        "--mount",
        "--pid",
        "--net",
        "--fork",
        "--kill-child",
        "sh",
        "-ec",
        ENTER,
        root,
        script,
    ]
    done = subprocess.run(argv, capture_output=True, text=True, env={"PATH": "/usr/sbin:/usr/bin:/sbin:/bin"})
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def rpm(root, *arguments):
    """Returns what the scriptlets asked of systemctl."""
    (root / "asked").write_text("")
    done = subprocess.run(["rpm", "--root", root, "--nodeps", *arguments], capture_output=True, text=True)
    assert done.returncode == 0 and "scriptlet failed" not in done.stderr, done.stderr
    return (root / "asked").read_text().splitlines()


def test_it_installs_serves_upgrades_and_erases(root, built):
    config = root / "etc/sandboxd/sandboxd.toml"
    assert rpm(root, "--install", *built(f"*-{__version__}-*.rpm")) == ["daemon-reload"]
    assert inside(root, "getent group sandboxd").startswith("sandboxd:")
    inside(root, "systemd-analyze verify --man=no /usr/lib/systemd/system/sandboxd*")
    inside(
        root, "PYTHONPATH=/usr/lib/sandboxd/site python3.11 -S -c 'import systemd.daemon, systemd.journal'"
    )
    complete = (
        "COMP_WORDS='sandboxctl template im' COMP_CWORD=2 _SANDBOXCTL_COMPLETE=bash_complete sandboxctl"
    )
    assert inside(root, complete) == "plain,import\n"
    assert (root / "usr/share/man/man1/sandboxctl-template-import.1.gz").exists()

    config.write_text(edited := 'backend = "bubblewrap"\n')
    assert inside(root, MAIN_JOB) == "42\n/tmp/sweep/report.html\n"

    # The scriptlets run as in an upgrade.
    asked = rpm(root, "--reinstall", *built(f"sandboxd-{__version__}-*.rpm"))
    assert [line for line in asked if line != "daemon-reload"] == ["try-restart sandboxd.service"]
    assert config.read_text() == edited

    asked = rpm(root, "--erase", "sandboxd", "sandboxd-guest")
    assert "stop sandboxd.service sandboxd-holder.service sandboxd.slice" in asked
    assert not any("restart" in line for line in asked)
    assert config.with_suffix(".toml.rpmsave").read_text() == edited
    assert (
        inside(root, "find /usr -name '*sandbox*' -o -name 'labsweep*' | grep -v python3.11/ || true") == ""
    )


def test_it_needs_nothing_newer_than_amazon_linux_2023_has(built):
    needs = subprocess.check_output(
        ["rpm", "-qp", "--requires", *built(f"sandboxd-{__version__}-*.rpm")], text=True
    )
    newest = {}
    for line in needs.splitlines():
        name, _, version = line.partition("(")[2].partition(")")[0].partition("_")
        if version[:1].isdigit():
            newest[name] = max(newest.get(name, ()), tuple(map(int, version.split("."))))
    assert newest["GLIBC"] <= (2, 34) and newest["LIBSYSTEMD"] <= (252,)
    assert "/usr/bin/python3.11" in needs.split() and "/usr/bin/python3" not in needs.split()
