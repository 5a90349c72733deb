"""Trainers' own packages against both backends. Each lives in a virtual environment under build/trainers."""

import os
import subprocess
import tarfile
from contextlib import ExitStack

import pytest

from tests.contract.conftest import client, daemon  # noqa: F401
from tests.support.fronts import variables
from tests.support.host_registry import host_registry
from tests.support.images import BUSYBOX, Image, entry, folder, symlink, tar
from tests.support.local import CHECKOUT, ROOTFS, LocalDaemon
from tests.support.registry import Registry

_LIB, _LOADER = "lib/x86_64-linux-gnu", "ld-linux-x86-64.so.2"
_LIBRARIES = ("c.so.6", "tinfo.so.6", "selinux.so.1", "acl.so.1", "attr.so.1", "pcre2-8.so.0")


@pytest.fixture
def run_in(daemon, tmp_path):  # noqa: F811
    """Runs a program of one of those environments. It gets no key but our daemon's, and no telemetry."""

    def run(environment, program, *arguments, **more_env):
        path = CHECKOUT / "build/trainers" / environment / "bin" / program
        assert path.exists(), "run `make test-trainers`"
        env = {
            "PATH": os.environ["PATH"],
            "HOME": str(tmp_path),
            "E2B_DOMAIN": "invalid",
            **variables(daemon),
        }
        env |= {"HARBOR_TELEMETRY": "off", "DO_NOT_TRACK": "1", "HF_HUB_OFFLINE": "1"}
        env |= {"LITELLM_LOCAL_MODEL_COST_MAP": "True", **more_env}
        done = subprocess.run([path, *arguments], env=env, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, (done.stdout + done.stderr)[-6000:]
        return done.stdout

    return run


@pytest.fixture(scope="session")
def image(daemon):  # noqa: F811
    """BusyBox with bash and install, in a registry that the daemon reaches. Small, for the emulator."""
    applets = set(subprocess.check_output([BUSYBOX, "--list"], text=True).split()) - {"busybox"}
    with tarfile.open(ROOTFS) as root:
        files = {
            "bin/bash": "bin/bash",
            "bin/install": "bin/install",
            f"lib64/{_LOADER}": f"{_LIB}/{_LOADER}",
        }
        files |= {f"{_LIB}/lib{name}": f"{_LIB}/lib{name}" for name in _LIBRARIES}
        borrowed = [entry(name, root.extractfile(f"./usr/{path}").read()) for name, path in files.items()]
    layer = tar(
        *map(folder, ("bin", "root")),
        entry("bin/busybox", BUSYBOX.read_bytes()),
        *(symlink(f"bin/{name}", "busybox") for name in sorted(applets)),
        *borrowed,
        entry("etc/passwd", b"root:x:0:0::/root:/bin/sh\n", mode=0o644),
        entry("etc/group", b"root:x:0:\n", mode=0o644),
    )
    with ExitStack() as stack:
        if isinstance(daemon, LocalDaemon):
            push = stack.enter_context(Registry()).push
        else:
            push = stack.enter_context(host_registry(daemon))
        yield push("trainers/shell:1", Image([layer]))


@pytest.fixture(autouse=True)
def _templates_as_found(client):  # noqa: F811
    before = {template.name for template in client.templates()}
    yield
    for name in {template.name for template in client.templates()} - before:
        client.remove_template(name)
