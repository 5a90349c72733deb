"""Harnesses that speak Docker, on both backends. Each has a virtual environment under build/harnesses."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.contract.conftest import client, daemon  # noqa: F401
from tests.support.docker import Docker
from tests.support.local import CHECKOUT
from tests.support.waiting import wait_for

HERE = Path(__file__).parent
ENVIRONMENTS = CHECKOUT / "build/harnesses"
# The guest's root files have no git, so this machine's comes along with its own libraries.
GIT = '#!/bin/sh\nexec /opt/git/ld-linux-x86-64.so.2 --library-path /opt/git /opt/git/git "$@"\n'


@pytest.fixture(scope="session")
def docker(daemon):  # noqa: F811
    with Docker(daemon.docker_host) as clients:
        yield clients


@pytest.fixture(scope="session")
def image(docker, tmp_path_factory):
    """A repository with a bug, and SWE-ReX's server."""
    context = shutil.copytree(HERE / "task", tmp_path_factory.mktemp("image") / "task")
    shutil.copytree(ENVIRONMENTS / "swe-rex-server", context / "server")
    (context / "git").mkdir()
    git = shutil.which("git")
    for path in (git, *re.findall(r"/\S+", subprocess.check_output(["ldd", git], text=True))):
        shutil.copy(path, context / "git")
    (context / "git.sh").write_text(GIT)
    docker("build", "--network", "none", "--tag", "tasks/sums:1", context)
    yield "tasks/sums:1"
    docker("rmi", "tasks/sums:1")


@pytest.fixture
def run_in(docker, client, tmp_path):  # noqa: F811
    """Runs Python in one of those environments. Of sandboxd it is given only DOCKER_HOST."""

    def run(environment, *arguments):
        python, refused = ENVIRONMENTS / environment / "bin/python", tmp_path / "refused"
        assert python.exists(), "run `make test-docker`"
        env = {"DOCKER_HOST": docker.address, "PATH": docker.env["PATH"], "HOME": str(tmp_path)}
        env |= {"PYTHONPATH": str(HERE / "guard"), "REFUSED_ADDRESSES": str(refused)}
        done = subprocess.run([python, *arguments], env=env, cwd=tmp_path, capture_output=True, text=True)
        assert not refused.exists(), refused.read_text()
        assert done.returncode == 0, (done.stdout + done.stderr)[-6000:]
        return done.stdout

    yield run
    wait_for(lambda: not client.list(), "the harness to remove its containers")
