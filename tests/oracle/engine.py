"""Debian's Docker engine, as a transient unit in the test host."""

import shlex
import tempfile
from contextlib import contextmanager
from pathlib import Path

from tests.support.images import docker_archive
from tools.devtools import machine, ssh
from tools.devtools.debian import recipe_output

_PROGRAMS = "/var/lib/testhost/docker"
_DATA = "/var/tmp/oracle"
SOCKET = "/run/oracle/docker.sock"
_SOCKET = f"unix://{SOCKET}"
_DOCKER = f"{_PROGRAMS}/docker --config {_DATA}/client -H {_SOCKET}"

# The limits are those of Debian's docker.service. In a network namespace of its own, the engine cannot
# change the test host's firewall or forwarding.
_START = f"""
mkdir -p {_DATA}
echo '{{"deprecated-key-path": "{_DATA}/key.json"}}' >{_DATA}/daemon.json
systemd-run --quiet --collect --unit oracle -E PATH={_PROGRAMS}:/usr/sbin:/usr/bin \\
    -p Type=notify -p TimeoutSec=300 -p RuntimeDirectory=oracle -p PrivateNetwork=yes -p Delegate=yes \\
    -p LimitNOFILE=1048576 -p LimitNPROC=infinity -p LimitCORE=infinity -p TasksMax=infinity \\
    {_PROGRAMS}/dockerd -H {_SOCKET} --config-file {_DATA}/daemon.json --data-root {_DATA}/root \\
    --exec-root /run/oracle/exec --pidfile /run/oracle/pid \\
    --iptables=false --bridge=none --ip-forward=false --ip-masq=false ||
    {{ journalctl -u oracle -n 20 >&2; exit 1; }}
"""
_STOP = f"""
if systemctl is-active --quiet oracle; then
    {_DOCKER} ps --all --quiet | xargs -r {_DOCKER} rm --force
    systemctl stop oracle
fi
rm -rf {_DATA}
"""


def _run(script, **stdin):
    return ssh.script(machine.recorded(), script, doing=f"run {script.strip()[:200]!r}", **stdin)


@contextmanager
def running_engine():
    archive = recipe_output("docker", "Docker") / "docker.tar.zst"
    stamp = f"{_PROGRAMS}/{archive.parent.name}"
    if not _run(f"ls {stamp} 2>/dev/null || true"):
        _run(f"mkdir -p {_PROGRAMS}; tar -x --zstd -C {_PROGRAMS}; touch {stamp}", stdin=archive)
    try:
        _run(_STOP + _START)
        yield
    finally:
        _run(_STOP)


@contextmanager
def address():
    """The running engine's DOCKER_HOST, for clients on this machine."""
    with tempfile.TemporaryDirectory() as folder, ssh.reached(machine.recorded(), f"{folder}/sock", SOCKET):
        yield f"unix://{folder}/sock"


def start_container(name, image, memory):
    """As harnesses do it: the container idles, and their commands are execs."""
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(docker_archive(**{name: image}))
        _run(f"{_DOCKER} load", stdin=Path(file.name))
    _run(f"{_DOCKER} run --detach --name {name} --network none --memory {memory} app:{name} /probe wait")


def execute(name, argv, user, terminal):
    options = [*(["--user", user] if user else []), *(["--tty"] if terminal else [])]
    return _run(f"{_DOCKER} exec {shlex.join([*options, name, *argv])}")
