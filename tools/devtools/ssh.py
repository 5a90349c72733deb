"""Commands in the test host, over one shared ssh connection that is watched for lock-ups."""

import os
import select
import shlex
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import IO

from .cache import locked
from .errors import ToolError, tail
from .lockup import HostLost, check_alive
from .machine import Machine

SILENCE_SECONDS = 60
SSH_FAILED = 255
CONTROL = "ssh"

Stream = IO[bytes] | int | None


def remote_command(argv: Sequence[str]) -> str:
    """A line for the remote shell that runs exactly `argv`, and reports death by signal N as 128 + N.

    `exec` keeps built-ins and assignments out of it; the redirections drop the shell's own "Killed".
    """
    return f"{{ (exec -- {shlex.join(argv)} 2>&3 3>&-); }} 3>&2 2>/dev/null; exit $?"


def _ssh(machine: Machine, *options: str) -> list[str]:
    settings = (
        f'ControlPath="{machine.folder / CONTROL}"',
        f'IdentityFile="{machine.folder}/id"',
        f'UserKnownHostsFile="{machine.folder}/known_hosts"',
        "HostKeyAlias=testhost",
        "IdentitiesOnly=yes",
        "BatchMode=yes",
        "LogLevel=ERROR",
        # The cheapest to emulate.
        "Ciphers=aes128-ctr",
        "MACs=umac-64-etm@openssh.com",
        "KexAlgorithms=curve25519-sha256",
        "ServerAliveInterval=5",
        f"ServerAliveCountMax={SILENCE_SECONDS // 5}",
        *options,
    )
    return ["ssh", "-F", "none", "-p", str(machine.ssh_port), *(f"-o{s}" for s in settings), "root@127.0.0.1"]


def _watch(machine: Machine, command: list[str], stdin: Stream, stdout: Stream, stderr: Stream) -> int:
    with (
        subprocess.Popen(command, stdin=stdin, stdout=stdout, stderr=stderr) as process,
        open(os.pidfd_open(process.pid)) as ended,
    ):
        try:
            while not select.select([ended], [], [], 0.5)[0]:
                check_alive(machine.folder)
        except BaseException:
            process.terminate()
            raise
    return process.returncode


def _connected(machine: Machine) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        return probe.connect_ex(str(machine.folder / CONTROL)) == 0


def connect(machine: Machine, patience: float = SILENCE_SECONDS) -> None:
    check_alive(machine.folder)
    deadline = time.monotonic() + patience
    # Started apart from any command, or it would hold that command's pipes open for good.
    master = _ssh(machine, "ControlMaster=yes", "ControlPersist=yes", "SessionType=none", "ConnectTimeout=20")
    with locked(machine.folder / "ssh.lock"), (machine.folder / "ssh.log").open("ab") as log:
        while not _connected(machine):
            if time.monotonic() > deadline:
                raise HostLost(f"has not answered ssh for {patience:.0f} s", machine.folder)
            (machine.folder / CONTROL).unlink(missing_ok=True)
            if _watch(machine, master, subprocess.DEVNULL, log, log):
                time.sleep(0.5)
            check_alive(machine.folder)


def run(
    machine: Machine,
    argv: Sequence[str],
    stdin: Stream = None,
    stdout: Stream = None,
    stderr: Stream = None,
    terminal: bool = False,
) -> int:
    connect(machine)
    client = _ssh(machine, f"RequestTTY={'yes' if terminal else 'no'}", "EscapeChar=none")
    status = _watch(machine, [*client, remote_command(argv)], stdin, stdout, stderr)
    if status == SSH_FAILED:
        # The command's own status, unless the shared connection went with it.
        time.sleep(0.2)
        check_alive(machine.folder)
        if not _connected(machine):
            raise HostLost(f"dropped ssh or was silent for {SILENCE_SECONDS} s", machine.folder)
    return status


def forwarded(machine: Machine, port: int) -> AbstractContextManager[None]:
    """Meanwhile, that port of the test host's loopback leads to the same port of this machine's."""
    return _forwarding(machine, "-R", f"127.0.0.1:{port}:127.0.0.1:{port}")


def reached(machine: Machine, here: str, there: str) -> AbstractContextManager[None]:
    """Meanwhile, `here` leads to `there` in the test host. Each is ADDRESS:PORT, or a socket's path."""
    return _forwarding(machine, "-L", f"{here}:{there}")


@contextmanager
def _forwarding(machine: Machine, direction: str, ends: str) -> Iterator[None]:
    connect(machine)

    def ask(verb: str) -> int:
        *ssh, target = _ssh(machine)
        return subprocess.run([*ssh, "-O", verb, direction, ends, target]).returncode

    if ask("forward"):
        raise ToolError(f"could not forward {ends} through the test host")
    try:
        yield
    finally:
        if _connected(machine):
            ask("cancel")


def script(machine: Machine, text: str, doing: str, stdin: Path = Path(os.devnull)) -> str:
    """Runs shell text that must succeed, and returns what it printed."""
    with stdin.open("rb") as source, tempfile.TemporaryFile() as output:
        status = run(machine, ["sh", "-ec", text], source, output, output)
        output.seek(0)
        printed = output.read().decode(errors="replace")
    if status:
        raise ToolError(f"could not {doing} in the test host; fix the cause shown above", tail(printed, 60))
    return printed
