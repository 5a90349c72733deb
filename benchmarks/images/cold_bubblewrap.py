"""A wholly cold image, from the request to its first result: today, the first release, and Podman."""

import shutil
import subprocess
import tempfile
import time
from pathlib import Path
from statistics import median

from benchmarks.frame import Bench, Report, Row, Table, Target
from benchmarks.images.native import image_daemon, use_image
from benchmarks.images.tasks import READ_MARK, base_layer, task_image
from benchmarks.recycle.ways import spread
from tests.release.release import ReleaseDaemon
from tests.support.images import marked
from tests.support.local import LocalDaemon
from tests.support.registry import Registry

NATIVE = True

_DAEMONS = {"sandboxd": LocalDaemon, "release": ReleaseDaemon}
# In a mount namespace, so that Podman keeps nothing outside our folder. crun refuses a host that has both
# versions of cgroups, and is told to use neither.
_APART = """
for shared in /var/lib /run /dev/shm; do case $0 in $shared/*) ;; *) mount -t tmpfs none $shared; esac; done
! mountpoint -q /sys/fs/cgroup/unified || umount /sys/fs/cgroup/unified
exec "$@"
"""


def _podman(registry: Registry, reference: str) -> Row:
    with tempfile.TemporaryDirectory(prefix="podman-") as folder:

        def pull_and_run(image: str) -> float:
            argv = [
                *("unshare", "--mount", "sh", "-ec", _APART, folder, "podman", "--runtime=crun"),
                *(
                    f"--{name}={Path(folder, name)}"
                    for name in ("root", "runroot", "tmpdir", "network-config-dir")
                ),
                *("--storage-driver=overlay", "--cgroup-manager=cgroupfs", "--events-backend=none"),
                *("run", "--quiet", "--tls-verify=false", "--network=none", "--cgroups=disabled"),
                *("--ulimit=nofile=1024", "--ulimit=nproc=1024", image, *READ_MARK),
            ]
            began = time.monotonic()
            with subprocess.Popen(argv, stdout=subprocess.PIPE) as podman:
                assert podman.stdout
                said, seconds = podman.stdout.read1(), time.monotonic() - began
            assert said.decode() == image.rpartition(":")[2], said
            return seconds

        pull_and_run(registry.push("tiny:tiny", marked("tiny")))
        return {"seconds": pull_and_run(reference)}


def run(bench: Bench) -> Report:
    registry = bench.enter_context(Registry())
    reference = registry.push("task:cold", task_image(base_layer(bench.option("base_mb", 150)), "cold"))
    ways = [*_DAEMONS, *(["Podman"] if shutil.which("podman") else [])]

    def take(way: str) -> Row:
        # What the last way has left unwritten must not count against this one.
        subprocess.run(["sync", "--file-system", tempfile.gettempdir()], check=True)
        if way not in _DAEMONS:
            return {"way": way, **_podman(registry, reference)}
        with image_daemon(registry, _DAEMONS[way]) as daemon:
            return {"way": way, **use_image(daemon, reference)}

    rows = bench.steps(ways * bench.option("rounds", 5), take)
    seconds = {way: [row["seconds"] for row in rows if row["way"] == way] for way in ways}

    def target(goal: str, way: str, least: float) -> Target:
        if way not in seconds:
            return Target(goal, f"not measured; install {way} and crun", False)
        gains = [theirs / ours for theirs, ours in zip(seconds[way], seconds["sandboxd"], strict=True)]
        return Target(goal, f"{spread(gains)} times sooner", median(gains) >= least)

    return Report(
        [Table(["WAY", "TO FIRST RESULT S"], [[way, spread(seconds[way])] for way in ways])],
        [
            target("4 times sooner than the release", "release", 4),
            target("no later than Podman", "Podman", 1),
        ],
        rows,
    )
