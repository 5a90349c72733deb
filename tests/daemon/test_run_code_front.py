"""`/run_code`: its requests, its queue, and what it does when the host lets it down."""

import base64
import json
import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests
from hypothesis import given
from hypothesis import strategies as st

from sandboxd.api.run_code import read_program
from sandboxd.config.parse import parse_config
from sandboxd.errors import ConfigError, InvalidRequest
from sandboxd.model.program import Program
from sandboxd.model.units import GIB
from tests.support.fronts import variables, verl_scores
from tests.support.local import ADMIN_TOKEN, RUN_CODE_TOKEN, LocalDaemon
from tests.support.waiting import wait_for

CONFIG = """
[run_code]
concurrency = 2
[run_code.languages.compiled]
template = "python"
file = "main.py"
compile = "python3 -m compileall -qb main.py && rm main.py"
run = ["python3", "main.pyc"]
[run_code.languages.cpp]
template = "python"
[run_code.languages.go]
template = "go"
file = "main.go"
run = "go run main.go"
"""
WAITS_FOR_GO = "import os, time\nwhile not os.path.exists('go'): time.sleep(0.02)\nprint('went')"


@pytest.fixture(scope="module")
def daemon():
    with LocalDaemon(CONFIG) as daemon:
        yield daemon


@pytest.fixture
def client(daemon):
    with daemon.client() as client:
        yield client
        assert client.list() == []


@pytest.fixture
def threads():
    with ThreadPoolExecutor(8) as threads:
        yield threads


def post(daemon, code, query="", **fields):
    url = variables(daemon)["SANDBOX_FUSION_URL"] + query
    return requests.post(url, json={"code": code, "language": "python", **fields}, timeout=120)


def test_files_go_in_and_come_out(daemon):
    data = base64.b64encode(b"\xff\x00").decode()
    fields = {"files": {"in/data": data, "skipped": None}, "fetch_files": ["out", "missing"], "stdin": "é"}
    reply = post(daemon, "cp in/data out; cat; cat out >&2 # \ud83d", language="bash", **fields).json()
    assert (reply["status"], reply["files"]) == ("Success", {"out": data})
    assert (reply["run_result"]["stdout"], reply["run_result"]["stderr"]) == ("é", "\ufffd\0")


def test_a_compile_step_comes_first_and_its_failure_ends_the_run(daemon):
    good, bad = (post(daemon, code, language="compiled").json() for code in ("print(7)", "print(7"))
    assert (good["compile_result"]["return_code"], good["run_result"]["stdout"]) == (0, "7\n")
    assert (bad["status"], bad["compile_result"]["return_code"], bad["run_result"]) == ("Failed", 1, None)


@pytest.mark.parametrize(
    ("fields", "status", "cause"),
    [
        ({"language": "cobol"}, 400, "'cobol' is unsupported"),
        ({"language": "go"}, 400, "'go', which does not exist"),
        ({"language": "cpp"}, 400, "has no compiler"),
        ({"memory_limit_MB": 5000}, 413, "run_code.max_memory"),
        ({"run_timeout": "soon"}, 400, "run_timeout"),
        ({"files": {"/proc/x": ""}}, 409, "/proc/x"),
        ({"query": "&label=x"}, 400, "bad label"),
    ],
)
def test_a_request_that_can_never_run_is_told_why(daemon, client, fields, status, cause):
    response = post(daemon, "", **fields)
    assert (response.status_code, response.json()["status"]) == (status, "SandboxError")
    assert cause in response.json()["message"]


def test_its_token_opens_nothing_else_and_no_other_is_taken_in_the_url(daemon):
    url, body = daemon.tcp_url, {"code": "", "language": "bash"}
    for query in ("", f"?token={ADMIN_TOKEN}", f"?token={RUN_CODE_TOKEN}x"):
        assert requests.post(f"{url}/run_code{query}", json=body).status_code == 401
    assert requests.post(f"{url}/run_code", json=body, headers={"Authorization": f"Bearer {ADMIN_TOKEN}"}).ok
    headers = {"Authorization": f"Bearer {RUN_CODE_TOKEN}", "X-API-KEY": RUN_CODE_TOKEN}
    for path in ("/v1/sandboxes", "/v2/sandboxes"):
        assert requests.get(url + path, headers=headers).status_code == 401
    assert post(daemon, "", f"&{RUN_CODE_TOKEN}").status_code == 400
    assert RUN_CODE_TOKEN not in daemon.log.read_text()


def test_a_limit_above_the_template_gets_a_larger_one(daemon, client):
    code = "import time; held = b'x' * (300 << 20); time.sleep(0.1); print('held')"
    assert verl_scores(daemon, code, {"": "held"}) == (1.0, ["success"])
    assert client.template("python.1280MiB").recipe.memory > GIB


def test_overload_queues_and_a_lost_sandbox_is_replaced(daemon, client, threads):
    before = client.status().counters
    replies = [threads.submit(post, daemon, WAITS_FOR_GO, "&label=run=r1", run_timeout=90) for _ in range(3)]
    wait_for(lambda: client.status().counters["run_code_requests"] == before["run_code_requests"] + 3)
    victim, _ = wait_for(lambda: len(boxes := client.list({"run": "r1"})) > 1 and boxes)
    os.kill(victim.info.pid, signal.SIGKILL)
    released = {victim.id}
    for _ in replies:
        box = wait_for(lambda: next((box for box in client.list() if box.id not in released), None))
        assert len(client.list()) <= 2
        box.write("go", b"")
        released.add(box.id)
    assert [reply.result().json()["run_result"]["stdout"] for reply in replies] == ["went\n"] * 3
    assert client.status().counters["run_code_retries"] == before["run_code_retries"] + 1


def test_a_full_host_answers_504_in_time_and_the_next_try_finds_the_same_run(daemon, client):
    daemon.configure("density = 1" + CONFIG)
    request = {"code": "echo 1", "language": "bash", "compile_timeout": 0, "run_timeout": 1}
    try:
        with client.create():
            response = requests.post(variables(daemon)["SANDBOX_FUSION_URL"], json=request, timeout=11)
            before = client.status().counters
        assert (response.status_code, "waiting for a sandbox" in response.text) == (504, True)
        wait_for(lambda: client.status().counters["commands"] > before["commands"])
        again = requests.post(variables(daemon)["SANDBOX_FUSION_URL"], json=request)
        assert again.json()["run_result"]["stdout"] == "1\n"
        assert client.status().counters["creates"] == before["creates"] + 1
    finally:
        daemon.configure(CONFIG)


def test_a_stopping_daemon_tells_everyone_who_has_connected_to_try_again(daemon, client, threads):
    before = client.status().counters["run_code_requests"]
    with socket.create_connection(("127.0.0.1", int(daemon.tcp_url.rpartition(":")[2]))) as late:
        replies = [threads.submit(post, daemon, WAITS_FOR_GO, run_timeout=90) for _ in range(4)]
        wait_for(lambda: client.status().counters["run_code_requests"] == before + 4)
        daemon.process.terminate()
        try:
            assert [reply.result().status_code for reply in replies] == [504] * 4
            body = '{"language": "bash", "code": "true"}'
            head = f"POST /run_code?token={RUN_CODE_TOKEN} HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}"
            late.sendall(f"{head}\r\n\r\n{body}".encode())
            assert late.recv(100).startswith(b"HTTP/1.1 504")
        finally:
            daemon.process.wait(60)
            daemon.start()


@pytest.mark.parametrize(
    ("languages", "cause"),
    [({"go": {"file": "a"}}, "'go' has no template"), ({"cpp": {"runn": "a"}}, "run"), ({"a": 1}, "table")],
)
def test_a_bad_language_in_the_config_is_named(languages, cause):
    with pytest.raises(ConfigError, match=cause):
        parse_config({"run_code": {"languages": languages}})


_values = (
    st.none()
    | st.integers()
    | st.floats()
    | st.text()
    | st.lists(st.text())
    | st.dictionaries(st.text(), st.text())
)


@given(st.binary() | st.dictionaries(st.sampled_from(Program.__struct_fields__), _values))
def test_any_body_is_a_program_or_a_clear_error(body):
    if isinstance(body, dict):
        body = json.dumps({"code": "", "language": "bash", **body}).encode()
    try:
        program = read_program(body)
    except InvalidRequest as error:
        assert error.message.startswith("bad request")
    else:
        assert 0 < program.run_timeout <= 86400 and (program.memory_limit or 1) > 0
