"""What is over a limit is refused cheaply and in words, and what is within one is served."""

import http.client
import json
import socket
import struct
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path
from urllib.parse import quote, urlencode

import pytest

from sandboxd import LimitExceeded
from sandboxd.model.units import MIB
from tests.support.local import ADMIN_TOKEN, LocalDaemon
from tests.support.waiting import wait_for

HUGE = "a" * (2 * MIB)
LARGEST_LABELS = {chr(0x1F600 + n) * 128: "\U0001f40d" * 1024 for n in range(64)}


@pytest.fixture(scope="module")
def daemon():
    # These tests count on one budget, which workers would divide.
    with LocalDaemon('workers = 1\nlimits.request_memory = "8MiB"\nrun_code.concurrency = 1') as daemon:
        yield daemon


@pytest.fixture
def client(daemon):
    with daemon.client() as client:
        yield client


def connect(daemon):
    connection = http.client.HTTPConnection("localhost")
    connection.sock = socket.socket(socket.AF_UNIX)
    connection.sock.settimeout(120)
    connection.sock.connect(daemon.url.removeprefix("unix://"))
    return connection


def ask(daemon, method, path, body=None, **headers):
    with closing(connect(daemon)) as connection:
        connection.request(method, path, json.dumps(body) if isinstance(body, dict) else body, headers)
        response = connection.getresponse()
        return response.status, response.read()


def growth(daemon):
    """Gives a function that says how far the daemon's memory has since peaked above what it is now."""
    folder = Path(f"/proc/{daemon.process.pid}")

    def peak():
        return int((folder / "status").read_text().partition("VmHWM:")[2].split()[0]) * 1024

    (folder / "clear_refs").write_text("5")
    before = peak()
    return lambda: peak() - before


def many(before, after):
    return lambda: before + b"[]," * 1_000_000 + b"[]" + after


@pytest.mark.parametrize(
    ("method", "path", "body", "status", "cause"),
    [
        ("POST", "/v1/sandboxes/ID/exec", many(b'{"command":[', b"]}"), 413, "values"),
        ("POST", "/run_code", many(b'{"unknown":[', b"]}"), 413, "values"),
        ("POST", "/v2/sandboxes", many(b'{"mcp":[', b"]}"), 413, "values"),
        ("POST", "/v1/sandboxes", {"template": HUGE}, 400, "template"),
        ("POST", "/v1/sandboxes", {"checkpoint": HUGE}, 400, "checkpoint"),
        ("POST", "/v1/sandboxes", {HUGE: 1}, 400, "unknown field"),
        ("POST", "/v1/run", {"command": "true", "image": HUGE}, 400, "image"),
        ("POST", "/v1/prefetch", {"templates": [HUGE]}, 400, "templates"),
        ("PUT", "/v1/templates/t", {"image": "a", "workdir": HUGE}, 400, "relative workdir"),
        ("PUT", "/v1/admin/overrides", {"owner": "a", "settings": {HUGE: 1}}, 400, "settings"),
        ("POST", "/run_code", {"code": "", "language": HUGE}, 400, "language"),
        ("POST", "/run_code", {"code": "", "language": "bash", "fetch_files": [HUGE]}, 400, "fetch_files"),
        ("POST", "/v2/sandboxes", {"templateID": HUGE}, 400, "templateID"),
        ("POST", "/v2/sandboxes", {"network": {"allowOut": ["192.0.2.1"] * 1025}}, 400, "allowOut"),
        ("POST", "/v3/templates", {"name": HUGE}, 400, "name"),
        ("POST", "/filesystem.Filesystem/Stat", {"path": "a/" * MIB}, 400, "longer"),
        ("GET", "/v1/sandboxes?" + HUGE[:MIB], None, 400, "unknown query parameter"),
        ("GET", "/v1/sandboxes?label=" + 2 * HUGE, None, 413, "URL is over"),
        ("GET", "/v1/sandboxes?" + "label=a=b&" * 2000, None, 413, "query parameters"),
        ("GET", "/v2/sandboxes?metadata=" + "a%3Db%26" * 2000, None, 413, "metadata"),
        ("GET", "/a" * 500_000, None, 413, "path"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_what_is_over_a_limit_is_refused_in_a_few_words(daemon, client, method, path, body, status, cause):
    with client.create() as box:
        logged, grown = daemon.log.stat().st_size, growth(daemon)
        body = body() if callable(body) else body
        answer = ask(daemon, method, path.replace("ID", box.id), body, **{"E2b-Sandbox-Id": box.id})
        assert answer[0] == status and cause in json.loads(answer[1])["message"]
        assert len(answer[1]) < 10_000 and daemon.log.stat().st_size - logged < 20_000
        assert grown() < 32 * MIB


def test_a_stream_of_e2b_is_held_to_the_same_limits(daemon, client):
    def start(*messages):
        body = b"".join(struct.pack(">BI", 0, len(it)) + it for it in messages)
        headers = {"E2b-Sandbox-Id": box.id, "Content-Type": "application/connect+json"}
        return ask(daemon, "POST", "/process.Process/Start", body, **headers)[1]

    with client.create() as box:
        assert b"values" in start(many(b'{"x":[', b"]}")())
        assert b"exactly one message" in start(*[b'{"process": {"cmd": "true"}}'] * 2)
        assert b'"end"' in start(json.dumps({"process": {"cmd": "true", "args": ["a" * 99_000]}}).encode())


def test_what_is_not_http_gets_a_typed_error_that_quotes_nothing(daemon):
    for headers, code in (
        ({"X": "a" * 9000}, "limit_exceeded"),
        ({"Content-Length": "x"}, "invalid_request"),
    ):
        reply = ask(daemon, "GET", f"/v1/status?token={ADMIN_TOKEN}", **headers)[1]
        assert json.loads(reply)["code"] == code and ADMIN_TOKEN.encode() not in reply


def test_the_most_and_longest_labels_select_on_every_route(daemon, client):
    box = client.create(labels=LARGEST_LABELS)
    box.exec(["true"])
    assert [it.id for it in client.list(LARGEST_LABELS)] == [box.id]
    assert {it.sandbox for it in client.operations(labels=LARGEST_LABELS).operations} == {box.id}
    client.why(labels=LARGEST_LABELS)
    as_e2b = urlencode({quote(key): quote(value) for key, value in LARGEST_LABELS.items()})
    listed = json.loads(ask(daemon, "GET", "/v2/sandboxes?" + urlencode({"metadata": as_e2b}))[1])
    assert [it["sandboxID"] for it in listed] == [box.id]
    assert client.destroy_all(LARGEST_LABELS) == [box.id]
    query = urlencode([("label", f"{key}={value}") for key, value in LARGEST_LABELS.items()])
    assert b"Success" in ask(daemon, "POST", f"/run_code?{query}", {"code": "", "language": "bash"})[1]
    with pytest.raises(LimitExceeded, match="URL"):
        client.list({"a": 4 * HUGE})


def test_large_bodies_wait_unread_while_other_calls_get_through(daemon, client):
    def run(code, **fields):
        body = {"language": "bash", "code": code, "run_timeout": 100, **fields}
        return json.loads(ask(daemon, "POST", "/run_code?label=a=b", body)[1])["run_result"]["stdout"]

    def taken():
        return client.status().counters["run_code_requests"] - before

    before = client.status().counters["run_code_requests"]
    with ThreadPoolExecutor(25) as threads, client.create() as box:
        threads.submit(run, "until [ -e go ]; do sleep 0.05; done")
        (first,) = wait_for(lambda: client.list({"a": "b"}))
        try:
            grown = growth(daemon)
            replies = [threads.submit(run, "wc -c", stdin="x" * (3 * MIB)) for _ in range(24)]
            wait_for(lambda: taken() > 1)
            # Larger than the whole budget, and a call that a waiting program may depend on.
            assert box.exec("wc -c", stdin=bytes(7 * MIB)).stdout == b"%d\n" % (7 * MIB)
            box.renew()
            assert taken() == 2
            late = {"run_timeout": 100, "language": "bash", "code": "", "stdin": "x" * MIB}
            status, reply = ask(daemon, "POST", "/run_code", late, **{"Sandboxd-Waited": "106.5"})
            assert status == 504 and b"waiting for memory" in reply
        finally:
            first.write("go", b"")
        assert [reply.result() for reply in replies] == [f"{3 * MIB}\n"] * 24
        assert grown() < 56 * MIB


def test_senders_that_fall_silent_starve_nobody(daemon, client):
    def begin(sent):
        connection = stack.enter_context(closing(connect(daemon)))
        connection.putrequest("POST", "/v1/run")
        connection.putheader("Content-Length", str(60 * MIB))
        connection.endheaders(b" " * sent)
        return connection

    with ExitStack() as stack:
        for _ in range(50):
            begin(100)
        hoarder = begin(6 * MIB)
        assert client.run("wc -c", stdin=bytes(MIB)).stdout == b"%d\n" % MIB
        refusal = json.loads(hoarder.getresponse().read())
        assert refusal["retryable"] and "too slowly" in refusal["message"]


def test_a_body_of_unknown_length_is_served_up_to_the_limit(daemon):
    assert ask(daemon, "POST", "/v1/run", iter([b'{"command":', b" " * MIB, b'"true"}']))[0] == 200
    assert ask(daemon, "POST", "/v1/run", iter([b" " * MIB] * 65))[0] == 413


def test_a_one_shot_that_is_too_long_takes_no_sandbox(client):
    before = client.status().counters["creates"]
    with pytest.raises(LimitExceeded, match="arguments"):
        client.run(["echo", *["a" * 100_000] * 50])
    assert client.status().counters["creates"] == before


def test_writes_that_a_command_never_reads_hold_up_no_exec(client):
    with ThreadPoolExecutor() as threads, client.create() as box:
        deaf = box.start("head -c 1 >began; sleep 600", keep_stdin=True)
        threads.submit(deaf.write_stdin, bytes(6 * MIB))
        wait_for(lambda: box.exec("test -s began").ok)
        assert threads.submit(box.exec, "wc -c", stdin=bytes(MIB)).result(60).stdout == b"%d\n" % MIB
