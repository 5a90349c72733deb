"""Layers for in-memory guests: a pickle of their plain files, made without the converter's process."""

import hashlib
import io
import pickle
import tarfile
from unittest.mock import patch

from sandboxd.templates.layers import FILES
from sandboxd.templates.layers.index import Summary
from sandboxd.templates.layers.jobs import Job
from tests.support.images import entry, tar

ROOT_FILES = tar(entry("etc/os-release", b"in memory\n"))


def _write(job, files, diff_id):
    size = (job.into / FILES).write_bytes(pickle.dumps(files))
    return Summary(diff_id, size, empty=not files, opaque=False, depends=False)


def pretended_converter(steps):
    async def convert(job, blob, most, transfer):
        data = b"".join([chunk async for chunk in blob.read()])
        await steps.at("convert")
        with tarfile.open(fileobj=io.BytesIO(data)) as layer:
            files = {
                f"/{it.name.removeprefix('./')}": layer.extractfile(it).read() for it in layer if it.isreg()
            }
        return _write(job, files, f"sha256:{hashlib.sha256(data).hexdigest()}")

    async def derive(job, how, key, layers):
        parts = (pickle.loads((layer / FILES).read_bytes()) for layer in layers)
        return _write(job, {path: data for part in parts for path, data in part.items()}, "")

    return patch.multiple(Job, convert=convert, derive=derive)
