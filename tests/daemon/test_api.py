"""The HTTP API as a caller without our client meets it."""

import http.client
import json
import re
import socket

import pytest
from openapi_spec_validator import validate

from sandboxd import Client, Conflict, Forbidden, HostOverloaded, InvalidRequest, LimitExceeded, Unauthorized
from tests.support.local import ADMIN_TOKEN, SANDBOXES_TOKEN
from tests.support.waiting import wait_for


def connect(daemon):
    return http.client.HTTPConnection(daemon.tcp_url.removeprefix("http://"))


def ask(daemon, method, path, body=None, token=ADMIN_TOKEN, **headers):
    connection = connect(daemon)
    data = json.dumps(body) if isinstance(body, dict) else body
    connection.request(
        method, path, data, {**({"Authorization": f"Bearer {token}"} if token else {}), **headers}
    )
    with connection.getresponse() as response:
        text = response.read()
        connection.close()
        return response.status, json.loads(text) if text.startswith(b"{") else text


def test_the_description_is_valid_and_every_route_but_health_needs_a_token(local_daemon):
    description = ask(local_daemon, "GET", "/openapi.json")[1]
    validate(description)
    routes = [
        (method, re.sub(r"{\w+}", "x", path)) for path, of in description["paths"].items() for method in of
    ]
    assert len(routes) > 30
    for token in (None, "wrong-token-of-some-length"):
        let_in = [
            path for method, path in routes if ask(local_daemon, method.upper(), path, token=token)[0] != 401
        ]
        assert let_in == ["/healthz", "/readyz"]


def test_a_draining_host_is_healthy_and_serves_its_leases_but_is_not_ready(local_daemon):
    def answers():
        return [ask(local_daemon, "GET", path, token=None)[0] for path in ("/healthz", "/readyz")]

    with local_daemon.client() as client, client.create("python") as box:
        assert answers() == [200, 200]
        ask(local_daemon, "PUT", "/v1/admin/drain")
        try:
            assert answers() == [200, 503] and box.exec("true").ok
        finally:
            ask(local_daemon, "DELETE", "/v1/admin/drain")
        assert answers() == [200, 200]


def test_scopes(local_daemon):
    with Client(local_daemon.tcp_url, SANDBOXES_TOKEN) as client:
        client.create("python").destroy()
        with pytest.raises(Forbidden):
            client.reload()
    with Client(local_daemon.tcp_url, "é".encode().hex() * 8) as client, pytest.raises(Unauthorized):
        client.status()


@pytest.mark.parametrize(
    ("method", "path", "body", "status", "cause"),
    [
        ("POST", "/v1/sandboxes", b"{", 400, "truncated"),
        ("POST", "/v1/sandboxes", {"tll": 5}, 400, "tll"),
        ("POST", "/v1/sandboxes", {"ttl": -1}, 400, "ttl"),
        ("POST", "/v1/sandboxes", {"labels": {str(n): "" for n in range(65)}}, 400, "labels"),
        ("POST", "/v1/sandboxes", {"network": "internet"}, 400, "bubblewrap backend has no network"),
        ("DELETE", "/v1/sandboxes", None, 400, "no label"),
        ("DELETE", "/v1/sandboxes?label=a=b&lable=c=d", None, 400, "lable"),
        ("GET", "/v1/sandboxes/%ff%0a", None, 404, "gone"),
        ("GET", "/v1/nothing", None, 404, "no route"),
    ],
)
def test_bad_requests_name_their_cause(local_daemon, method, path, body, status, cause):
    answer = ask(local_daemon, method, path, body)
    assert answer[0] == status and cause in answer[1]["message"]


def test_an_oversized_request_is_refused_unread(local_daemon):
    status, error = ask(local_daemon, "POST", "/v1/sandboxes", **{"Content-Length": str(1 << 30)})
    assert (status, error["code"]) == (413, "limit_exceeded")


def test_an_idempotency_key_gives_the_same_sandbox(local_daemon):
    body = {"idempotency_key": "k1", "labels": {"test": "key"}}
    first, second = (ask(local_daemon, "POST", "/v1/sandboxes", body)[1]["id"] for _ in range(2))
    assert first == second
    assert ask(local_daemon, "POST", "/v1/sandboxes", {"idempotency_key": "k1"})[0] == 409
    assert ask(local_daemon, "POST", "/v1/groups", {**body, "count": 2})[0] == 409
    group = {"idempotency_key": "k2", "count": 2}
    one, other = (box["id"] for box in ask(local_daemon, "POST", "/v1/groups", group)[1]["sandboxes"])
    ask(local_daemon, "DELETE", f"/v1/sandboxes/{one}")
    assert ask(local_daemon, "POST", "/v1/groups", group)[0] == 409
    assert ask(local_daemon, "GET", f"/v1/sandboxes/{other}")[0] == 200
    ask(local_daemon, "DELETE", f"/v1/sandboxes/{other}")
    assert ask(local_daemon, "DELETE", "/v1/sandboxes?label=test=key")[1] == {"ids": [first]}


def test_hanging_up_kills_a_command_that_has_no_id(local_daemon):
    with local_daemon.client() as client, client.create("python") as box:
        connection = connect(local_daemon)
        body = json.dumps({"command": ["sleep", "7005"]})
        connection.request(
            "POST", f"/v1/sandboxes/{box.id}/exec", body, {"Authorization": f"Bearer {ADMIN_TOKEN}"}
        )
        wait_for(lambda: box.exec(["pgrep", "sleep"]).ok)
        connection.close()
        wait_for(lambda: not box.exec(["pgrep", "sleep"]).ok)
        with pytest.raises(InvalidRequest, match="cannot fork"):
            box.fork()


def test_stated_limits(start_daemon):
    daemon = start_daemon("density = 1\nlimits = { commands = 2, connections = 8, queue = 0 }")
    with daemon.client() as client, client.create("python") as box:
        with pytest.raises(HostOverloaded, match=r"limits\.queue"):
            client.create("python")
        sleepers = [box.start(["sleep", "600"]) for _ in range(2)]
        with pytest.raises(LimitExceeded, match=r"limits\.commands"):
            box.exec(["true"])
        sleepers[0].kill()
        sleepers[0].wait()
        assert box.exec(["true"]).ok

        host, port = daemon.tcp_url.removeprefix("http://").split(":")
        idle = [socket.create_connection((host, port)) for _ in range(8)]
        wait_for(lambda: ask(daemon, "GET", "/healthz")[0] == 503)
        assert client.status().leased == 1, "the local socket has a count of its own"
        for connection in idle:
            connection.close()
        wait_for(lambda: ask(daemon, "GET", "/healthz")[0] == 200)


def test_overrides_lapse_and_a_bad_reload_changes_nothing(start_daemon):
    daemon = start_daemon("density = 7")
    with daemon.client() as client, client.create("python") as box:
        with pytest.raises(Conflict, match="leased"):
            client.override("tool", {"density": 3})
        assert client.override("tool", {"density": 3}, ttl=0.5, force=True).density == 3
        wait_for(lambda: client.status().density == 7)

        with pytest.raises(InvalidRequest, match="did you mean 'density'"):
            daemon.configure("densty = 9")
        status = client.status()
        assert status.density == 7 and "densty" in status.config_error

        daemon.configure("density = 9\nhost.first_uid = 5000")
        status = client.status()
        assert status.density == 9 and "host.first_uid will change" in status.config_error
        assert box.exec(["true"]).ok
