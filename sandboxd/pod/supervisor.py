"""The pod's life: prepare the node, run the daemon, and follow its leases and the chart's config."""

import json
import os
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from sandboxd.client.sync import Client
from sandboxd.config import Config
from sandboxd.errors import DaemonUnavailable, HostError, SandboxdError
from sandboxd.host import journal
from sandboxd.host.files import write_atomically
from sandboxd.host.install import releases
from sandboxd.host.install.shipped import run
from sandboxd.host.launcher.client import HOLDER_VARIABLE
from sandboxd.host.topology import read_topology
from sandboxd.pod import node as on_node
from sandboxd.pod.holds import Holds
from sandboxd.pod.kube import Kube
from sandboxd.pod.node import Node
from sandboxd.pod.settings import Facts, chart_config, write_config
from sandboxd.pod.share import Share, named_by_kubelet, share_of

_LEASES_PERIOD = 1.0
_CONFIG_PERIOD = 5.0
_HEADERS = Path("/usr/share/sandboxd/headers")


@dataclass(frozen=True)
class Release:
    version: str
    places: Sequence[str]
    sha256: str | None


def supervise(node: Node, release: Release, linger: float | None) -> int:
    """Returns the daemon's exit status. Without `linger`, autoscalers are not held off."""
    kube = Kube()
    # The runtime folder holds credentials.
    Config.runtime_dir.chmod(0o700)
    share = _share(kube, node)
    firecracker = None if chart_config().get("backend") == "bubblewrap" else _firecracker(release)
    facts = Facts(node.name, share, on_node.guest_files(), firecracker)
    write_config(facts)
    _prepare_probes()
    on_node.ensure_holder(node, share)

    env = {**os.environ, HOLDER_VARIABLE: str(on_node.SOCKET), "RUNTIME_DIRECTORY": str(Config.runtime_dir)}
    client = Client(f"unix://{Config().socket}", retry_for=0)
    with subprocess.Popen(["sandboxd"], env=env) as daemon:
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda number, _: daemon.send_signal(number))
        _repeat(_CONFIG_PERIOD, _config_follower(facts, client))
        if linger is not None:
            holds = Holds(kube, node.name, linger, time.monotonic())

            def follow_leases() -> None:
                status = client.status()
                holds.observe(status.leased, status.counters["creates"], time.monotonic())

            _repeat(_LEASES_PERIOD, follow_leases)
    return daemon.returncode if daemon.returncode >= 0 else 128 - daemon.returncode


def _config_follower(facts: Facts, client: Client) -> Callable[[], None]:
    stale = False

    def follow() -> None:
        nonlocal stale
        if stale := write_config(facts) or stale:
            client.reload()
            stale = False

    return follow


def _repeat(period: float, task: Callable[[], None]) -> None:
    def loop() -> None:
        last_error = ""
        while True:
            time.sleep(period)
            try:
                task()
                last_error = ""
            except DaemonUnavailable:
                pass  # the daemon is starting or stopping
            except (SandboxdError, OSError) as error:
                if last_error != (last_error := str(error)):
                    journal.log("warning", "pod", last_error)

    threading.Thread(target=loop, daemon=True).start()


def _share(kube: Kube, node: Node) -> Share:
    """The saved share serves while the control plane is down, or a restart would strand live sandboxes."""
    saved = Config.runtime_dir / "share.json"
    try:
        status = kube.get(f"/api/v1/nodes/{node.name}")["status"]
    except HostError as error:
        with suppress(OSError, ValueError, TypeError):
            share = Share(**json.loads(saved.read_bytes()))
            journal.log("warning", "pod", f"{error}; the kubelet's reservations are taken to be unchanged")
            return share
        raise
    share = share_of(status, named_by_kubelet(), read_topology())
    write_atomically(saved, json.dumps(asdict(share)).encode(), durable=False)
    return share


def _firecracker(release: Release) -> Path:
    def fill(folder: Path) -> None:
        fetched = releases.install_firecracker(release.version, folder, release.places, release.sha256)
        journal.log("info", "pod", f"installed {fetched.source}, verified by {fetched.checked_by}")

    return on_node.published("firecracker", release.version + (release.sha256 or "")[:12], fill)


def _prepare_probes() -> None:
    """Mount what BCC needs, in the container. A failure shows as the probes' reason in `status`."""
    for kind, folder in (("debugfs", "/sys/kernel/debug"), ("tracefs", "/sys/kernel/tracing")):
        if not os.path.ismount(folder):
            with suppress(HostError):
                run("mount", "--types", kind, kind, folder)
    if not (build := Path("/lib/modules", os.uname().release, "build")).exists():
        build.parent.mkdir(parents=True, exist_ok=True)
        build.symlink_to(_HEADERS)
