"""The chart and the pod's calls against a real API server and controllers. The nodes here have no kubelet."""

import json

import pytest

from sandboxd.errors import HostError
from sandboxd.pod.holds import HOLDS, Holds
from sandboxd.pod.kube import Kube
from sandboxd.pod.uninstall import clean_every_node
from tests.k8s.control_plane import NAMESPACE
from tests.support.helm import CHART
from tests.support.waiting import wait_for

pytestmark = pytest.mark.long


def as_account(plane, name, monkeypatch):
    (folder := plane.folder / name).mkdir()
    (folder / "token").write_text(plane.kubectl("create", "token", name))
    (folder / "namespace").write_text(NAMESPACE)
    (folder / "ca.crt").write_bytes(plane.certificate.read_bytes())
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(plane.port))
    return Kube(folder)


def add_node(plane, name, **labels):
    room = {"cpu": "8", "memory": "32Gi", "pods": "10"}
    node = {
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {
            "name": name,
            "labels": {"kubernetes.io/os": "linux", "kubernetes.io/arch": "amd64", **labels},
        },
        "spec": {"taints": [{"key": "sandboxd/dedicated", "effect": "NoSchedule"}]},
        "status": {"capacity": room, "conditions": [{"type": "Ready", "status": "True"}]},
    }
    plane.kubectl("create", "--filename", "-", stdin=json.dumps(node))


def test_the_chart_installs_and_its_accounts_may_do_their_work_and_no_more(plane, monkeypatch):
    add_node(plane, "metal", **{"sandboxd/enabled": "true"})
    add_node(plane, "other")
    plane.helm("install", "sandboxd", CHART, values={"tls": {"secretName": "tls"}, "registrySecret": "auth"})

    def placed():
        return [node for pod in plane.get("pods")["items"] if (node := pod["spec"].get("nodeName"))]

    assert wait_for(placed, step=1) == ["metal"]
    token = plane.token("admin")
    plane.helm("upgrade", "sandboxd", CHART, values={"config": {"density": 7}})
    assert plane.token("admin") == token

    def annotations():
        return plane.get("node", "metal")["metadata"].get("annotations", {})

    plane.kubectl("annotate", "node", "metal", f"{HOLDS[1]}=true")
    kube = as_account(plane, "sandboxd", monkeypatch)
    holds = Holds(kube, "metal", linger=60, now=0)
    holds.observe(leased=0, creates=1, now=1)
    holds.observe(leased=0, creates=1, now=60)
    assert all(annotations()[key] == "true" for key in HOLDS)
    holds.observe(leased=0, creates=1, now=61)
    assert annotations() == {HOLDS[1]: "true"}, "the operator's own stays"
    with pytest.raises(HostError, match="forbidden"):
        kube.get(f"/api/v1/namespaces/{NAMESPACE}/secrets")

    plane.kubectl("create", "--filename", "-", stdin=plane.helm("get", "hooks", "sandboxd"))
    with pytest.raises(HostError, match="not every node was cleaned"):
        clean_every_node(as_account(plane, "sandboxd-uninstall", monkeypatch), "sandboxd", timeout=2)
    (cleaner,) = plane.get("daemonset", "sandboxd")["spec"]["template"]["spec"]["containers"]
    assert cleaner["args"] == ["clean"] and cleaner["volumeMounts"] and "livenessProbe" not in cleaner
