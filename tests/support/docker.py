"""Docker's two clients, always at an address that the test names."""

import os
import subprocess
import tempfile
from functools import cached_property

import docker

from tools.devtools import conda

DOCKER_TOKEN = "docker-token-for-tests"


class Docker:
    """`clients("ps")` runs the CLI and gives its stdout. `clients.py` is docker-py."""

    def __init__(self, address):
        assert address.startswith(("unix:///", "tcp://127.0.0.1:")), address
        self.address = address
        self._settings = tempfile.TemporaryDirectory(prefix="docker-client-")
        self.program = conda.program("docker")
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("DOCKER_")}
        #: For any program that runs `docker`. It has none of the user's contexts or credentials.
        self.env = inherited | {
            "DOCKER_HOST": address,
            "DOCKER_CONFIG": self._settings.name,
            "PATH": f"{self.program.parent}:{os.environ['PATH']}",
        }

    @cached_property
    def py(self):
        return docker.DockerClient(base_url=self.address, timeout=180)

    def run(self, *arguments, stdin=b"", **options):
        """The finished process, with its output as bytes."""
        argv = [self.program, *map(str, arguments)]
        return subprocess.run(argv, input=stdin, capture_output=True, env=self.env, **options)

    def spawn(self, *arguments, **options):
        return subprocess.Popen([self.program, *map(str, arguments)], env=self.env, **options)

    def __call__(self, *arguments, **options):
        done = self.run(*arguments, **options)
        assert done.returncode == 0, (done.stdout + done.stderr).decode(errors="replace")
        return done.stdout.decode().strip()

    def fails(self, *arguments, **options):
        """What the CLI printed on stderr."""
        done = self.run(*arguments, **options)
        assert done.returncode, done.stdout
        return done.stderr.decode()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if "py" in self.__dict__:
            self.py.close()
        self._settings.cleanup()


def over_tcp(daemon, token=DOCKER_TOKEN):
    """The address of a local daemon whose api.tokens.docker is set."""
    return f"{daemon.tcp_url.replace('http:', 'tcp:')}/docker/{token}"
