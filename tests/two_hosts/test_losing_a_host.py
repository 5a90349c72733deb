"""A fleet on Firecracker across both test hosts, from the deb and from the chart. One loses its power."""

import itertools
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import pytest

from sandboxd import Client, NodeLost
from sandboxd.model.ids import node_tag, tag_of
from tests.k8s.control_plane import NAMESPACE, NODES, PATIENCE, SECOND_NODE, control_plane
from tests.k8s.node import Node, chart_values
from tests.support.helm import CHART
from tests.support.waiting import wait_for
from tools.devtools import machine, ssh, up

pytestmark = [pytest.mark.host, pytest.mark.long, pytest.mark.timeout(3600)]

ADDRESSES = ("10.0.3.1", "10.0.3.2")
LOST_AFTER = "30s"
DROP_IN = "/etc/sandboxd/conf.d/90-fleet.toml"
WORKERS, ROLLOUTS_EACH_SIDE = 3, 8
STARTED = time.monotonic()


class Rollout(NamedTuple):
    sandbox: str
    began_after_the_cut: bool
    lost: bool


def say(what):
    print(f"{time.monotonic() - STARTED:5.0f} s  {what}", flush=True)


def run(host, script):
    return ssh.script(host, script, doing=f"run {script[:60]!r}")


def on_second(sandbox_id):
    return tag_of(sandbox_id) == node_tag(SECOND_NODE)


@contextmanager
def cabled_hosts(with_sandboxd):
    try:
        up.up({"release": machine.recorded().shape.release}, with_sandboxd, machine.SECOND)
        hosts = machine.recorded(), machine.recorded(machine.SECOND)
        for host, address in zip(hosts, ADDRESSES, strict=True):
            run(host, f"ip address replace {address}/24 dev eth1; ip link set eth1 up")
        yield hosts
    finally:
        up.down(machine.SECOND)
        run(machine.recorded(), "ip address flush dev eth1; ip link set eth1 down")


def roll_out_and_cut_the_power(client):
    """The second host goes in the middle of one of its rollouts, once both hosts have served some."""
    done, numbers = [], itertools.count()
    cutting, cut = threading.Lock(), threading.Event()

    def work():
        while sum(it.began_after_the_cut for it in done) < ROLLOUTS_EACH_SIDE:
            number, after, lost = next(numbers), cut.is_set(), False
            assert cut.is_set() or number < 20 * ROLLOUTS_EACH_SIDE, f"one host took them all: {done}"
            with client.create("python") as box:
                try:
                    box.write("n", str(number))
                    warmed_up = (
                        len(done) >= ROLLOUTS_EACH_SIDE and len({tag_of(it.sandbox) for it in done}) == 2
                    )
                    if warmed_up and on_second(box.id) and cutting.acquire(blocking=False):
                        up.down(machine.SECOND)
                        cut.set()
                        say("the second host has no power")
                    assert box.exec("echo $(($(cat n) * 7))", timeout=120).stdout == b"%d\n" % (number * 7)
                except NodeLost:
                    lost = True
            done.append(Rollout(box.id, after, lost))

    with ThreadPoolExecutor(WORKERS) as threads:
        for worker in [threads.submit(work) for _ in range(WORKERS)]:
            worker.result()
    return done


def use_both_and_lose_the_second(hosts, token):
    def states():
        return {member.name: member.state for member in client.fleet_status().members if member.name}

    def lease_on(host):
        with Client(host.url, token, local=True, retry_for=PATIENCE) as local:
            local.wait_for_template("python")
            assert local.status().backend == "firecracker"
            return client.get(local.create("python", ttl=3600).id)

    with Client(hosts[0].url, token, retry_for=PATIENCE) as client:
        wait_for(lambda: states() == dict.fromkeys(NODES, "up"), "both hosts", PATIENCE, step=2)
        near, far = map(lease_on, hosts)
        say("both hosts serve")
        assert (on_second(near.id), on_second(far.id)) == (False, True)
        assert {box.id for box in client.list()} == {near.id, far.id}
        for box in (near, far):
            box.write("name", box.id)
        far.checkpoint("far")
        with far.fork(1) as (child,), client.create(checkpoint="far") as copy:
            for box in (child, copy):
                assert on_second(box.id) and box.exec(["cat", "name"]).stdout.decode() == far.id
        say("a fork and a checkpoint have worked through the other host")

        done = roll_out_and_cut_the_power(client)
        lost = [it.sandbox for it in done if it.lost]
        there = sum(on_second(it.sandbox) for it in done)
        say(f"of {len(done)} rollouts, {there} were on the second host, and {len(lost)} were lost")
        assert 1 <= len(lost) <= WORKERS and all(map(on_second, lost))
        assert not any(on_second(it.sandbox) for it in done if it.began_after_the_cut)
        assert states()[SECOND_NODE] == "lost"
        with pytest.raises(NodeLost):
            far.exec(["true"])
        with pytest.raises(NodeLost):
            client.create(checkpoint="far")
        assert [box.id for box in client.list()] == [near.id]
        assert near.read("name").decode() == near.id
        near.destroy()


def test_from_the_deb(testhost):
    peers = json.dumps([f"http://{address}:{machine.API_PORT}" for address in ADDRESSES])
    with cabled_hosts(with_sandboxd=True) as hosts:
        try:
            for host, name in zip(hosts, NODES, strict=True):
                config = (
                    f'pool.size = 1\n[fleet]\nnode = "{name}"\npeers = {peers}\nlost_after = "{LOST_AFTER}"'
                )
                run(host, f"echo '{config}' >{DROP_IN}; systemctl restart sandboxd")
            use_both_and_lose_the_second(hosts, testhost.token)
            testhost.audit()
        finally:
            testhost.run(f"rm -f {DROP_IN}; systemctl restart sandboxd")


def test_from_the_chart(tmp_path):
    with ExitStack() as stack:
        hosts = stack.enter_context(cabled_hosts(with_sandboxd=False))
        plane = stack.enter_context(control_plane(tmp_path))
        values = stack.enter_context(chart_values(plane, *hosts))
        values["config"]["fleet"] = {"lost_after": LOST_AFTER}

        # In place of the cluster's DNS: a pod on its node's network gets the node's /etc/hosts.
        records = "".join(f"{it} sandboxd-peers.{NAMESPACE}.svc.cluster.local\n" for it in ADDRESSES)
        stack.callback(run, hosts[0], "sed -i /sandboxd-peers/d /etc/hosts")
        for host in hosts:
            run(host, f"printf '{records}' >>/etc/hosts")

        nodes = [Node(tmp_path, *each) for each in zip(hosts, NODES, ADDRESSES, strict=True)]
        with ThreadPoolExecutor() as threads:
            list(threads.map(stack.enter_context, [node.joined(plane) for node in nodes]))
        say("both nodes have joined")
        stack.callback(lambda: print(plane.kubectl("get", "events"), nodes[0].logs()))
        plane.helm("install", "sandboxd", CHART, values=values)
        for name in NODES:
            plane.ready_pod(name)
        say("both pods are ready")

        use_both_and_lose_the_second(hosts, plane.token("sandboxes"))

        plane.kubectl("delete", "node", SECOND_NODE)
        plane.helm("uninstall", "sandboxd", "--timeout", "15m")
        assert (
            run(hosts[0], "pgrep -a firecracker || true; find /var/lib/sandboxd -maxdepth 1 -name kubernetes")
            == ""
        )
        say("it is uninstalled")
