"""What a sandbox has changed, as a layer."""

import io
import json
import os
import re
import subprocess
import tarfile
from pathlib import Path

import pytest

from sandboxd import FileError
from tests.support import file_churn
from tests.support.images import Image, write_layout
from tests.support.soak import SCALE

FOLDERS = "for it in xml concurrent wsgiref dbm curses sqlite3; do echo /usr/lib/python3*/$it; done"


def changes(box):
    return b"".join(box.changes())


def names(layer):
    with tarfile.open(fileobj=io.BytesIO(layer)) as archive:
        # Some kernels make every new folder opaque.
        return {
            name for name in archive.getnames() if not re.fullmatch(r"(new|tmp|workspace)/.wh..wh..opq", name)
        }


@pytest.mark.skipif(os.geteuid() != 0, reason="umoci keeps owners only as root")
@pytest.mark.parametrize("seed", range(SCALE))
@pytest.mark.long_in_host
def test_the_image_and_the_layer_give_the_sandboxs_tree(client, tmp_path, seed):
    with client.create("python") as box:
        roots = box.exec(FOLDERS).stdout.decode().split()
        program = Path(file_churn.__file__).read_text()
        result = box.exec(["python3", "-B", "-", str(seed), *roots], stdin=program, timeout=300)
        assert result.ok, result.stderr
        layers = [box.read("/dev/shm/before.tar"), changes(box)]
    write_layout(tmp_path / "image", it=Image(layers))
    subprocess.run(
        ["umoci", "raw", "unpack", "--image", f"{tmp_path}/image:it", tmp_path / "tree"], check=True
    )
    for root, seen in zip(roots, json.loads(result.stdout), strict=True):
        assert file_churn.survey(f"{tmp_path}/tree{root}") == seen


@pytest.mark.parametrize("daemon", ["bubblewrap"], indirect=True)
@pytest.mark.parametrize("seed", range(SCALE))
def test_the_agent_gives_another_sandbox_the_same_tree_from_the_layer(client, seed):
    """As when a sandbox that was paused without its memory resumes."""
    program = Path(file_churn.__file__).read_text()
    with client.create("python") as box, client.create("python") as other:
        roots = box.exec(FOLDERS).stdout.decode().split()
        result = box.exec(["python3", "-B", "-", str(seed), *roots], stdin=program, timeout=300)
        assert other.exec(["/proc/self/exe", "--apply-layer"], stdin=changes(box)).stdout == b"done\n"
        other.write("/dev/shm/churn.py", program)
        survey = f"import churn, json; print(json.dumps([churn.survey(root) for root in {roots}]))"
        seen = other.exec(["python3", "-c", survey], cwd="/dev/shm", timeout=300)
        for copy, tree in zip(json.loads(seen.stdout), json.loads(result.stdout), strict=True):
            assert [(copy.get(it), tree.get(it)) for it in copy | tree if copy.get(it) != tree.get(it)] == []


def test_a_layer_holds_only_what_changed(client):
    with client.create("python") as box:
        untouched = names(changes(box))
        assert untouched <= {"etc", "tmp", "workspace"}
        box.write("/etc/resolv.conf", "nameserver 192.0.2.1\n")
        script = """set -e
            echo 192.0.2.2 db >>/etc/hosts; rm /etc/group; mkdir /new; touch /new/hidden /dev/shm/x
            mount -n -t tmpfs none /new; touch /new/mounted; mv /usr/lib/python3*/wsgiref /moved"""
        assert box.exec(script).ok
        found = names(changes(box)) - untouched
        stdlib = next(name for name in found if name.endswith("/.wh.wsgiref")).rpartition("/")[0]
        moved = box.exec("cd /; find moved").stdout.decode().split()
        assert len(moved) > 5
        assert found == {
            *("etc/hosts", "etc/.wh.group", "new", "new/hidden"),
            *("usr", "usr/lib", stdlib, f"{stdlib}/.wh.wsgiref", "moved/.wh..wh..opq", *moved),
        }

        box.write("/tmp/.wh.odd", "")
        with pytest.raises(FileError, match=r"cannot hold /tmp/\.wh\.odd"):
            changes(box)
