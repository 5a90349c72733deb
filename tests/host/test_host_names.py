"""Host names in a policy, against a resolver and sites of the test's own, which all share one address."""

import subprocess
import sys
from pathlib import Path

import pytest
from e2b import Sandbox

from sandboxd import Recipe
from sandboxd.host.net.firewall import PROXY_UID
from sandboxd.model.units import MIB
from tests.support import images
from tests.support.fronts import point_clients_at
from tests.support.local import CHECKOUT
from tests.support.waiting import wait_for

pytestmark = pytest.mark.usefixtures("world")

VISITOR = ["python3", "-IS", "-c", Path(__file__).with_name("visitor.py").read_text()]
SHARED = "203.0.113.2"
NOT_IN_POLICY = "sandboxd: not in the policy"


class Visitor:
    def __init__(self, box, like=None):
        """`like` is the one that `box` has inherited."""
        self.command = box.command(like.command.id) if like else box.start(VISITOR, keep_stdin=True)
        self.visits = like.visits if like else 0

    def __call__(self, scheme, name, *, at=None, on="-"):
        self.command.write_stdin(f"{on} {scheme} {at or name} {name}\n")
        self.visits += 1
        text = b""
        for piece in self.command.output():
            if (text := text + piece.stdout).count(b"\n") == self.visits:
                return text.decode().splitlines()[-1]
        raise AssertionError(self.command.wait())


def log_of(box):
    return {(each.host, each.port, each.protocol): each.allowed for each in box.network_log().attempts}


def test_only_the_allowed_names_are_reached(testhost, client):
    with client.create("python", network=["name.test:443", "*.wild.test"]) as box:
        visit = Visitor(box)
        assert visit("https", "name.test", on="kept") == "name.test"
        assert visit("http", "a.b.wild.test", on="plain") == "a.b.wild.test"

        assert visit("https", "secret.test") == "unknown"
        assert visit("https", "secret.test", at=SHARED) == "closed"
        assert visit("http", "secret.test", at=SHARED) == NOT_IN_POLICY
        assert visit("http", "secret.test", on="plain") == "closed"
        assert visit("http", "name.test") == NOT_IN_POLICY, "another port"
        assert visit("https", SHARED) == "closed"
        assert visit("https", "name.test", at="203.0.113.77") == "name.test", "the proxy picks the address"
        box.exec(["bash", "-c", f"echo secret >/dev/udp/10.99.0.2/53; echo secret >/dev/udp/{SHARED}/443"])

        assert visit("https", "the-host.wild.test") == "unknown"
        assert visit("https", "the-host.wild.test", at=SHARED) == "closed"
        assert visit("https", "private.wild.test", at=SHARED) == "closed"
        assert visit("http", "private.wild.test") == "private.wild.test", "the operator has opened this port"

        box.set_network(["name.test:443"])
        assert visit("https", "name.test", on="kept") == "name.test"
        box.set_network(["other.test:443"])
        assert visit("https", "name.test", on="kept") == "closed"
        assert visit("https", "other.test") == "other.test"

        assert log_of(box).items() >= {
            ("name.test", None, "dns"): True,
            ("name.test", 443, "tls"): True,
            ("name.test", 80, "http"): False,
            ("a.b.wild.test", 80, "http"): True,
            ("secret.test", None, "dns"): False,
            ("secret.test", 443, "tls"): False,
            ("secret.test", 80, "http"): False,
            ("private.wild.test", 443, "tls"): False,
            (SHARED, 443, "tcp"): False,
            (SHARED, 443, "udp"): False,
        }.items()  # fmt: skip
    seen = testhost.run("cat /run/world.log /run/world-host.log")
    assert "served b'name.test'" in seen and "secret" not in seen and "served b'the-host" not in seen


@pytest.mark.long
def test_a_policy_holds_through_restarts(testhost, client):
    def kill_proxy():
        testhost.run(f"kill -KILL {int(testhost.run(f'pgrep -u {PROXY_UID}'))}")

    def holds():
        wait_for(lambda: visit("https", "name.test") == "name.test")
        return visit("https", "secret.test", at=SHARED) == "closed"

    with client.create("python", network=["name.test"]) as box:
        visit = Visitor(box)
        assert visit("https", "name.test", on="kept") == "name.test"
        testhost.crash()
        assert visit("https", "name.test", on="kept") == "name.test"
        assert log_of(box)["name.test", 443, "tls"]
        assert holds()

        kill_proxy()
        assert visit("https", "secret.test", at=SHARED) == "closed"
        assert holds()
        rows = [line.split()[:4] for line in testhost.sandboxctl("network-log", box.id).splitlines()]
        assert ["secret.test", "443", "tls", "no"] in rows

        assert visit("https", "name.test", on="last") == "name.test"
        box.set_network("none")
        assert box.exec(["/proc/self/exe", "--network", "up"]).ok
        assert [visit("https", "name.test", on=on, at=SHARED) for on in ("last", "-")] == ["closed"] * 2
    testhost.audit()
    testhost.crash()
    assert testhost.run(f"pgrep -u {PROXY_UID}", check=False) == "", "an upgrade replaces an idle proxy"


@pytest.mark.long
def test_a_policy_holds_through_a_fork_and_a_pause(client):
    def reach(visit):
        return [visit("https", name, at=SHARED) for name in ("name.test", "other.test")]

    with client.create("python", network=["name.test"]) as box:
        visit = Visitor(box)
        assert reach(visit) == ["name.test", "closed"]
        with box.fork(1) as (child,):
            assert log_of(child) == {}
            assert reach(Visitor(child, visit)) == ["name.test", "closed"]
        with box.fork(1, network=["other.test"]) as (child,):
            assert reach(Visitor(child, visit)) == ["closed", "other.test"]
        box.pause()
        box.resume()
        assert reach(visit) == ["name.test", "closed"]
        assert visit("http", "name.test") == "name.test"


@pytest.mark.long
def test_set_up_reaches_its_names(client):
    files = [images.entry("bin/busybox", images.BUSYBOX.read_bytes()), images.symlink("bin/sh", "busybox")]
    root = client.upload_root([images.tar(images.folder("bin"), images.folder("etc"), *files)])
    # This busybox is static, and so has no resolver but nslookup's own.
    fetch = f"busybox wget -q -O - --header 'Host: %s' http://{SHARED}/"
    setup = [f"busybox nslookup name.test && {fetch % 'name.test'} >/got && ! {fetch % 'other.test'}"]
    client.build_template(
        "by-name", Recipe(rootfs=root, setup=setup, setup_network=["name.test"], memory=128 * MIB, pool=0)
    )
    try:
        with client.create("by-name") as box:
            assert box.read("/got") == b"name.test"
            assert not box.exec(fetch % "name.test").ok
    finally:
        client.remove_template("by-name")


@pytest.mark.long
def test_e2b_takes_names(testhost, client, monkeypatch):
    point_clients_at(testhost, monkeypatch)

    def reach():
        visits = "".join(f"- https {name} {name}\n" for name in ("a.wild.test", "name.test"))
        sandbox.files.write("visits", visits)
        return sandbox.commands.run("python visitor.py <visits", timeout=120).stdout.split()

    with Sandbox.create(network={"allow_out": ["*.wild.test"], "deny_out": ["0.0.0.0/0"]}) as sandbox:
        sandbox.files.write("visitor.py", VISITOR[-1])
        assert reach() == ["a.wild.test", "unknown"]
        sandbox.update_network({"allow_out": ["name.test"], "deny_out": ["0.0.0.0/0"]})
        assert reach() == ["unknown", "name.test"]
        assert sandbox.get_info().network["allow_out"] == ["name.test"]


@pytest.mark.long
def test_the_example_episode(testhost):
    argv = [sys.executable, CHECKOUT / "examples/episode.py"]
    assert subprocess.check_output(argv, env=testhost.env, text=True).splitlines() == [
        "rollout 0: reward 1.0, refused []",
        "rollout 1: reward 0.0, refused ['upstream.invalid']",
        "rollout 2: reward 0.0, refused []",
    ]
