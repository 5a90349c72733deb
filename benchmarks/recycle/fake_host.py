"""A daemon with the Firecracker backend and the real jailer, whose VMMs are `fake_vmm.c`.

The daemon and its holder run in a network and a mount namespace of their own, which take every link and rule.
"""

import os
import shutil
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import psutil

from sandboxd import HostError
from tests.release.release import Version
from tests.support.images import entry, tar
from tests.support.local import AGENT, LocalDaemon
from tools.devtools.image import firecracker

_SETTINGS = """
backend = "firecracker"
kernel = "{folder}/kernel"
density = 1000
firecracker.binary = "{folder}/firecracker"
firecracker.jailer = "{jailer}"
host.cpu_overcommit = 1000
host.memory_overcommit = 100
network.dns = ["192.0.2.1"]
templates.python.rootfs = "{folder}/root.tar"
trace.probes = false
# As on a NUMA node of 32 CPUs.
pool.size = 32
pool.refill_concurrency = 8
"""
# The backend insists on a CPU that can virtualise, which this VMM has no use for.
_NAMESPACES = """
mkdir store kernel
cp firecracker kernel/vmlinux
sed '/^flags/s/$/ svm/' /proc/cpuinfo >cpuinfo
mount --bind cpuinfo /proc/cpuinfo
mount -t tmpfs store store
ip link set lo up
echo ready
read _ || true
"""


def require_root_and_kvm() -> None:
    if os.geteuid() or not os.path.exists("/dev/kvm") or not shutil.which("nft"):
        raise HostError("this benchmark needs root, /dev/kvm and nft", "install nftables, and run it as root")


def cpu_seconds_of(process: psutil.Process) -> float:
    """By the process's CPU clock, which is exact and counts threads that have ended."""
    with suppress(OSError):
        return time.clock_gettime(~process.pid << 3 | 2)
    return 0.0


class FakeHost(LocalDaemon):
    # In memory, as the service's /run/sandboxd is.
    scratch = "/dev/shm"

    def __init__(self, version: Version) -> None:
        super().__init__()
        self.write_drop_in(_SETTINGS.format(folder=self.folder, jailer=firecracker()[1]))
        (self.folder / "root.tar").write_bytes(tar(entry("empty", b"")))
        (self.folder / AGENT.name).write_bytes((version.tree / "build" / AGENT.name).read_bytes())
        source = Path(__file__).with_name("fake_vmm.c")
        build = ["musl-gcc", "-D_GNU_SOURCE", "-O2", "-static", "-o", self.folder / "firecracker", source]
        subprocess.run(build, check=True)
        self._namespaces = subprocess.Popen(
            ["unshare", "--net", "--mount", "sh", "-ec", _NAMESPACES],
            cwd=self.folder,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self._namespaces.stdout.readline(), "cannot make the namespaces"
        inside = "nsenter", f"--target={self._namespaces.pid}", "--net", "--mount"
        self.program, self.python = (*inside, *version.program("sandboxd")), (*inside, *version.python)

    def cpu_seconds(self) -> dict[str, float]:
        """`children` are those that the launcher has reaped: jailers with their VMMs, and nft."""
        daemon, holder = map(psutil.Process, self.pids())
        spawners = [child for child in holder.children() if is_spawner(child)]
        times = holder.cpu_times()
        return {
            "daemon": cpu_seconds_of(daemon),
            "restorers": sum(map(cpu_seconds_of, daemon.children(recursive=True))),
            "launcher": sum(map(cpu_seconds_of, (holder, *spawners))),
            "children": times.children_user + times.children_system,
        }

    def close(self) -> str:
        try:
            return super().close()
        finally:
            self._namespaces.communicate()


def is_spawner(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.name() == AGENT.name
    return False
