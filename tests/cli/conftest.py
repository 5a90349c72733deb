"""Runs sandboxctl as a user does."""

import subprocess
from contextlib import contextmanager

import pytest

from tests.support.local import BIN


class Ctl:
    def __init__(self, env, folder):
        self._options = {"env": env, "cwd": folder, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}

    def __call__(self, *arguments, status=0, **options):
        if not options:
            options["stdin"] = subprocess.DEVNULL
        ended = subprocess.run([BIN / "sandboxctl", *arguments], **self._options, **options)
        assert ended.returncode == status, ended.stderr
        return ended

    def one_line(self, *arguments, status, **options):
        (line,) = self(*arguments, status=status, **options).stderr.decode().splitlines()
        return line

    @contextmanager
    def start(self, *arguments):
        # A test run in the background of a script inherits an ignored SIGINT.
        argv = ["env", "--default-signal", BIN / "sandboxctl", *arguments]
        with subprocess.Popen(argv, stdin=subprocess.PIPE, **self._options) as process:
            try:
                yield process
            finally:
                process.kill()


@pytest.fixture
def ctl(local_daemon, tmp_path):
    return Ctl(local_daemon.env, tmp_path)


@pytest.fixture
def client(local_daemon):
    with local_daemon.client() as client:
        yield client


@pytest.fixture
def box(client):
    with client.create() as box:
        yield box
