"""etcd and Kubernetes' three servers, on this machine's loopback."""

import base64
import json
import os
import secrets
import subprocess
from contextlib import ExitStack, contextmanager

from tests.support.helm import helm
from tests.support.local import free_port
from tests.support.waiting import wait_for
from tools.devtools import conda

NODES = NODE, SECOND_NODE = "testhost", "second-testhost"
NAMESPACE = "rl"
PATIENCE = 900
_CONTROLLERS = "daemonset,job,garbagecollector,serviceaccount,root-ca-cert-publisher,nodelifecycle"


class ControlPlane:
    def __init__(self, folder):
        self.folder, self.port = folder, free_port()
        self.certificate, self.key = folder / "server.crt", folder / "server.key"
        self.tokens = {user: secrets.token_hex(16) for user in ("admin", *NODES)}
        self.env = {**os.environ, "KUBECONFIG": str(folder / "kubeconfig"), "HOME": str(folder)}

    def kubeconfig(self, user):
        trusted = base64.b64encode(self.certificate.read_bytes()).decode()
        cluster = {"server": f"https://127.0.0.1:{self.port}", "certificate-authority-data": trusted}
        context = {"cluster": "test", "user": user, "namespace": NAMESPACE}
        return json.dumps({
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": user, "user": {"token": self.tokens[user]}}],
            "contexts": [{"name": "test", "context": context}],
            "current-context": "test",
        })  # fmt: skip

    def kubectl(self, *arguments, stdin=None, check=True):
        argv = [conda.program("kubectl"), *arguments]
        done = subprocess.run(argv, input=stdin, env=self.env, capture_output=True, text=True)
        assert not (check and done.returncode), done.stderr
        return done.stdout

    def get(self, *what):
        return json.loads(self.kubectl("get", *what, "--output", "json"))

    def helm(self, *arguments, values=None):
        return helm(*arguments, "--namespace", NAMESPACE, values=values, env=self.env)

    def ready_pod(self, node, other_than=None):
        def find():
            for pod in self.get("pods", "--field-selector", f"spec.nodeName={node}")["items"]:
                for state in pod["status"].get("containerStatuses", []):
                    assert not state["restartCount"], state["lastState"]
                    if state["ready"] and pod["metadata"]["name"] != other_than:
                        return pod["metadata"]["name"]
            return None

        return wait_for(find, f"a ready pod on {node}", PATIENCE, step=3)

    def token(self, scope):
        return base64.b64decode(self.get("secret", "sandboxd-tokens")["data"][scope]).decode()


@contextmanager
def control_plane(folder):
    plane = ControlPlane(folder)
    subprocess.run(
        [
            *("openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-noenc"),
            *("-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"),
            *("-keyout", plane.key, "-out", plane.certificate),
        ],
        check=True,
        capture_output=True,
    )
    users = [f"{plane.tokens[node]},system:node:{node},{node},system:nodes\n" for node in NODES]
    (folder / "tokens").write_text("".join([f"{plane.tokens['admin']},admin,1,system:masters\n", *users]))
    (folder / "kubeconfig").write_text(plane.kubeconfig("admin"))
    clients, peers = (f"http://127.0.0.1:{free_port()}" for _ in range(2))

    with ExitStack() as stack:

        def start(name, **flags):
            argv = [
                conda.program(name),
                *(f"--{flag.replace('_', '-')}={value}" for flag, value in flags.items()),
            ]
            log = stack.enter_context((folder / f"{name}.log").open("w"))
            process = stack.enter_context(subprocess.Popen(argv, stdout=log, stderr=log))
            stack.callback(process.kill)
            return process

        start(
            "etcd",
            data_dir=folder / "etcd",
            listen_client_urls=clients,
            advertise_client_urls=clients,
            listen_peer_urls=peers,
            initial_advertise_peer_urls=peers,
            initial_cluster=f"default={peers}",
        )
        server = start(
            "kube-apiserver",
            etcd_servers=clients,
            bind_address="127.0.0.1",
            advertise_address="127.0.0.1",
            endpoint_reconciler_type="none",
            secure_port=plane.port,
            tls_cert_file=plane.certificate,
            tls_private_key_file=plane.key,
            token_auth_file=folder / "tokens",
            authorization_mode="Node,RBAC",
            service_account_issuer="https://127.0.0.1",
            service_account_key_file=plane.certificate,
            service_account_signing_key_file=plane.key,
            service_cluster_ip_range="10.96.0.0/24",
            allow_privileged="true",
        )

        def ready():
            assert server.poll() is None, (folder / "kube-apiserver.log").read_text()[-3000:]
            return plane.kubectl("get", "--raw", "/readyz", check=False) == "ok"

        wait_for(ready, "kube-apiserver", step=1)
        common = {"kubeconfig": folder / "kubeconfig", "secure_port": 0, "leader_elect": "false"}
        start("kube-scheduler", **common)
        start(
            "kube-controller-manager",
            **common,
            controllers=_CONTROLLERS,
            root_ca_file=plane.certificate,
            # An emulated node can be silent for long.
            node_monitor_grace_period="10m",
        )
        plane.kubectl("create", "namespace", NAMESPACE)
        yield plane
