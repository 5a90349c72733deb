"""Servers in a sandbox with no network, reached through the daemon."""

import e2b
import pytest
import requests

from sandboxd import Client, InvalidRequest
from tests.support.fronts import point_clients_at, variables
from tests.support.ports import check_http, check_websocket, start_web_server


@pytest.fixture(scope="module")
def api(daemon):
    return variables(daemon)["SANDBOXD_URL"], variables(daemon)["SANDBOXD_TOKEN"]


@pytest.fixture(scope="module")
def served(api, client):
    with Client(*api) as over_tcp, over_tcp.create("python", ttl=3600) as box:
        start_web_server(box)
        yield box


@pytest.fixture
def sandbox(served, daemon, monkeypatch):
    point_clients_at(daemon, monkeypatch)
    return e2b.Sandbox.connect(served.id)


def test_a_url_carries_http_streams_and_websockets(served):
    check_http(served.url(8000))
    check_websocket(served.url(8000))
    closed = requests.get(served.url(8001))
    assert (closed.status_code, closed.json()["code"]) == (502, "port_closed")
    with pytest.raises(InvalidRequest, match="no port 0"):
        served.url(0)


def test_each_way_to_name_a_port(served, sandbox, api):
    url, token = api
    by_headers = {"E2b-Sandbox-Id": served.id, "E2b-Sandbox-Port": "8000"}
    ways = [
        (f"http://{sandbox.get_host(8000)}", {}),
        (f"{url}/v1/sandboxes/{served.id}/ports/8000", {"Authorization": f"Bearer {token}"}),
        (url, by_headers | {"X-Access-Token": sandbox._envd_access_token, "X-API-KEY": f"e2b_{token}"}),
        (url, by_headers | {"E2B-Traffic-Access-Token": sandbox.traffic_access_token}),
        (url, {"Host": f"8000-{served.id}.{sandbox.traffic_access_token}.example.com"}),
    ]
    for base, headers in ways:
        reply = requests.post(f"{base}/files?q", headers=headers | {"Sandboxd-Authorization": "Own 1"})
        assert (reply.json()["path"], reply.json()["headers"]["Authorization"]) == ("/files?q", "Own 1")
        assert token not in reply.text and sandbox._envd_access_token not in reply.text
    reply = requests.get(url, headers=ways[3][1] | {"Authorization": "Bearer own"})
    assert reply.json()["headers"]["Authorization"] == "Bearer own"


def test_a_token_opens_the_ports_of_its_sandbox_and_no_more(served, sandbox, api):
    url, token = api[0], sandbox.traffic_access_token
    other = "sb-" + "0" * 16
    for target, headers in [
        (served.url(8000).replace(token, "0" * 32), {}),
        (served.url(8000).replace(served.id, other), {}),
        (url, {"E2b-Sandbox-Id": served.id, "E2b-Sandbox-Port": "8000"}),
        (url, {"Host": f"8000-{served.id}.example.com"}),
        (f"{url}/v1/sandboxes/{served.id}/ports/8000/", {}),
        (f"{url}/v1/sandboxes/{served.id}", {"Authorization": f"Bearer {token}"}),
        (f"{url}/files?path=/etc/passwd", {"E2b-Sandbox-Id": served.id, "X-Access-Token": token}),
        (served.url(49983) + "/files?path=/etc/passwd", {}),
    ]:
        assert requests.get(target, headers=headers).status_code == 401, (target, headers)


def test_a_private_sandboxs_host_holds_no_token(sandbox):
    with e2b.Sandbox.create(network={"allow_public_traffic": False}, allow_internet_access=False) as private:
        for seen in (private, e2b.Sandbox.connect(private.sandbox_id)):
            url, header = (
                f"http://{seen.get_host(80)}",
                {"E2B-Traffic-Access-Token": seen.traffic_access_token},
            )
            assert requests.get(url).status_code == 401
            assert requests.get(url, headers=header).json()["code"] == "port_closed"


def test_the_end_of_a_sandbox_cuts_its_streams(served):
    url = served.url(8000)
    lines = requests.get(f"{url}/events", stream=True).iter_lines(1)
    assert next(lines) == b"first"
    served.destroy()
    with pytest.raises(requests.exceptions.ChunkedEncodingError):
        next(lines)
    reply = requests.get(url)
    assert (reply.status_code, reply.json()["code"]) == (502, "sandbox_not_found")
