"""Random changes to a tree, and all that can be seen of one. A sandbox runs this file as a program."""

import hashlib
import json
import os
import random
import shutil
import socket
import stat
import struct
import sys
import tarfile
from contextlib import suppress

_NAMES = ["a", "b", "é 'ü'\n", "\udcff", "n" * 99, "l" * 200, "-", "wh.x"]
_TIMES = [0, 1, 10**18 + 123456789, -(10**9) - 250, 2**33 * 10**9 + 5]
_CAPABILITY = struct.pack("<5I", 0x02000001, 1 << 13, 0, 0, 0)


def paths(root):
    found = [root]
    for folder, folders, files in os.walk(root):
        found += (os.path.join(folder, name) for name in folders + files)
    return sorted(found)


def survey(root):
    """By path below `root`. No layer holds a socket."""
    facts, first_links = {}, {}
    for path in paths(root):
        it, name = os.lstat(path), path.removeprefix(root)
        if stat.S_ISSOCK(it.st_mode):
            continue
        keys = os.listxattr(path, follow_symlinks=False)
        xattrs = {key: os.getxattr(path, key, follow_symlinks=False).hex() for key in keys}
        facts[name] = [stat.filemode(it.st_mode), it.st_uid, it.st_gid, it.st_mtime_ns, it.st_rdev, xattrs]
        if stat.S_ISREG(it.st_mode):
            with open(path, "rb") as file:
                facts[name].append(hashlib.md5(file.read()).hexdigest())
        elif stat.S_ISLNK(it.st_mode):
            facts[name].append(os.readlink(path))
        if not stat.S_ISDIR(it.st_mode):
            facts[name].append(first_links.setdefault((it.st_dev, it.st_ino), name))
    return facts


def remove(path):
    if stat.S_ISDIR(os.lstat(path).st_mode):
        shutil.rmtree(path)
    else:
        os.unlink(path)


def churn(root, chance):
    everything = paths(root)
    folders = [path for path in everything if stat.S_ISDIR(os.lstat(path).st_mode)]
    old, folder = chance.choice(everything[1:] or everything), chance.choice(folders)
    new = os.path.join(chance.choice(folders), chance.choice(_NAMES))
    if old != root and chance.random() < 0.15:
        new = chance.choice([old, folder if folder != root else old])
        remove(new)
    match chance.randrange(13):
        case 0 | 1:
            target = chance.choice([new, old])
            with open(
                os.open(target, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK), "ab"
            ) as file:
                file.write(chance.randbytes(chance.choice([0, 1, 511, 512, 200_000])))
        case 2:
            os.mkdir(new)
        case 3:
            os.rename(old, new)
        case 4:
            os.rename(folder, new)
        case 5:
            os.link(old, new, follow_symlinks=False)
        case 6:
            os.symlink(chance.choice(["/nowhere", "gone/" * 40]), new)
        case 7:
            # A device that nothing drives, since another step may open it.
            os.mknod(new, 0o640 | chance.choice([stat.S_IFIFO, stat.S_IFBLK]), os.makedev(241, 70000))
        case 8:
            os.lchown(old, chance.choice([0, 1000, 65534, 3_000_000]), chance.randrange(100))
        case 9:
            os.chmod(old, chance.randrange(0o10000))
        case 10:
            os.utime(old, ns=(0, chance.choice(_TIMES)), follow_symlinks=False)
        case 11:
            key, value = chance.choice([("user.k", b"\0\n=\xff" * 30), ("security.capability", _CAPABILITY)])
            os.setxattr(chance.choice([old, folder]), key, value, follow_symlinks=False)
        case 12:
            with socket.socket(socket.AF_UNIX) as listener:
                listener.bind(new)


def _exact_time(member):
    time = os.lstat("/" + member.name).st_mtime_ns
    member.pax_headers["mtime"] = f"{time // 10**9}.{time % 10**9:09}"
    return member


if __name__ == "__main__":
    # Several short runs, since a long one soon leaves nothing of the image.
    seed, roots = random.Random(sys.argv[1]), sys.argv[2:]
    with tarfile.open("/dev/shm/before.tar", "w") as before:
        for root in roots:
            before.add(root, filter=_exact_time)
    for root in roots * 50:
        with suppress(OSError):
            churn(root, seed)
    json.dump([survey(root) for root in roots], sys.stdout)
