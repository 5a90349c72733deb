"""Images as agent RL has them: one large base, and a small layer for each task."""

import gzip
import io
import random
import tarfile
from functools import cache

from benchmarks.frame import Target
from tests.support.images import Image, entry, shell_layer, tar
from tests.support.local import ROOTFS

MB = 10**6
#: Every image has its name in this file.
READ_MARK = ["/bin/cat", "/mark"]


@cache
def base_layer(megabytes: int) -> bytes:
    """A shell, and as much of the python template's files as fits."""
    layer = io.BytesIO()
    with (
        tarfile.open(fileobj=layer, mode="w") as base,
        tarfile.open(fileobj=io.BytesIO(shell_layer())) as shell,
        tarfile.open(ROOTFS) as python,
    ):
        for member in shell:
            base.addfile(member, shell.extractfile(member) if member.isfile() else None)
        for member in python:
            if member.name.startswith(("./usr", "./var")) and layer.tell() < megabytes * MB:
                base.addfile(member, python.extractfile(member) if member.isfile() else None)
    return layer.getvalue()


@cache
def _as_registries_do(layer: bytes) -> bytes:
    return gzip.compress(layer, 6, mtime=0)


def task_image(base: bytes, name: str) -> Image:
    """With 1 MB of its own, in fifty files that do not compress."""
    noise = random.Random(name)
    files = (entry(f"task/{number}", noise.randbytes(MB // 50)) for number in range(50))
    return Image([base, tar(entry("mark", name.encode()), *files)], compress=_as_registries_do)


def store_target(used: int, images: list[Image]) -> Target:
    unique = sum(map(len, {layer for image in images for layer in image.layers}))
    measured = (
        f"{used / MB:.0f} MB for {unique / MB:.0f} MB in {len(images)} images, {used / unique:.2f} times"
    )
    return Target("the store grows by at most 1.2 times the unique layers", measured, used <= 1.2 * unique)
