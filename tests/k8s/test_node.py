"""The chart, from install to uninstall, with the test host as the node."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from sandboxd import Client
from sandboxd.model.units import parse_cpu_list
from sandboxd.pod.holds import HOLDS
from sandboxd.pod.node import UNIT
from sandboxd.pod.share import quantity
from sandboxd.version import __version__
from tests.k8s.control_plane import NODE
from tests.k8s.node import RESERVED_CPU, Node
from tests.support.helm import CHART
from tests.support.local import CHECKOUT
from tests.support.releases import mirror, write_release
from tests.support.waiting import wait_for
from tools.devtools import image, machine, ssh

pytestmark = [pytest.mark.host, pytest.mark.long]

PATIENCE = 900
STARTED = time.monotonic()


def say(what):
    print(f"{time.monotonic() - STARTED:5.0f} s  {what}", flush=True)


@pytest.fixture
def values(plane, tmp_path):
    programs = {path.name: path.read_bytes() for path in image.firecracker()}
    _, sha256 = write_release(tmp_path / "mirror", "1.12.1", programs)
    with mirror(tmp_path / "mirror") as port, ssh.forwarded(machine.recorded(), port):
        yield {
            "firecracker": {"version": "1.12.1", "from": f"http://127.0.0.1:{port}", "sha256": sha256},
            # There is no kube-proxy.
            "env": {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "KUBERNETES_SERVICE_PORT": str(plane.port)},
            "resources": {"requests": {"cpu": "500m"}},
            "probeTimeoutSeconds": 60,
            "uninstallTimeout": "10m",
            "autoscalers": {"releaseAfter": "10m"},
            "config": {
                "pool": {"size": 1},
                "timeouts": {"boot": "10m", "restore": "2m", "guest": "2m"},
                "firecracker": {"extra_boot_args": "mitigations=off tsc=reliable init_on_alloc=0"},
            },
        }


@pytest.fixture
def node(plane):
    with Node(plane.folder).joined(plane, CHECKOUT / f"dist/sandboxd-{__version__}.oci.tar") as node:
        say("the node has the image")
        yield node
        print(plane.kubectl("get", "events"), node.logs())


def ready_pod(plane, other_than=None):
    def find():
        for pod in plane.get("pods")["items"]:
            for state in pod["status"].get("containerStatuses", []):
                assert not state["restartCount"], state["lastState"]
                if state["ready"] and pod["metadata"]["name"] != other_than:
                    return pod["metadata"]["name"]
        return None

    return wait_for(find, "a ready pod", PATIENCE, step=3)


def test_a_pod_serves_is_replaced_under_a_live_sandbox_and_leaves_a_clean_node(plane, values, node, testhost):
    def held():
        return [plane.get("node", NODE)["metadata"]["annotations"].get(key) for key in HOLDS]

    wait_for(lambda: plane.get("nodes")["items"], "the kubelet", PATIENCE, step=3)
    plane.kubectl("label", "node", NODE, "sandboxd/enabled=true")
    plane.helm("install", "sandboxd", CHART, values=values)
    first = ready_pod(plane)
    say("the pod is ready")
    assert held() == [None, None]

    with (
        Client(testhost.url, plane.token("sandboxes"), retry_for=PATIENCE) as client,
        ThreadPoolExecutor() as pool,
    ):
        client.wait_for_template("python")
        wait_for(lambda: client.status().probes.state != "starting", "the probes", PATIENCE, step=2)
        status = client.status()
        assert (status.backend, status.probes.state, status.unenforced) == ("firecracker", "on", [])
        box = client.create("python", ttl=3600, network="internet")
        result = box.exec(["python3", "-c", "print(6 * 7)"])
        say(f"a sandbox has run, with the timing {result.timing}")
        assert result.stdout == b"42\n"
        assert all(result.timing[cause] > 0 for cause in ("guest", "kvm_exit"))

        allowed, cgroup, limit, mounts, tables = node.run(f"""
            grep Cpus_allowed_list /proc/{box.info.pid}/status | cut -f 2
            cat /proc/{box.info.pid}/cgroup
            systemctl show -P MemoryMax {UNIT}
            wc -l </proc/$(systemctl show -P MainPID {UNIT})/mounts
            nft list tables | grep -c sandboxd
        """).split()
        assert RESERVED_CPU not in parse_cpu_list(allowed) and f"/{UNIT}/" in cgroup
        assert int(limit) < quantity(plane.get("node", NODE)["status"]["allocatable"]["memory"])
        assert int(mounts) < 10 and tables == "1"
        wait_for(lambda: held() == ["true", "true"], "the autoscalers' annotations", step=2)

        call = pool.submit(
            box.exec, "echo run >>count; until test -e go; do sleep 1; done; cat count", timeout=3000
        )
        wait_for(lambda: box.exec("test -e count").ok)
        values["config"]["density"] = 5
        plane.helm("upgrade", "sandboxd", CHART, values=values)
        ready_pod(plane, other_than=first)
        say("the pod is replaced")
        assert client.status().started_at > status.started_at and client.status().density == 5
        assert client.get(box.id).info.pid == box.info.pid
        box.write("go", b"")
        assert call.result().stdout == b"run\n"
        with client.create("python") as fresh:
            assert fresh.exec(["true"]).ok
        assert held() == ["true", "true"]

    plane.helm("uninstall", "sandboxd", "--timeout", "15m")
    wait_for(lambda: not plane.get("pods")["items"], "the pods' end", PATIENCE, step=3)
    say("it is uninstalled")
    left = node.run("""
        set +e
        for name in firecracker jailer sandboxd; do pgrep -a $name; done
        ls -d /var/lib/sandboxd/kubernetes /run/sandboxd-pod /sys/fs/cgroup/sandboxd.slice 2>/dev/null
        nft list tables | grep sandboxd
        ip -o link show type veth
    """)
    assert left == "" and held() == [None, None]
