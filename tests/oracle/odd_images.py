"""Tiny images that are odd in as many ways as possible. Each holds the probe, and no other program."""

import struct
import subprocess
import tarfile
import tempfile
from functools import cache
from pathlib import Path

from tests.support.images import Image, entry, folder, hard_link, symlink, tar

_PASSWD = b"""\
root:x:0:0::/admin:/bin/sh
app:x:1000:1001::/home/app:/bin/sh
twin:x:1000:1002::/home/twin:/bin/sh
homeless:x:1003:1003:::
"""
_GROUP = b"root:x:0:root\nwheel:x:10:root,app\napp:x:1001:\nstaff:x:50:twin,app\n" + b"".join(
    b"g%d:x:%d:homeless\n" % (number, number) for number in range(2000, 2100)
)
# Version 2, effective, with CAP_NET_RAW permitted.
_CAPABILITY = struct.pack("<5I", 0x02000001, 1 << 13, 0, 0, 0).decode()


@cache
def _probe_layer():
    with tempfile.TemporaryDirectory() as scratch:
        flags = ["-D_GNU_SOURCE", "-O1", "-Wall", "-Wextra", "-Werror", "-static", "-s"]
        subprocess.run(
            ["musl-gcc", *flags, "-o", f"{scratch}/probe", Path(__file__).with_name("probe.c")], check=True
        )
        return tar(entry("probe", Path(scratch, "probe").read_bytes()), folder("scratch", mode=0o1777))


def _text(name, data):
    return entry(name, data, mode=0o644)


def bare():
    """Nothing at all: no /etc, no /tmp, no settings."""
    return Image([_probe_layer()])


def accounts():
    """Users and groups, stale files in /etc, and folders that only the settings name."""
    files = tar(
        folder("etc"),
        folder("tmp", mode=0o1777),
        _text("etc/passwd", _PASSWD),
        _text("etc/group", _GROUP),
        _text("etc/hostname", b"the-machine-that-built-this-image-long-ago\n"),
        _text("etc/hosts", b""),
        _text("etc/mtab", b"stale\n"),
        symlink("etc/resolv.conf", "../run/systemd/resolve/stub-resolv.conf"),
        folder("var/real", uid=1000, gid=1001, mode=0o750),
        folder("kept", uid=1000, gid=1001, mode=0o750),
        entry("kept/file"),
        symlink("linked", "/var/real"),
    )
    settings = {
        "User": "app",
        "WorkingDir": "/missing/work",
        "Volumes": {"/data/deep": {}, "/linked/volume": {}, "/kept": {}},
        "Env": ["PATH=/nowhere", "EMPTY=", "TWICE=1", "TWICE=2", "ODD=a=b c\u00e9", "LANG=C"],
    }
    return Image([_probe_layer(), files], settings)


def metadata():
    """All that a layer can say of a file, and files where the runtime wants its own."""
    lower = tar(
        folder("odd", mtime=1),
        entry("odd/2040", mtime=2_208_988_800),
        entry('odd/2200 "quoted" \u00e9', mtime=7_258_118_400),
        folder("odd/2040-folder", mtime=2_208_988_800),
        entry("odd/2040-link", type=tarfile.SYMTYPE, linkname="2040", mtime=2_208_988_801),
        entry("odd/1960", mtime=-315_619_200),
        entry("odd/fraction", pax_headers={"mtime": "1600000000.123456789"}),
        entry("odd/setuid", mode=0o4755),
        entry("odd/setgid", mode=0o2755, gid=50),
        folder("odd/shared", mode=0o3775, gid=50),
        entry("odd/closed", b"x", mode=0),
        entry("odd/large-ids", uid=100_000, gid=200_000),
        entry("odd/xattr", pax_headers={"SCHILY.xattr.user.kind": "x"}),
        entry("odd/capability", pax_headers={"SCHILY.xattr.security.capability": _CAPABILITY}),
        entry("odd/first", b"linked", uid=7),
        entry("odd/second", type=tarfile.LNKTYPE, linkname="odd/first", uid=7),
        entry("odd/fifo", type=tarfile.FIFOTYPE),
        entry("odd/device", type=tarfile.CHRTYPE, devmajor=1, devminor=3),
        symlink("odd/dangling", "x" * 200),
        entry("odd/implied/parents/file"),
        entry("odd/" + "n" * 255),
        entry("odd/gone"),
        entry("odd/opaque/old"),
        entry("odd/replaced/file"),
        folder("lost+found", mode=0o750),
        entry("lost+found/kept"),
        folder("tmp", mode=0o700),
        entry("dev/stale"),
        entry("proc/stale"),
        folder("run/lock", mode=0o1777),
        symlink("etc/hostname", "/nowhere/hostname"),
        symlink("etc/hosts", "/nowhere/hosts"),
    )
    upper = tar(
        entry("odd/.wh.gone"),
        entry("odd/opaque/.wh..wh..opq"),
        entry("odd/opaque/new"),
        entry("odd/replaced", b"a file now"),
        entry("odd/upper"),
        hard_link("odd/upper-twin", "odd/upper"),
    )
    settings = {"WorkingDir": "/odd", "Env": ["HOME=/chosen", "HOSTNAME=chosen", "TERM=chosen"]}
    return Image([_probe_layer(), lower, upper], settings)
