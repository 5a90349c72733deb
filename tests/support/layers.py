"""A layer store without a daemon, and what its layers show once the kernel has mounted them."""

import ctypes
import hashlib
import os
import stat
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, asynccontextmanager
from dataclasses import dataclass, field
from types import SimpleNamespace

from sandboxd.backends.base import Site
from sandboxd.background import Listeners
from sandboxd.config import Config
from sandboxd.engine.catalog.cache import Cache
from sandboxd.engine.catalog.layers import Layers
from sandboxd.engine.pool.image_watch import ImageWatch
from sandboxd.host.launcher.client import open_launcher
from sandboxd.templates.blobs import Blob
from sandboxd.templates.layers import FILES, Form
from sandboxd.templates.store import Store
from tests.support.images import digest

FIRST_ID = Config().host.first_uid
EROFS = Form("erofs")
FOLDER = Form("folder", None if os.geteuid() else FIRST_ID)
_NEW_MOUNTS, _READ_ONLY, _ALL_PRIVATE = 0x20000, 1, 0x44000
_libc = ctypes.CDLL(None, use_errno=True)


def blob(data, reads=None, **fields):
    """`reads` is a list, which gets the blob's name each time that it is read."""

    async def read():
        if reads is not None:
            reads.append(digest(data))
        for at in range(0, len(data), 1 << 18):
            yield data[at : at + (1 << 18)]

    return Blob(**{"name": digest(data), "read": read, "size": len(data), **fields})


@dataclass
class LayerStore:
    site: Site
    store: Store
    cache: Cache
    said: list = field(default_factory=list)
    _by_form: dict = field(default_factory=dict)

    async def stack(self, form, *blobs):
        """The folders to mount. A blob may be given as its bytes."""
        if form not in self._by_form:
            self._by_form[form] = Layers(self.site, self.store, self.cache, form)
        blobs = [blob(it) if isinstance(it, bytes) else it for it in blobs]
        with ExitStack() as held:
            keys = await self._by_form[form].stack(blobs, held, self.said.append, resident=False)
        return [self.store.image(key) for key in keys]

    async def close(self):
        for layers in self._by_form.values():
            await layers.close()


@asynccontextmanager
async def layer_store(path, config=None):
    path.mkdir(exist_ok=True)
    async with open_launcher(path, []) as launcher:
        site, store, watch = Site(config or Config(), launcher, None), Store(path), ImageWatch()
        backend = SimpleNamespace(forget=lambda _: None)
        reaper = SimpleNamespace(image_unused=Listeners(), image_users={})
        hooks = {"needed": set, "on_gone": lambda _: None, "on_pressure": lambda: None}
        cache = Cache(site, backend, store, reaper, watch, **hooks)
        opened = LayerStore(site, store, cache)
        try:
            yield opened
        finally:
            await opened.close()
            await cache.close()
            await watch.close()


def describe(root):
    """Each path's metadata and content. Of hard links, each has the first name of its file."""
    found, first_names = {}, {}
    paths = (os.path.join(at, name) for at, folders, files in os.walk(root) for name in folders + files)
    for path in sorted(paths):
        name, status = os.path.relpath(path, root), os.lstat(path)
        keys = os.listxattr(path, follow_symlinks=False)
        found[name] = facts = {
            "mode": status.st_mode,
            "owner": (status.st_uid, status.st_gid),
            "mtime": status.st_mtime_ns,
            "xattrs": {key: os.getxattr(path, key, follow_symlinks=False) for key in keys},
            "device": status.st_rdev,
        }
        if not stat.S_ISDIR(status.st_mode):
            facts["same as"] = first_names.setdefault((status.st_dev, status.st_ino), name)
        if stat.S_ISLNK(status.st_mode):
            facts["target"] = os.readlink(path)
        if stat.S_ISREG(status.st_mode):
            with open(path, "rb") as file:
                facts["content"] = hashlib.file_digest(file, "sha256").hexdigest()
    return found


def _mount(source, target, kind, flags, options=""):
    if _libc.mount(os.fsencode(source), os.fsencode(target), kind.encode(), flags, options.encode()):
        raise OSError(ctypes.get_errno(), f"cannot mount {source}: {os.strerror(ctypes.get_errno())}")


def mounted(layers, scratch, look=describe):
    """What `look` makes of the layers' overlay. Needs root, and for EROFS loop devices."""

    def in_own_namespace():
        if _libc.unshare(_NEW_MOUNTS):
            raise OSError(ctypes.get_errno(), "cannot make a mount namespace")
        _mount("none", "/", "none", _ALL_PRIVATE)
        _mount("none", scratch, "tmpfs", 0)
        os.chdir(scratch)
        for name in ("root", "empty"):
            os.mkdir(name)
        for number, layer in enumerate(layers):
            if (layer / FILES).is_dir():
                os.symlink(layer / FILES, str(number))
            else:
                os.mkdir(str(number))
                subprocess.run(
                    ["mount", "-t", "erofs", "-o", "loop,ro", layer / FILES, str(number)], check=True
                )
        lower = ":".join(map(str, reversed(range(len(layers)))))
        _mount("overlay", "root", "overlay", _READ_ONLY, f"lowerdir={lower}:empty")
        return look("root")

    scratch.mkdir(exist_ok=True)
    with ThreadPoolExecutor(1) as thread:  # the namespace ends with it
        return thread.submit(in_own_namespace).result()


def mounts_erofs():
    with open("/proc/filesystems") as known:
        return "erofs" in known.read() and os.path.exists("/dev/loop-control")


def zstd(data):
    return subprocess.run(["zstd", "-1"], input=data, capture_output=True, check=True).stdout
