"""E2B's front: what needs many sandboxes, builds or a restart, and its refusals."""

import asyncio
import json
import os
import random
import re
import struct
from datetime import timedelta
from urllib.parse import quote

import e2b
import pytest
import requests
from e2b import AsyncSandbox, Sandbox, SandboxQuery, Template
from msgspec import convert

from sandboxd import AsyncClient
from sandboxd.api.e2b.calls import Refusal
from sandboxd.api.e2b.front import E2bFront
from sandboxd.api.e2b.network import NetworkOptions, policy_of
from tests.support.fronts import point_clients_at
from tests.support.local import SANDBOXES_TOKEN, LocalDaemon
from tests.support.waiting import wait_for

ALL = "0.0.0.0/0"


@pytest.fixture(scope="module")
def daemon():
    with LocalDaemon() as daemon:
        yield daemon


@pytest.fixture(autouse=True)
def _pointed(daemon, monkeypatch):
    point_clients_at(daemon, monkeypatch)


async def test_two_hundred_commands_run_at_once(daemon):
    async with await AsyncSandbox.create("python") as sandbox, AsyncClient(daemon.url) as client:
        await sandbox.commands.run("mkfifo gate")
        options = {"shell": ["/bin/sh", "-c"], "background": True, "timeout": 0}
        handles = await asyncio.gather(
            *(sandbox.commands.run(f"read word <>gate; echo {n}", **options) for n in range(200))
        )
        # Their streams take all of the SDK's connections (E2B_MAX_CONNECTIONS).
        box = await client.get(sandbox.sandbox_id)
        await box.exec(
            "until [ $(ls -l /proc/*/fd/0 | grep -c gate) = 200 ]; do sleep 0.05; done; yes '' >gate"
        )
        assert [(await handle.wait()).stdout for handle in handles] == [f"{n}\n" for n in range(200)]


def test_a_list_filters_and_pages_while_sandboxes_go():
    made = [Sandbox.create("python", metadata={"odd": str(n % 2)}, idempotency_key=f"k{n}") for n in range(5)]
    ids = [sandbox.sandbox_id for sandbox in made]

    def listed(order="asc", **query):
        return [it.sandbox_id for it in Sandbox.list(SandboxQuery(**query), order=order).next_items()]

    assert Sandbox.create("python", metadata={"odd": "0"}, idempotency_key="k0").sandbox_id == ids[0]
    assert listed(metadata={"odd": "1"}, template="python") == ids[1::2]
    for n, sandbox in enumerate(made):
        began = sandbox.get_info().started_at
        assert listed(started_after=began) == ids[n:]
        assert listed(None, started_after=began + timedelta(microseconds=1)) == ids[:n:-1]
    assert listed(state=[e2b.SandboxState.PAUSED]) == listed(template="other") == []
    pages, seen = Sandbox.list(limit=2, order="asc"), []
    while pages.has_next:
        seen.append([it.sandbox_id for it in pages.next_items()])
        assert all(map(Sandbox.kill, seen[-1]))
    assert seen == [ids[:2], ids[2:4], ids[4:]]


def test_a_sandbox_ends_at_its_time_out():
    sandbox = Sandbox.create("python")
    sandbox.set_timeout(0)
    wait_for(lambda: not sandbox.is_running())


def test_a_command_outlives_a_restart_and_no_output_comes_twice(daemon):
    with Sandbox.create("python") as sandbox:
        script = "echo before; read x; head -c 900000 /dev/zero; read x; exit 0"
        handle = sandbox.commands.run(script, background=True, stdin=True, timeout=0)
        assert next(iter(handle))[0] == "before\n"
        handle.disconnect()
        daemon.restart()
        sandbox.commands.send_stdin(handle.pid, "\n\n")
        wait_for(lambda: not sandbox.commands.list())
        assert sandbox.commands.connect(handle.pid).wait().stdout == "\0" * 900000


def test_keys_and_tokens_open_only_their_own(daemon):
    with pytest.raises(e2b.AuthenticationException, match="E2B_API_KEY"):
        Sandbox.create(api_key="e2b_wrong")
    with pytest.raises(e2b.BuildException, match=r"api\.tokens\.admin"):
        Template.build(Template().from_template("python"), "mine", api_key=SANDBOXES_TOKEN)
    with Sandbox.create(api_key=SANDBOXES_TOKEN) as one, Sandbox.create() as other:
        for sandbox, status in ((one, 204), (other, 401)):
            headers = {"E2b-Sandbox-Id": sandbox.sandbox_id, "X-Access-Token": one._envd_access_token}
            assert requests.get(f"{daemon.tcp_url}/health", headers=headers).status_code == status
        assert "unsupported" in requests.get(one.download_url("/etc/passwd")).text
    assert requests.put(f"{daemon.tcp_url}/templates/uploads/guess", data=b"x").status_code == 401


def test_with_a_domain_a_host_is_a_name(daemon):
    daemon.configure('api.domain = "sandboxes.test:7070"')
    with Sandbox.create("python") as sandbox:
        host = sandbox.get_host(80)
        daemon.configure("")
        assert host == f"80-{sandbox.sandbox_id}.{sandbox.traffic_access_token}.sandboxes.test:7070"
        assert requests.get(daemon.tcp_url, headers={"Host": host}).json()["code"] == "port_closed"


def test_what_is_unsupported_says_so():
    with Sandbox.create("python") as sandbox:
        for call in (
            sandbox.pause,
            sandbox.fork,
            lambda: sandbox.update_network({"deny_out": ["example.org"]}),
            lambda: Sandbox.create(memory_mb=4096),
            lambda: Sandbox.create(lifecycle={"on_timeout": "pause"}),
        ):
            with pytest.raises(e2b.SandboxException, match="is unsupported by sandboxd"):
                call()
        assert len(Sandbox.list().next_items()) == 1
    with pytest.raises(e2b.SandboxException, match="'nothing' does not exist"):
        Sandbox.create("nothing")
    with pytest.raises(e2b.SandboxException, match=r"images\.registries"):
        Sandbox.create(metadata={"lab/image": "127.0.0.1:1/swe:1"})


@pytest.mark.skipif(os.geteuid() != 0, reason="only a root daemon gives bubblewrap E2B's `user`")
def test_a_build_runs_copies_and_sets_user_workdir_and_environment(tmp_path):
    (tmp_path / "src/sub").mkdir(parents=True)
    for name in ("src/.hidden", "src/sub/x", "a.txt", "b b.txt"):
        (tmp_path / name).write_text(name)
    template = (
        Template(file_context_path=tmp_path)
        .from_base_image()
        .set_envs({"PATH": "/opt/bin:$PATH", "WHO": "me"})
        .set_workdir("/app")
        .copy("src", "code")
        .copy("*.txt", "texts/")
        .copy("a.txt", "/opt/bin/tool", user="root", mode=0o755)
        .run_cmd("echo $USER $WHO ${PATH:0:14} >made")
        .set_user("root")
    )
    assert not Template.exists("built") and Template.exists("base")
    built = Template.build(template, "built:v1", memory_mb=384)
    assert Template.exists("built") and Template.exists("built:v1") and not Template.exists("built:default")
    assert [(tag.tag, tag.build_id) for tag in Template.get_tags("built")] == [("v1", built.build_id)]
    with Sandbox.create(f"built:{built.build_id}") as sandbox:
        script = "echo $USER $WHO; cat made; find . /opt/bin -type f -printf '%p %u %m\\n' | sort"
        assert sandbox.commands.run(script).stdout.splitlines() == [
            *("root me", "user me /opt/bin:/usr/", "./code/.hidden user 644", "./code/sub/x user 644"),
            *(
                "./made user 644",
                "./texts/a.txt user 644",
                "./texts/b b.txt user 644",
                "/opt/bin/tool root 755",
            ),
        ]
    with pytest.raises(e2b.BuildException, match="exited with 9: broken"):
        Template.build(Template().from_template("python").run_cmd("echo broken; exit 9"), "built:v1")
    with Sandbox.create(metadata={"image": "built:v1"}) as sandbox:
        assert sandbox.get_info().memory_mb == 384
    assert Sandbox.delete_snapshot("built") and not Template.exists("built")


@pytest.mark.parametrize(
    ("options", "policy"),
    [
        ({}, "none"),
        ({"allowOut": ["192.0.2.7"]}, ["192.0.2.7/32"]),
        ({"allow_internet_access": True}, "internet"),
        ({"allow_internet_access": False}, "none"),
        ({"allow_internet_access": True, "denyOut": [ALL, "::/0"]}, "none"),
        ({"denyOut": [ALL], "allowOut": ["192.0.2.7", "192.0.2.9/24"]}, ["192.0.2.7/32", "192.0.2.0/24"]),
        ({"denyOut": [ALL], "allowOut": [ALL]}, "internet"),
        ({"denyOut": [ALL], "allowOut": ["*.a.test", "192.0.2.7"]}, ["192.0.2.7/32", "*.a.test"]),
    ],
)
def test_network_options_become_a_policy(options, policy):
    assert policy_of(convert(options, NetworkOptions), "none") == policy


def test_a_deny_list_is_refused_rather_than_ignored():
    with pytest.raises(Refusal, match="unsupported"):
        policy_of(NetworkOptions(deny_out=["192.0.2.7"]), "internet")


def test_no_bad_request_is_an_internal_error(daemon):
    routes = [(it.method, it.path) for it in E2bFront().endpoints() if it.method != "*"]
    rng = random.Random(0)
    fields = "timeout templateID metadata envVars network allowOut count name path source depth process pid"
    fields += " pty size rows input stdin signal cmd args cwd tags memoryMB steps type fromImage fromTemplate"
    texts = ["", "a", "a:b", "é\0", "\ud800", "-1", "1e999", "x" * 300, "%"]

    def value(depth):
        if depth and rng.random() < 0.7:
            return {key: value(depth - 1) for key in rng.sample(fields.split(), 2)}
        return rng.choice([*texts, None, True, -1, 2**70, [], ["a"]])

    def text():
        return quote(rng.choice(texts[1:]), errors="surrogatepass")

    with Sandbox.create("python") as sandbox, requests.Session() as session:
        session.headers["X-API-KEY"] = os.environ["E2B_API_KEY"]
        session.headers["E2b-Sandbox-Id"] = sandbox.sandbox_id
        session.headers["X-Access-Token"] = sandbox._envd_access_token
        for method, path, *_ in 12 * [
            it for it in routes if it[0] != "DELETE" and not it[1].endswith("timeout")
        ]:
            path = re.sub("{.*?}", lambda match: sandbox.sandbox_id if match[0] == "{id}" else text(), path)
            key = rng.choice(
                ["limit", "nextToken", "startedAfter", "metadata", "template", "path", "logsOffset"]
            )
            body, headers = json.dumps(value(3)).encode(), {}
            if path.endswith(("/Start", "/Connect", "/StreamInput")):
                body = struct.pack(">BI", 0, len(body) + (rng.random() < 0.1)) + body
                headers["Content-Type"] = "application/connect+json"
            url = f"{daemon.tcp_url}{path}?{key}={text()}"
            response = session.request(method, url, data=body, headers=headers)
            assert response.status_code != 500 and "internal" not in response.text, (url, body, response.text)
