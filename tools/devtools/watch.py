"""Runs a command against the test host, and again on a new one if the emulator locks up under it."""

import os
import signal
import subprocess
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from . import lockup, machine, ssh
from .errors import say
from .up import up

_REBOOTS = 2


def watch(argv: Sequence[str], folder: Path = machine.FIRST) -> int:
    """TESTHOST_PROGRESS names a file that outlasts a reboot, for the command to note what it has done."""
    with tempfile.NamedTemporaryFile() as progress:
        for reboots in range(_REBOOTS + 1):
            up({}, with_sandboxd=True, folder=folder)
            try:
                status = _attempt(argv, progress.name, folder)
                break
            except lockup.HostLost as error:
                if reboots == _REBOOTS:
                    raise
                say(f"{str(error).partition(';')[0]}; its console ends:\n{error.log}")
    if reboots:
        say(f"lock-ups of the test host: {reboots}")
    return status


def _attempt(argv: Sequence[str], progress: str, folder: Path) -> int:
    host = machine.recorded(folder)
    assert host
    env = {**os.environ, **host.variables(), "TESTHOST_PROGRESS": progress}
    with subprocess.Popen(argv, env=env) as command:
        try:
            while command.poll() is None:
                lockup.check_alive(folder)
                ssh.connect(host)
                with suppress(subprocess.TimeoutExpired):
                    command.wait(1)
        except lockup.HostLost:
            # Its clean-up would wait for the dead host.
            command.send_signal(signal.SIGKILL)
            raise
    if command.returncode:  # the failure is its own only if the host still answers
        ssh.script(host, "true", doing="run a command")
    return command.returncode if command.returncode >= 0 else 128 - command.returncode
