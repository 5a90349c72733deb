"""Each policy, against listeners of the test's own."""

import pytest

from sandboxd import InvalidRequest
from tests.support.docker import Docker
from tests.support.waiting import wait_for
from tests.support.world import CONFIG

PUBLIC, OTHER_PORT, OTHER_PUBLIC = "203.0.113.2/8001", "203.0.113.2/8002", "203.0.113.3/8001"
PRIVATE, OPENED_PRIVATE = "10.99.0.2/8001", "10.99.0.2/8002"
HOST, OPENED_HOST, DAEMON = "203.0.113.1/8001", "203.0.113.1/8002", "203.0.113.1/7070"
EVERYTHING = (PUBLIC, OTHER_PORT, OTHER_PUBLIC, PRIVATE, OPENED_PRIVATE, HOST, OPENED_HOST, DAEMON)

pytestmark = pytest.mark.usefixtures("world")


def reachable(box, targets=EVERYTHING):
    script = "for target; do { exec 3<>/dev/tcp/$target; } 2>/dev/null && echo $target; done; true"
    result = box.exec(["bash", "-c", script, "-", *targets], timeout=60)
    assert result.ok, result
    return set(result.stdout.decode().split())


def resolves(box):
    return box.exec(["getent", "ahostsv4", "name.test"], timeout=60).stdout.startswith(b"203.0.113.2 ")


def test_each_policy_in_one_lease(testhost, client):
    with client.create("python") as box:
        assert reachable(box) == set()

        box.set_network("internet")
        assert reachable(box) == {PUBLIC, OTHER_PORT, OTHER_PUBLIC, OPENED_PRIVATE, OPENED_HOST}
        assert resolves(box)
        kind = testhost.run(
            f"cat /sys/class/net/sbx{box.info.slot}/addr_assign_type /sys/class/net/sbx*/address"
        )
        assert kind.split()[:2] == ["3", "06:00:00:00:00:03"], "udev leaves alone an address that was set"
        for where in (f"nsenter -t {box.info.pid} -n", ""):
            assert "ip daddr 169.254.0.0/16 goto refuse" in testhost.run(
                f"{where} nft list chain inet sandboxd closed"
            )

        talk = (
            f"exec 3<>/dev/tcp/{OTHER_PUBLIC}; while read line; do echo $line >&3; head -1 <&3 || exit; done"
        )
        session = box.start(["bash", "-c", talk], keep_stdin=True)
        session.write_stdin("one\n")
        assert next(session.output()).stdout == b"one\n"

        box.set_network(["203.0.113.2:8001", "10.99.0.0/24"])
        assert reachable(box) == {PUBLIC, OPENED_PRIVATE}
        assert not resolves(box)
        session.write_stdin("two\n", close=True)
        assert session.wait().stdout == b"one\n", "the old policy's connection has ended"

        with pytest.raises(InvalidRequest, match=r"network\.open"):
            box.set_network(["10.99.0.2:8001"])
        assert box.refresh().network == ["203.0.113.2:8001", "10.99.0.0/24"]
        log = {(f"{each.host}/{each.port}", each.allowed): each.count for each in box.network_log().attempts}
        assert (log[PUBLIC, True], log[OTHER_PORT, True], log[OTHER_PORT, False]) == (2, 1, 1)
        assert (log[PRIVATE, False], log[DAEMON, False]) == (2, 2)

        box.set_network("none")
        # The guest is root, and may bring its interface up again by itself.
        assert box.exec(["/proc/self/exe", "--network", "up"]).ok
        assert reachable(box) == set()


def test_sources_cannot_be_spoofed_nor_other_sandboxes_reached(testhost, client):
    send = (
        "ip address add 198.18.0.77/32 dev eth0; ip route add 10.99.0.2 via 169.254.0.1 src 198.18.0.77;"
        "echo spoofed >/dev/udp/10.99.0.2/53; ip route delete 10.99.0.2; echo honest >/dev/udp/10.99.0.2/53"
    )
    with client.create_group("python", 2, network="internet") as (box, other):
        assert box.exec(["bash", "-ec", send]).ok
        log = wait_for(lambda: "honest" in (text := testhost.run("cat /run/world.log")) and text)
        assert "spoofed" not in log

        # A listener at the other sandbox's address. With both slots' own rules gone, the host's still hold.
        address = (
            testhost.run(f"nsenter -t {other.info.pid} -n ip -br address show uplink")
            .split()[2]
            .split("/")[0]
        )
        flush = f"nsenter -t {other.info.pid} -n nft flush ruleset"
        listen = f"nsenter -t {other.info.pid} -n busybox httpd -f -p 8001 >/dev/null 2>&1 & echo $!"
        pid = testhost.run(f"{flush}; {listen}")
        try:
            assert reachable(box, [f"{address}/8001", PUBLIC]) == {PUBLIC}
            testhost.run(f"nsenter -t {box.info.pid} -n nft flush chain inet sandboxd closed")
            assert reachable(box, [f"{address}/8001", PRIVATE, HOST, DAEMON, PUBLIC]) == {PUBLIC}
        finally:
            testhost.run(f"kill {pid}")


def test_a_reused_slot_keeps_nothing_of_the_last_policy(testhost, client):
    def state(box):
        look = "nft list ruleset; conntrack -L; ip -br address; ip neighbour; ip route"
        return testhost.run(f"nsenter -t {box.info.pid} -n sh -c '{look}' 2>/dev/null")

    with client.create("python") as first:
        bare = state(first)
        first.set_network("internet")
        assert reachable(first, [PUBLIC]) == {PUBLIC}
        assert all(word in state(first) for word in ("masquerade", "dport=8001", "uplink", "lladdr"))
    others = []
    try:
        while (box := client.create("python", timeout=0)).info.slot != first.info.slot:
            others.append(box)
        with box:
            assert state(box) == bare
            assert box.network_log().attempts == []
    finally:
        for other in others:
            other.destroy()


@pytest.mark.long
def test_a_container_has_the_operators_policy_or_none(testhost, client):
    def reaches(*options):
        docker("create", "--name", "net", *options, "python", "true")
        (box,) = client.list({"docker.name": "net"})
        with box:
            return reachable(box)

    with Docker(testhost.docker_host) as docker:
        assert reaches() == {PUBLIC, OTHER_PORT, OTHER_PUBLIC, OPENED_PRIVATE, OPENED_HOST}
        assert reaches("--network", "none") == set()


SERVICES = """
table ip services {
    chain rewrite {
        ip daddr 10.96.0.10 udp dport 53 dnat to 10.99.0.2
        ip daddr 10.96.0.11 tcp dport { 1000, 1001 } dnat to 10.99.0.2:8001
        ip daddr 203.0.113.3 dnat to 10.99.0.2
    }
    chain prerouting { type nat hook prerouting priority dstnat; jump rewrite; }
    chain output { type nat hook output priority -100; jump rewrite; }
}
"""


def test_a_resolver_and_an_opened_address_may_be_kubernetes_services(testhost, client):
    """Such an address is rewritten before the host's rules see it."""
    testhost.run("nft --file -", stdin=SERVICES)
    testhost.configure('network = { open = ["10.96.0.11:1000"], dns = ["10.96.0.10"] }')
    try:
        with client.create("python", network="internet") as box:
            assert resolves(box)
            targets = ["10.96.0.11/1000", "10.96.0.11/1001", PRIVATE, OTHER_PUBLIC]
            assert reachable(box, targets) == {"10.96.0.11/1000"}

            box.set_network(["name.test", "other-address.test"])
            assert resolves(box)
            ask = r"exec 3<>/dev/tcp/$0/80; printf 'GET / HTTP/1.0\r\nHost: %s\r\n\r\n' $0 >&3; tail -1 <&3"
            refused = box.exec(["bash", "-c", ask, "other-address.test"], timeout=60)
            assert b"took no connection" in refused.stdout, "a public address that leads to a private one"
    finally:
        testhost.run("nft delete table ip services")
        testhost.configure(CONFIG)
