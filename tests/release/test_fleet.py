"""The release's daemon and today's in one fleet, as in a rolling upgrade, and the routes that both serve."""

import json
import re

import e2b
import pytest

from tests.release.release import ReleaseDaemon, call, output_of, release, send
from tests.release.surface import Surface
from tests.support.fleet import tiny_root
from tests.support.fronts import point_clients_at, variables
from tests.support.images import Image, write_layout
from tests.support.local import LocalDaemon
from tests.support.waiting import wait_for

UNDOCUMENTED_ROUTES = """
import json, sandboxd.api.app
from sandboxd.api.e2b import branching, calls, commands, files, filesystem, sandboxes, templates
from sandboxd.api.peer import PEER_ROUTES
print(json.dumps([*(it[:2] for it in calls.ROUTES), *((it.method, it.path) for it in PEER_ROUTES)]))
"""


@pytest.fixture(scope="module")
def hosts(local_daemon):
    hosts = {"old": ReleaseDaemon(), "new": LocalDaemon()}
    peers = json.dumps([host.tcp_url for host in hosts.values()])
    for name, host in hosts.items():
        host.write_drop_in(f'pool.size = 1\nfleet.node = "{name}"\nfleet.peers = {peers}')
    # The copy spares today's daemon a build.
    hosts["new"].store.mkdir()
    output_of("cp", "-al", local_daemon.store / "images", hosts["new"].store)
    with hosts["old"] as old, hosts["new"] as new:
        for host in (old, new):
            wait_for(lambda host=host: states(host) == {"old": "up", "new": "up"}, "the peers")
        yield hosts


def states(host):
    return {it["name"]: it["state"] for it in call(host, "GET", "/v1/fleet/status")["members"]}


def test_the_client_of_the_release_reads_the_fleet(hosts):
    code = "import sandboxd; c = sandboxd.Client(); print(len(c.fleet_status().members), len(c.fleet_why()))"
    assert output_of(*release().python, "-c", code, env=hosts["new"].env) == "2 2\n"


def test_every_documented_route_takes_and_gives_what_it_did(hosts):
    then, now = Surface(), Surface()
    then.add_openapi(call(hosts["old"], "GET", "/openapi.json"))
    now.add_openapi(call(hosts["new"], "GET", "/openapi.json"))
    assert {"takes stdin", "answers 200 with exit_code"} <= set(then.offers["POST /v1/sandboxes/{}/exec"])
    breaks = then.breaks_in(now)
    assert not breaks, "\n".join(breaks)


def serves(host, headers, method, template):
    """Whether it answers otherwise than for an unknown route. The body is broken, so that nothing is made."""

    def answer(path):
        reply = send(host, method, path, headers, data="[")
        return reply.status_code, reply.text.replace(path, "")

    path = re.sub(r"{\w+}", "none", template)
    known, unknown = answer(path), answer(f"{path}/no/such/route")
    return known != unknown and known[0] != 405


def test_the_routes_of_e2b_of_run_code_and_of_peers_are_served(hosts):
    routes = [*json.loads(output_of(*release().python, "-c", UNDOCUMENTED_ROUTES)), ["POST", "/run_code"]]
    made_up = [["POST", "/sandboxes/{id}/x"], ["POST", "/process.Process/X"], ["PUT", "/v1/peer/report"]]
    for host in hosts.values():
        with host.client(local=True) as client, client.create() as box:
            token = call(host, "POST", f"/sandboxes/{box.id}/connect", {"timeout": 600})["envdAccessToken"]
            headers = {"E2b-Sandbox-Id": box.id, "X-Access-Token": token}
            assert [route for route in routes + made_up if not serves(host, headers, *route)] == made_up


def test_every_metric_keeps_its_name_type_and_labels(hosts):
    def metrics(host):
        with host.client(local=True) as client:
            assert client.run("true").ok
        text = send(host, "GET", "/metrics").text
        labelled = re.findall(r"(?m)^(\w+){(.*)}", text)
        labels = {(name, label) for name, pairs in labelled for label in re.findall(r'(\w+)="[^"]*"', pairs)}
        return labels | set(re.findall(r"(?m)^# TYPE (\w+) (\w+)", text))

    then = metrics(hosts["old"])
    assert {("sandboxd_leased", "gauge"), ("sandboxd_operations_total", "outcome")} <= then
    assert then - metrics(hosts["new"]) == set()


@pytest.mark.parametrize(("entry", "other"), [("old", "new"), ("new", "old")])
def test_a_drained_host_is_served_by_the_other(hosts, entry, other, monkeypatch):
    host = hosts[entry]
    point_clients_at(host, monkeypatch)
    run_code = variables(host)["SANDBOX_FUSION_URL"].removeprefix(host.tcp_url)
    call(host, "PUT", "/v1/admin/drain")
    try:
        # Until the other's next report, it may itself seem drained.
        created = wait_for(lambda: send(host, "POST", "/v1/sandboxes", json={"labels": {"via": entry}}))
        sandbox = created.json()["id"]
        with hosts[other].client(local=True) as client:
            assert [box.id for box in client.list()] == [sandbox]
        assert call(host, "POST", f"/v1/sandboxes/{sandbox}/exec", {"command": "exit 3"})["exit_code"] == 3
        assert e2b.Sandbox.connect(sandbox).commands.run("echo hi", user="root").stdout == "hi\n"
        assert call(host, "DELETE", f"/v1/sandboxes?label=via={entry}")["ids"] == [sandbox]

        program = {"language": "python", "code": "print(6 * 7)", "memory_limit_MB": 128}
        assert call(host, "POST", run_code, program)["run_result"]["stdout"] == "42\n"
        assert call(host, "POST", "/v1/run", {"command": "exit 3"})["exit_code"] == 3
    finally:
        call(host, "DELETE", "/v1/admin/drain")


@pytest.mark.parametrize(("entry", "other"), [("old", "new"), ("new", "old")])
def test_a_template_made_on_one_is_built_on_the_other(hosts, entry, other):
    digest = call(hosts[entry], "POST", "/v1/roots", data=tiny_root(entry.encode())[0])["digest"]
    call(hosts[entry], "PUT", f"/v1/templates/{entry}", {"rootfs": digest, "pool": 0})
    with hosts[other].client(local=True) as client:
        wait_for(lambda: entry in [it.name for it in client.templates()], "the recipe")
        with client.create(entry) as box:
            assert box.read("/word") == entry.encode()


def test_a_create_with_a_size_goes_to_a_host_that_knows_sizes(hosts):
    with hosts["new"].client() as client, hosts["new"].client(local=True) as here:
        for number in range(6):
            with client.create("python", memory=128 << 20, group=str(number)) as box:
                assert here.get(box.id).info.memory == 128 << 20


@pytest.mark.parametrize("entry", ["old", "new"])
def test_an_image_that_todays_client_uploads_is_built_on_both(hosts, entry, tmp_path):
    with hosts[entry].client() as client:
        image = client.upload_image(write_layout(tmp_path, v1=Image(tiny_root(entry.encode()))))
    call(
        hosts[entry], "POST", "/v1/templates", {"templates": {f"image-{entry}": {"image": image, "pool": 0}}}
    )
    for host in hosts.values():
        wait_for((host.store / f"recipes/image-{entry}.json").exists, "the recipe")
        with host.client(local=True) as client, client.create(f"image-{entry}") as box:
            assert box.read("/word") == entry.encode()


@pytest.mark.parametrize(("issuer", "other"), [("old", "new"), ("new", "old")])
def test_an_upload_link_of_e2b_works_through_the_other(hosts, issuer, other):
    link = call(hosts[issuer], "GET", "/templates/python/files/hash")["url"]
    assert (
        send(hosts[other], "PUT", link.removeprefix(hosts[issuer].tcp_url), data=b"files").status_code == 200
    )
