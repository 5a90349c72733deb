"""The first release, taken from git history, and the means to run it beside this checkout."""

import os
import shutil
import subprocess
import sys
import tempfile
import tomllib
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import requests

from tests.support.local import ADMIN_TOKEN, AGENT, CHECKOUT, LocalDaemon

COMMIT = "0d26394cd109d279a78a1b4aabe0d9c15eb8cd14"


@dataclass(frozen=True)
class Version:
    """A source tree, run on this environment's libraries."""

    tree: Path

    @property
    def python(self):
        # Without -P, the sandboxd of the working directory would win.
        return "env", f"PYTHONPATH={self.tree}", sys.executable, "-P"

    def program(self, name):
        project = tomllib.loads((self.tree / "pyproject.toml").read_text())["project"]
        module, _, function = project["scripts"][name].partition(":")
        return *self.python, "-c", f"from {module} import {function}; {function}()"


TODAY = Version(CHECKOUT)


def output_of(*argv, **options):
    done = subprocess.run(argv, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout


@cache
def release():
    """Unpacked once into build/, with its own guest agent."""
    tree = CHECKOUT / "build" / f"release-{COMMIT[:7]}"
    if not tree.exists():
        tree.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=tree.parent) as scratch:
            partial = Path(scratch, "tree")
            unpack(CHECKOUT, partial)
            output_of("make", "-C", partial / "guest")
            with suppress(OSError):  # another of pytest's workers has been quicker
                partial.rename(tree)
    return Version(tree)


def unpack(repository, folder):
    archive = subprocess.run(["git", "-C", repository, "archive", COMMIT], capture_output=True)
    assert archive.returncode == 0, (
        f"these tests run release {COMMIT[:7]}, which is not in the git history of {repository}; "
        f"in a shallow clone, run `git fetch --unshallow` (git said: {archive.stderr.decode().strip()})"
    )
    folder.mkdir()
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)


class ReleaseDaemon(LocalDaemon):
    """The release's daemon, holder and guest agent."""

    workers = ""

    def __init__(self, drop_in=""):
        super().__init__(drop_in)
        self.program, self.python = release().program("sandboxd"), release().python
        self._install_agent(release().tree / "build" / AGENT.name)

    def upgrade(self, **options):
        """As a package does it: new files and a new daemon, under the holder that is running."""
        self._install_agent(AGENT)
        self.program = LocalDaemon.program
        self.stop()
        self.start(**options)

    def _install_agent(self, agent):
        # By rename, since live sandboxes run the old file.
        os.replace(shutil.copy(agent, self.folder / "agent.new"), self.folder / AGENT.name)


def send(daemon, method, path, headers=(), **options):
    """Plain HTTP, so that neither version's client stands between a test and the daemon."""
    headers = {"Authorization": f"Bearer {ADMIN_TOKEN}", "X-API-KEY": ADMIN_TOKEN, **dict(headers)}
    return requests.request(method, daemon.tcp_url + path, headers=headers, **options)


def call(daemon, method, path, body=None, **options):
    reply = send(daemon, method, path, json=body, **options)
    assert reply.ok, f"{method} {path}: {reply.text}"
    return reply.json() if reply.content else None


def cut_to(shape, value):
    """`value` without the keys that `shape` lacks, at any depth: a later version may add fields."""
    if isinstance(shape, dict) and isinstance(value, dict):
        return {key: cut_to(shape[key], item) for key, item in value.items() if key in shape}
    if isinstance(shape, list) and isinstance(value, list) and len(shape) == len(value):
        return [cut_to(*pair) for pair in zip(shape, value, strict=True)]
    return value
