import asyncio
import shutil
import ssl
import sys

import pytest

from sandboxd import AsyncClient, Client, DaemonUnavailable, InvalidRequest, NodeLost, Unauthorized
from sandboxd.api.tls import Certificate
from sandboxd.errors import ConfigError
from tests.support.certificates import certificate
from tests.support.fleet import Fleet, Node
from tests.support.local import ADMIN_TOKEN, free_port
from tests.support.ports import check_websocket, start_web_server
from tests.support.waiting import wait_for

NAME = "peers.sandboxd.test"
# The daemon, with a file in place of DNS.
RESOLVING = """
import pathlib, sandboxd.cli.daemon, sandboxd.fleet.discovery
async def resolve(name):
    return pathlib.Path({!r}, name).read_text().split()
sandboxd.fleet.discovery.resolve = resolve
sandboxd.cli.daemon.main()
"""


def tls_keys(pair, ca):
    return f'api.tls_cert = "{pair[0]}"\napi.tls_key = "{pair[1]}"\napi.tls_ca = "{ca[0]}"\n'


def problems(node):
    with node.client() as client:
        return {it.url: it.problem for it in client.fleet_status().members if it.problem}


@pytest.fixture
def ca(tmp_path):
    return certificate(tmp_path, "ca")


async def test_clients_trust_the_ca_that_they_are_given(start_daemon, tmp_path, ca, monkeypatch):
    pair, other = certificate(tmp_path, "node", "IP:127.0.0.1", ca), certificate(tmp_path, "other")
    plain = start_daemon(tls_keys(pair, ca)).tcp_url
    url = plain.replace("http:", "https:")
    for where, said in ((url, r"not trusted.*SANDBOXD_CA"), (plain, "https://")):
        with pytest.raises(DaemonUnavailable, match=said):
            Client(where, ADMIN_TOKEN, retry_for=0).status()
        async with AsyncClient(where, ADMIN_TOKEN, retry_for=0) as client:
            with pytest.raises(DaemonUnavailable, match=said):
                await client.status()
    with pytest.raises(InvalidRequest, match="holds no certificate"):
        Client(url, ADMIN_TOKEN, ca=pair[1]).status()

    monkeypatch.setenv("SANDBOXD_CA", str(ca[0]))
    with Client(url, ADMIN_TOKEN) as client, client.create("python") as box:
        box.write("x", [bytes(1 << 20)] * 3)
        async with AsyncClient(url, ADMIN_TOKEN) as same:
            assert await (await same.get(box.id)).read("x") == bytes(3 << 20)
        start_web_server(box)
        trust = ssl.create_default_context(cafile=ca[0])
        await asyncio.to_thread(check_websocket, box.url(8000), ssl=trust)
        with box.forward(8000) as tunnel:
            await asyncio.to_thread(check_websocket, f"http://{tunnel.host}:{tunnel.port}")
    with pytest.raises(Unauthorized):
        Client(url, "wrong").upload_root([bytes(1 << 20)] * 20)

    def trusted_by(authority):
        try:
            return Client(url, ADMIN_TOKEN, ca=authority[0]).status()
        except DaemonUnavailable:
            return None

    for new, old in zip(certificate(tmp_path, "renewed", "IP:127.0.0.1", other), pair, strict=True):
        assert trusted_by(ca), "half of a renewal changes nothing"
        shutil.copy(new, old)
    wait_for(lambda: trusted_by(other), "the renewed certificate")


def test_a_bad_certificate_is_named(tmp_path, ca):
    for pair, said in (
        ((ca[0], certificate(tmp_path, "other")[1]), "not the certificate's"),
        ((ca[1], ca[0]), "not such files"),
        ((ca[0], tmp_path / "none"), "No such file"),
    ):
        with pytest.raises(ConfigError, match=said):
            Certificate(*pair)


@pytest.mark.long
def test_peers_are_what_dns_lists_and_the_ca_vouches_for(local_daemon, tmp_path, ca):
    records, port = tmp_path / NAME, free_port()
    good = certificate(tmp_path, "node", f"DNS:{NAME}", ca)
    foreign = certificate(tmp_path, "foreign", "DNS:another.test", ca)
    with Fleet(local_daemon, ()) as fleet:
        for index, (name, pair) in enumerate([("a", good), ("b", good), ("c", foreign), ("a", good)]):
            config = f'{tls_keys(pair, ca)}fleet.dns = "{NAME}"\nfleet.lost_after = "3s"\ndensity = 1'
            node = Node(name, f"127.0.0.{2 + index}", port, config, local_daemon.store / "images", "https")
            node.program = sys.executable, "-c", RESOLVING.format(str(tmp_path))
            fleet.nodes.append(fleet.enter_context(node))
        entry, joiner, impostor, namesake = fleet.nodes
        assert "cannot resolve" in problems(entry)[NAME]
        with entry.client() as client:
            assert entry.owns(client.create("python").id), "a fleet of one serves"

            records.write_text("127.0.0.2 127.0.0.3 127.0.0.4 127.0.0.5")
            box = client.create("python")
            assert joiner.owns(box.id) and box.exec(["true"]).ok
            wait_for(lambda: problems(entry).keys() == {impostor.tcp_url, namesake.tcp_url})
            assert "Hostname mismatch" in problems(entry)[impostor.tcp_url]
            assert "is taken" in problems(entry)[namesake.tcp_url]

            records.unlink()
            wait_for(lambda: NAME in problems(entry))
            assert box.exec(["true"]).ok, "the last answer stands"

            records.write_text("127.0.0.2")
            wait_for(lambda: entry.sees()["b"] != "up")
            with pytest.raises(NodeLost, match="DNS no longer lists it"):
                box.exec(["true"])
            records.write_text("127.0.0.2 127.0.0.3")
            wait_for(lambda: entry.sees()["b"] == "up")
            assert box.exec(["true"]).ok


@pytest.mark.long
def test_the_real_resolver_finds_this_node(start_daemon):
    daemon = start_daemon('fleet.dns = "localhost"\nfleet.node = "only"')
    with daemon.client() as client:
        (member,) = [it for it in client.fleet_status().members if it.name]
        assert (member.name, member.url, member.state) == ("only", daemon.tcp_url, "up")
