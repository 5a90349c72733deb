"""A SWE-style rollout from end to end. Its image takes the emulator minutes, so only `make soak` runs it."""

import io
import re
import subprocess
import sys
import tarfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from sandboxd import Recipe
from tests.support import images
from tests.support.host_registry import host_registry
from tests.support.local import ROOTFS

pytestmark = [pytest.mark.host, pytest.mark.long]

PROJECT = "toposort==1.10"
SOURCE = "project/src/toposort.py"
PYTHON = re.compile(
    r"\./(lib|lib64|usr/lib64/.*|usr/bin/python3[.\d]*|usr/lib/python3\.\d+/(?!lib2to3|pydoc|email|xml).*"
    r"|usr/lib/x86_64-linux-gnu/(ld-linux|lib(c|m|z|expat|crypto|ssl)\.so).*)"
)


def python_image():
    with tarfile.open(ROOTFS) as root:
        members = [member for member in root if PYTHON.fullmatch(member.name) and not member.islnk()]
        layer = images.tar(*((m, root.extractfile(m).read() if m.isfile() else b"") for m in members))
    settings = {"Env": ["PATH=/usr/bin:/bin", "PYTHONPATH=src"], "WorkingDir": "/testbed"}
    return images.Image([images.shell_layer(), layer], settings)


@pytest.fixture
def client(testhost):
    with host_registry(testhost) as push, testhost.client() as client:
        client.build_template("episode", Recipe(image=push("swe/python:v1", python_image()), pool=0))
        yield client
        client.remove_template("episode")
    testhost.audit()


def outcome(box):
    result = box.exec(["python3", "test/test_toposort.py"], cwd="project")
    return sorted(re.findall(r"^(?:FAIL|ERROR): (\w+)", result.stderr.decode(), re.M)), result.exit_code


def edit(box, old, new):
    source = box.read(SOURCE).decode()
    assert old in source
    box.write(SOURCE, source.replace(old, new))


def test_an_episode_from_a_registrys_image(client, tmp_path):
    download = ["download", "--quiet", "--no-deps", "--no-binary", "toposort", "--dest", tmp_path, PROJECT]
    subprocess.run([sys.executable, "-m", "pip", *download], check=True)
    with client.create("episode") as box, ThreadPoolExecutor() as pool:
        box.write("source.tar.gz", io.BytesIO(next(tmp_path.iterdir()).read_bytes()))
        assert box.exec("tar -xzf source.tar.gz && mv toposort-* project").ok
        assert outcome(box) == ([], 0)
        edit(box, "(sorted if sort else list)(d)", "sorted(d)[::-1]")
        assert outcome(box) == (["test_sort_flatten"], 1)

        attempts = [
            ("[::-1]", ""),
            ('"toposort_flatten", ', ""),
            (" if e != item", ""),
            ("def toposort(", "def toposort(("),
        ]

        def attempt(child, change):
            edit(child, *change)
            return outcome(child)

        with box.fork(4) as children:
            outcomes = pool.map(attempt, children, attempts)
            edit(box, "raise CircularDependencyError(data)", "pass")
            own = outcome(box)
            fixed, unexported, looping, unparsable = outcomes
        assert fixed == ([], 0)
        assert unexported == (["test_all", "test_sort_flatten"], 1)
        assert "test_simple" in looping[0] and "test_all" not in looping[0]
        assert unparsable == ([], 1)
        assert "test_cycle" in own[0] and "test_simple" not in own[0]


def test_a_256_mib_guest_writes_a_512_mib_file(testhost):
    with testhost.client() as client, client.create("python") as box:
        assert box.info.memory == 256 << 20
        write = "dd if=/dev/zero of=big bs=1M count=511 && yes | head -c 1M >>big && sync big"
        result = box.exec(f"{write} && echo 3 >/proc/sys/vm/drop_caches && stat -c %s big && tail -c 2 big")
        assert (result.stdout, result.oom_killed) == (b"%d\ny\n" % (512 << 20), False)
    testhost.audit()
