"""The part of the image that a pod copies to its node, tried here under bubblewrap."""

import json
import subprocess
import tarfile

import pytest

from sandboxd.host.files import remove_tree
from sandboxd.pod.node import NOT_COPIED
from tests.k8s.node import IMAGE

pytestmark = pytest.mark.long

# The holder starts each of these programs. The converter imports a library only when a layer needs it.
TRY_THE_PROGRAMS = """
import sys
sys.path.insert(0, "/usr/lib/sandboxd/site")
import sandboxd.host.launcher.server, sandboxd.host.net.proxy.server, sandboxd.templates.layers.program
from sandboxd.templates.layers.decompress import GZIP, choose
for magic in (GZIP, b"\\x28\\xb5\\x2f\\xfd", b"\\xfd7zXZ\\0", b"BZh91AY&SY"):
    assert choose(magic)().needs_input
"""


def test_it_has_all_that_the_holders_programs_import(tmp_path):
    def read(descriptor):
        return image.extractfile(f"blobs/{descriptor['digest'].replace(':', '/')}").read()

    unpack = ["tar", "--extract", "--zstd", "--keep-directory-symlink", "--anchored", "-C", tmp_path]
    unpack += [f"--exclude={start}{part}" for part in NOT_COPIED for start in ("", "./")]
    with tarfile.open(IMAGE) as image:
        (manifest,) = json.load(image.extractfile("index.json"))["manifests"]
        for layer in json.loads(read(manifest))["layers"]:
            subprocess.run(unpack, input=read(layer), check=True)
    assert not (tmp_path / "usr/share/sandboxd").exists()
    python = ["/usr/bin/python3", "-IS", "-c", TRY_THE_PROGRAMS]
    done = subprocess.run(["bwrap", "--ro-bind", tmp_path, "/", *python], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    remove_tree(tmp_path)
