"""`/run_code`: its requests, its queue, and what it does when the host lets it down."""

import asyncio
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
from msgspec.structs import replace

from sandboxd import AsyncClient, Case
from sandboxd.api.run_code import read_program
from sandboxd.config.parse import parse_config
from sandboxd.errors import ConfigError, InvalidRequest, TemplateError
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
[run_code.languages.ruby]
template = "python"
file = "main.rb"
run = "ruby main.rb"
[run_code.languages.script]
template = "python"
file = "build.sh"
compile = ["sh", "build.sh"]
run = ["sh", "run.sh"]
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
        ({"language": "pytest"}, 400, "--preset run-code"),
        ({"language": "cpp"}, 400, "has no compiler"),
        ({"language": "ruby"}, 400, "has no interpreter 'ruby'"),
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


@pytest.mark.parametrize(
    ("language", "code", "status", "remark"),
    [
        ("bash", "truncate -s 65M out", "Success", "left out"),
        ("bash", "mkfifo out", "Success", ""),
        ("bash", "mkdir out", "Success", ""),
        ("bash", "ln -s /dev/zero out", "Success", ""),
        ("bash", "rm -rf /workspace", "Success", ""),
        ("bash", "echo 'sandboxd: bash: not found' >&2; exit 127", "Failed", ""),
        ("script", "echo 'sandboxd: sh: not found' >&2; exit 127", "Failed", ""),
        ("script", "rm -rf /workspace", "Failed", ""),
    ],
)
def test_whatever_a_program_does_is_its_result(daemon, language, code, status, remark):
    response = post(daemon, code, language=language, fetch_files=["out"])
    reply = response.json()
    assert (response.status_code, reply["status"], reply["files"]) == (200, status, {})
    assert remark in reply["message"]


def test_built_in_languages_move_to_the_run_code_template_once_it_is_built(daemon, client):
    def mark():
        return post(daemon, "echo ${MARK-none}", language="bash").json()["run_result"]["stdout"]

    recipe = replace(client.template("python").recipe, env={"MARK": "moved"}, warmup=None)
    try:
        with pytest.raises(TemplateError):
            client.build_template("run-code", replace(recipe, warmup="false"))
        assert mark() == "none\n"
        client.build_template("run-code", recipe)
        assert mark() == "moved\n"
        assert "'python' has no compiler" in post(daemon, "", language="cpp").text, "as the config says"
    finally:
        client.remove_template("run-code")
    assert mark() == "none\n"


def compiles_for(daemon, client, threads, code, cases=4):
    """How often `code` was compiled for cases that came together and one that came later, and the replies."""
    before = client.status().counters["run_code_compiles"]
    replies = [*threads.map(lambda n: post(daemon, code, language="script", stdin=str(n)), range(cases - 1))]
    replies.append(post(daemon, code, language="script", stdin=str(cases - 1)))
    return client.status().counters["run_code_compiles"] - before, [reply.json() for reply in replies]


def test_a_source_is_compiled_once_and_each_case_finds_all_that_this_left(daemon, client, threads):
    code = """
        echo warning >&2; mkdir -p 'a dir/empty' /opt/made; echo data >/tmp/left; chmod 751 /tmp/left
        ln -s /tmp/left link; ln /tmp/left /tmp/hard; touch -d @1000.5 'a dir'; rm -r build.sh /etc/skel
        cat >run.sh <<'END'
            find . /opt/made /tmp/left -mindepth 0 -printf '%p %y %m %l\\n' | sort; ls /etc/skel
            stat -c '%h' /tmp/hard; stat -c '%y' 'a dir'; cat link; echo spoiled >link; touch mine; cat >&2
END"""
    compiles, replies = compiles_for(daemon, client, threads, code)
    assert compiles == 1 and len({reply["executor_pod_name"] for reply in replies}) == 4
    (seen,) = {reply["run_result"]["stdout"] for reply in replies}
    assert "./a dir/empty d" in seen and "/tmp/left f 751" in seen and seen.endswith("data\n")
    for number, reply in enumerate(replies):
        assert reply["compile_result"]["stderr"] == "warning\n"
        assert reply["run_result"]["stderr"].endswith(f"No such file or directory\n{number}")


@pytest.mark.parametrize(
    ("code", "compiles", "status"),
    [
        ("exit 1", 1, "Failed"),
        ("kill -9 $$", 3, "Failed"),
        ("sleep 600 >/dev/null 2>&1 & echo pgrep sleep >run.sh", 3, "Success"),
        ("head -c 17M /dev/zero >big; echo test -s big >run.sh", 3, "Success"),
    ],
)
def test_only_a_compile_that_can_be_carried_whole_is_shared(daemon, client, threads, code, compiles, status):
    counted, replies = compiles_for(daemon, client, threads, code, cases=3)
    assert (counted, [reply["status"] for reply in replies]) == (compiles, [status] * 3)


def test_run_cases_judges_each_case_outside_the_guest(daemon, client):
    code = "import sys; exec(sys.stdin.read())"
    cases = [
        Case("print('a  \\nb\\n')", expected="a\nb"),
        Case("print(' a')", expected=b"a"),
        Case("print('a'); exit(3)", expected="a"),
        Case("while True: pass", timeout=0.2),
        "import time\nwhile time.process_time() < 0.3: pass\nprint('any')",
    ]
    graded = client.run_cases(code, cases, language="compiled")
    verdicts = ["passed", "wrong_output", "runtime_error", "timed_out", "passed"]
    assert [case.verdict for case in graded.cases] == verdicts
    assert (graded.passed, graded.ok, graded.compile.ok) == (2, False, True)
    assert (graded.cases[2].result.exit_code, graded.cases[4].result.stdout) == (3, b"any\n")
    assert 0.29 < graded.cases[4].result.cpu_time < 5

    async def broken():
        async with AsyncClient(daemon.url) as client:
            return await client.run_cases("print(", ["", ""], language="compiled")

    graded = asyncio.run(broken())
    assert [case.verdict for case in graded.cases] == ["compile_error"] * 2 and not graded.compile.ok
    with pytest.raises(InvalidRequest, match="cases"):
        client.run_cases(code, [])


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
    assert [pool.memory > GIB for pool in client.status().pools] == [True]
    assert not [info for info in client.templates() if info.name.startswith("python.")]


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
