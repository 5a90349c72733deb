"""A microVM's root disk, read back with e2fsprogs."""

import os
import re
import subprocess

import pytest

from sandboxd.backends.firecracker.disks import make_root_disk
from sandboxd.host.launcher.client import open_launcher
from sandboxd.host.programs import find_program
from tests.support.local import AGENT

SECOND = 10**9
TIMES = {
    b"1960": -315_619_200 * SECOND,
    b"last": (2**31 - 1) * SECOND,
    b"next": 2**31 * SECOND,
    b"2200": 7_258_118_400 * SECOND + 999_999_999,
    b'a "b" \\ \xff': 1_600_000_000 * SECOND + 1,
}


def e2fsprogs(name, *arguments):
    return subprocess.run([find_program(name, ""), *arguments], capture_output=True, check=True).stdout


def mtime_of(disk, name):
    said = e2fsprogs("debugfs", "-R", b'stat "/%s"' % name.replace(b'"', b'""'), disk)
    low, extra = (int(half, 16) for half in re.search(rb" mtime: 0x(\w+):(\w+)", said).groups())
    return ((low ^ 2**31) - 2**31 + ((extra & 3) << 32)) * SECOND + (extra >> 2)


@pytest.fixture
def root(tmp_path):
    (tmp_path / "root").mkdir()
    return tmp_path / "root"


async def disk_of(root):
    async with open_launcher(root.parent, [], AGENT) as launcher:
        await make_root_disk(launcher, root, disk := root.with_name("disk"))
    e2fsprogs("e2fsck", "-fn", disk)
    return disk


async def test_times_are_whole_and_nothing_is_added(root):
    for name, time in TIMES.items():
        (path := root / os.fsdecode(name)).touch()
        os.utime(path, ns=(time, time))
    disk = await disk_of(root)
    assert {name: mtime_of(disk, name) for name in TIMES} == TIMES
    assert b"lost+found" not in e2fsprogs("debugfs", "-R", "ls", disk)


async def test_no_name_becomes_a_command_and_the_images_lost_and_found_stays(root):
    (root / "lost+found").mkdir()
    for name in ('x"\nmkdir made\n', 'x"\rmkdir made', 'x" ; mkdir made'):
        (root / name).touch()
        os.utime(root / name, ns=(1, 1))
    listing = e2fsprogs("debugfs", "-R", "ls -p", await disk_of(root))
    assert b"/made/" not in listing and b"/lost+found/" in listing
