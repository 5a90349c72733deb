"""The chart, from install to uninstall, with the test host as the node."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from sandboxd import Client
from sandboxd.model.units import parse_cpu_list
from sandboxd.pod.holds import HOLDS
from sandboxd.pod.node import UNIT
from sandboxd.pod.share import quantity
from tests.k8s.control_plane import NODE, PATIENCE
from tests.k8s.node import RESERVED_CPU, Node, chart_values
from tests.support.helm import CHART
from tests.support.waiting import wait_for
from tools.devtools import machine

pytestmark = [pytest.mark.host, pytest.mark.long]

STARTED = time.monotonic()


def say(what):
    print(f"{time.monotonic() - STARTED:5.0f} s  {what}", flush=True)


@pytest.fixture
def values(plane):
    with chart_values(plane, machine.recorded()) as values:
        yield values


@pytest.fixture
def node(plane):
    with Node(plane.folder, machine.recorded()).joined(plane) as node:
        say("the node has joined")
        yield node
        print(plane.kubectl("get", "events"), node.logs())


def test_a_pod_serves_is_replaced_under_a_live_sandbox_and_leaves_a_clean_node(plane, values, node, testhost):
    def held():
        return [plane.get("node", NODE)["metadata"]["annotations"].get(key) for key in HOLDS]

    plane.helm("install", "sandboxd", CHART, values=values)
    first = plane.ready_pod(NODE)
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
        plane.ready_pod(NODE, other_than=first)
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
