"""The test host as a node: containerd and the kubelet, as transient units. Nothing is sent twice."""

import json
import subprocess
import tarfile
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

from sandboxd.host.install.versions import firecracker_version
from sandboxd.version import __version__
from tests.k8s.control_plane import NODE, PATIENCE
from tests.support.local import CHECKOUT
from tests.support.releases import mirror, write_release
from tests.support.waiting import wait_for
from tools.devtools import conda, container, deb, install, machine, ssh
from tools.devtools.cache import digest
from tools.devtools.debian import recipe_output
from tools.devtools.image import firecracker

IMAGE = CHECKOUT / f"dist/sandboxd-{__version__}.oci.tar"
HOME = "/opt/k8s"
PAUSE = "localhost/pause:1"
RESERVED_CPU = 0
CTR = f"{HOME}/bin/ctr --namespace k8s.io"
# The kubelet sets these.
_SYSCTLS = "vm.overcommit_memory vm.panic_on_oom kernel.panic kernel.panic_on_oops"

_CONTAINERD = f"""
version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{PAUSE}"
[plugins."io.containerd.grpc.v1.cri".cni]
conf_dir = "{HOME}/cni"
[plugins."io.containerd.grpc.v1.cri".containerd]
snapshotter = "overlayfs"
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc.options]
SystemdCgroup = true
[timeouts]
"io.containerd.timeout.shim.cleanup" = "60s"
"io.containerd.timeout.shim.load" = "60s"
"io.containerd.timeout.task.state" = "60s"
"""
# Every pod is on the host's network, but a node without any other is not ready.
_CNI = {"cniVersion": "0.3.1", "name": "none", "plugins": [{"type": "loopback"}]}
_KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
    "cgroupDriver": "systemd",
    "reservedSystemCPUs": str(RESERVED_CPU),
    "kubeReserved": {"memory": "1Gi"},
    "evictionHard": {"memory.available": "100Mi"},
    "enableServer": False,
    "healthzPort": 0,
    "authentication": {"webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"},
    "tlsCertFile": f"{HOME}/server.crt",
    "tlsPrivateKeyFile": f"{HOME}/server.key",
    "resolvConf": "/dev/null",
    "makeIPTablesUtilChains": False,
    "localStorageCapacityIsolation": False,
    "runtimeRequestTimeout": "15m",
}


def programs():
    folder = recipe_output("containerd", "containerd") / "bin"
    return [*sorted(folder.iterdir()), conda.program("kubelet")]


def write_pause_image(target):
    with tempfile.TemporaryDirectory() as scratch:
        busybox = next(path for path in programs() if path.name == "busybox")
        container.write_layer(deb.Package("pause", copied={"bin/busybox": busybox}), Path(scratch))
        sleep = ["/bin/busybox", "sleep", "2147483647"]
        container.write_image(target, PAUSE, [container.read_layer(Path(scratch))], sleep)


@contextmanager
def chart_values(plane, *hosts):
    """For emulated nodes. Meanwhile they reach a mirror that has the test host's Firecracker."""
    binaries = {path.name: path for path in firecracker()}
    version = firecracker_version(binaries["firecracker"], "the test host's Firecracker")
    contents = {name: path.read_bytes() for name, path in binaries.items()}
    _, sha256 = write_release(plane.folder / "mirror", version, contents)
    with mirror(plane.folder / "mirror") as port, ExitStack() as forwards:
        for host in hosts:
            forwards.enter_context(ssh.forwarded(host, port))
        yield {
            "firecracker": {"version": version, "from": f"http://127.0.0.1:{port}", "sha256": sha256},
            # There is no kube-proxy.
            "env": {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "KUBERNETES_SERVICE_PORT": str(plane.port)},
            "resources": {"requests": {"cpu": "500m"}},
            "probeTimeoutSeconds": 60,
            "uninstallTimeout": "10m",
            "autoscalers": {"releaseAfter": "10m"},
            "config": {
                "pool": {"size": 1},
                "timeouts": {"boot": "10m", "restore": "2m", "guest": "2m"},
                "firecracker": {"extra_boot_args": install.GUEST_BOOT_ARGS},
            },
        }


class Node:
    def __init__(self, scratch, host, name=NODE, address="10.0.2.15"):
        self._scratch, self._machine = scratch / name, host
        self.name, self._address = name, address
        self._scratch.mkdir()

    def run(self, script, **stdin):
        return ssh.script(self._machine, script, doing=f"run {script.strip()[:60]!r}", **stdin)

    def _send_programs(self):
        key = digest(*(str(path) for path in programs()))
        if key not in self.run(f"cat {HOME}/key || true"):
            places = [word for path in programs() for word in ("-C", path.parent, path.name)]
            archive = self._scratch / "programs.tar.zst"
            subprocess.run(["tar", "--create", "--zstd", "--file", archive, *places], check=True)
            self.run(
                f"mkdir -p {HOME}/bin; tar -x --zstd -C {HOME}/bin; echo {key} >{HOME}/key", stdin=archive
            )

    def _start(self, name, arguments, *properties):
        options = " ".join(f"--property={line}" for line in (*properties, "Restart=always", "RestartSec=5"))
        path = f"--setenv=PATH={HOME}/bin:/usr/sbin:/usr/bin"
        self.run(f"systemd-run --collect --unit={name} {path} {options} {HOME}/bin/{name} {arguments}")

    def load(self, image):
        """Without the layers that containerd has."""
        held = self.run(f"{CTR} content ls --quiet").replace("sha256:", "blobs/sha256/").split()
        with tarfile.open(image) as whole, tarfile.open(part := self._scratch / "part.tar", "w") as rest:
            for member in whole:
                if member.name not in held:
                    rest.addfile(member, whole.extractfile(member))
        self.run(f"{CTR} images import -", stdin=part)

    def logs(self):
        return self.run(
            "journalctl --no-pager --lines=30 -u kubelet -u containerd -u 'sandboxd-pod*' | cut -c-400;"
            "tail -n 30 /var/log/pods/*/*/*.log || true"
        )

    def _leave(self):
        self.run(f"""
            systemctl stop kubelet kubepods.slice sandboxd-pod-holder 2>/dev/null || true
            if systemctl is-active --quiet containerd; then
                {CTR} tasks ls --quiet | xargs -r {CTR} tasks delete --force || true
                {CTR} containers ls --quiet | xargs -r {CTR} containers delete || true
                systemctl stop containerd
            fi
            findmnt -lno TARGET | grep -E '^/(var/lib/kubelet|run/containerd)' | xargs -r umount -l
            rm -rf /var/lib/kubelet /var/log/pods /var/log/containers /run/containerd /run/sandboxd-pod
            rm -rf /var/lib/sandboxd/kubernetes
            if test -e {HOME}/sysctls; then sysctl --quiet --load {HOME}/sysctls; fi
        """)

    def _write(self, files):
        writes = "".join(f"cat >{HOME}/{name} <<'END'\n{text}\nEND\n" for name, text in files.items())
        self.run(f"mkdir -p {HOME}/cni\n{writes}")

    def start_containerd(self):
        self._send_programs()
        self._write({"containerd.toml": _CONTAINERD, "cni/none.conflist": json.dumps(_CNI)})
        self.run(f"modprobe overlay; sysctl {_SYSCTLS} >{HOME}/sysctls")
        # containerd copies it into every pod.
        self.run("test -e /etc/resolv.conf || { rm -f /etc/resolv.conf; touch /etc/resolv.conf; }")
        properties = ("Type=notify", "Delegate=yes", "TimeoutStartSec=300")
        self._start("containerd", f"--config {HOME}/containerd.toml", *properties)
        write_pause_image(pause := self._scratch / "pause.tar")
        self.load(pause)
        self.load(IMAGE)

    @contextmanager
    def joined(self, plane):
        """Meanwhile it is a node with the chart's label, and the package's daemon is stopped."""
        self._leave()
        packaged = "loaded" in self.run("systemctl show -P LoadState sandboxd").split()
        if packaged:
            self.run("systemctl stop sandboxd")
        try:
            self.start_containerd()
            self._write(
                {
                    "kubelet.json": json.dumps(_KUBELET),
                    "kubeconfig": plane.kubeconfig(self.name),
                    "server.crt": plane.certificate.read_text(),
                    "server.key": plane.key.read_text(),
                }
            )
            with ssh.forwarded(self._machine, plane.port):
                flags = f"--config {HOME}/kubelet.json --kubeconfig {HOME}/kubeconfig"
                self._start("kubelet", f"{flags} --hostname-override {self.name} --node-ip {self._address}")
                label = ("label", "node", self.name, "sandboxd/enabled=true")
                wait_for(lambda: plane.kubectl(*label, check=False), "the kubelet", PATIENCE, step=3)
                yield self
        finally:
            if machine.recorded(self._machine.folder):  # or a test has cut its power
                self._leave()
                if packaged:
                    self.run("systemctl start sandboxd")
