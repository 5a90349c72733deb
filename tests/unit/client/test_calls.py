"""Both clients against a scripted server: what they repeat, and what they must not."""

import asyncio
import inspect
import json
import subprocess
import sys
import threading
import time
from socketserver import ThreadingUnixStreamServer
from urllib.parse import parse_qs, urlsplit

import pytest
from hypothesis import given
from hypothesis import strategies as st

import sandboxd
from sandboxd import errors
from sandboxd.client.endpoint import DEFAULT_URL, find_endpoint
from sandboxd.client.transport import Retries
from tests.support.scripted import HANG_UP, INFO, Handler, done, reply, serving, until


@pytest.mark.parametrize("name", ["Client", "Sandbox", "Group", "Command"])
def test_the_clients_have_one_shape(name):
    def shape(kind):
        return {
            name: [(p.name, p.kind, p.default) for p in inspect.signature(method).parameters.values()]
            for name, method in inspect.getmembers(kind, inspect.isfunction)
            if name == "__init__" or not name.startswith("_")
        }

    blocking, waiting = getattr(sandboxd, name), getattr(sandboxd, f"Async{name}")
    assert shape(blocking) == shape(waiting)
    assert hasattr(blocking, "__enter__") == hasattr(waiting, "__aenter__")


def test_the_blocking_client_does_without_aiohttp():
    code = "import sys; from sandboxd import Client; sys.exit('aiohttp' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


async def test_a_create_is_repeated_with_the_same_key(server, connect):
    server.script += [
        reply({"sandboxes": []}),
        HANG_UP,
        reply(b"Bad Gateway", 502),
        reply(INFO)[:-9],
        reply(INFO),
    ]
    client = connect(server.url, "secret")
    await done(client.list())
    assert (await done(client.create("python", ttl=5))).id == "box"
    first, *again = server.requests[1:]
    assert again == [first] * 3
    assert json.loads(first[2])["idempotency_key"]
    assert server.token == "Bearer secret"


async def test_a_first_call_that_reached_the_daemon_is_repeated(server, connect):
    server.script += [HANG_UP, reply(INFO)]
    assert (await done(connect(server.url).create())).id == "box"


async def test_an_exec_is_repeated_with_the_same_id(server, box):
    server.script += [HANG_UP, reply({"exit_code": 3}), reply({"exit_code": 0})]
    assert (await done(box.exec("exit 3"))).exit_code == 3
    await done(box.exec("exit 3"))
    first, second, third = (json.loads(body)["id"] for _, _, body in server.requests)
    assert first == second != third


async def test_retries_end(server, connect):
    server.script.append(reply(INFO))
    box = await done(connect(server.url, retry_for=0.1).get("box"))
    with pytest.raises(errors.DaemonUnavailable):
        await done(box.exec("true"))
    assert len(server.requests) > 2


@pytest.mark.parametrize(
    "call",
    [
        lambda box: box.command("c").write_stdin(b"once"),
        lambda box: box.command("c").signal(2),
        lambda box: box.write("file", iter([b"a", b"b"])),
    ],
)
async def test_what_is_unsafe_to_repeat_is_sent_once(server, box, call):
    with pytest.raises(errors.DaemonUnavailable):
        await done(call(box))
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    "call",
    [
        lambda box: box.command("c").write_stdin(b"once"),
        lambda box: box.write("file", iter([b"on", b"ce"])),
        lambda box: box.read_chunks("file"),
    ],
)
async def test_any_call_waits_for_a_restarting_daemon(connect, tmp_path, monkeypatch, call):
    path = tmp_path / "s"
    monkeypatch.chdir(tmp_path)
    with serving(ThreadingUnixStreamServer("s", Handler)) as server:
        server.script.append(reply(INFO))
        box = await done(connect("./s").get("box"))
        server.otherwise = lambda: reply(
            {"path": "/a", "size": 4} if server.requests[-1][0] == "PUT" else b""
        )
        away = path.rename("away")

        def comes_back(*_):
            away.rename(path)
            return 0

        monkeypatch.setattr(Retries, "next_delay", comes_back)
        await done(call(box))
        ((method, _, body),) = server.requests[1:]
        assert body == (b"" if method == "GET" else b"once")


@pytest.mark.parametrize("kind", [errors.HostOverloaded, errors.SandboxLost, errors.FileNotFound])
async def test_refusals_are_typed_and_not_repeated(server, box, kind):
    server.script.append(reply({"code": kind.code, "message": "cause", "hint": "fix"}, kind.status))
    with pytest.raises(kind, match=r"^cause; fix$"):
        await done(box.exec("true"))
    assert len(server.requests) == 1


async def test_a_daemon_that_was_never_there_is_reported_at_once(connect, tmp_path):
    with pytest.raises(errors.DaemonUnavailable, match=r"none.sock: No such file.*systemctl start sandboxd"):
        await done(connect(f"unix://{tmp_path}/none.sock", retry_for=1e6).status())


@pytest.mark.parametrize(
    "answer", [reply(b"<html>"), reply(b"<html>", 404), reply(b"\xff"), b"SSH-2.0-x\r\n"]
)
async def test_another_server_is_not_taken_for_the_daemon(server, connect, answer):
    server.otherwise = answer
    with pytest.raises(errors.SandboxdError, match="check SANDBOXD_URL"):
        await done(connect(server.url, retry_for=5).status())
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    "cut",
    [reply(b"x" * 100)[:-1], b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n1\r\nx\r\n"],
    ids=["length", "chunked"],
)
async def test_a_download_that_is_cut_short_raises(server, box, cut):
    server.script.append(cut)
    with pytest.raises(errors.DaemonUnavailable):
        await done(box.read_chunks("file"))


async def test_an_upload_whose_source_fails_is_never_completed(server, box):
    def source():
        yield b"half"
        raise OSError("my disk")

    with pytest.raises(OSError, match="my disk"):
        await done(box.write("file", source()))
    server.script.append(reply({"path": "/a", "size": 2}))
    await done(box.write("a b&c=+%/ü", iter([b"o", b"", b"k"]), mode=0o755))
    ((_, target, body),) = server.requests
    assert (parse_qs(urlsplit(target).query), body) == ({"path": ["a b&c=+%/ü"], "mode": ["755"]}, b"ok")


async def test_a_large_write_is_repeated_whole(server, box):
    server.script += [HANG_UP, reply({"path": "/a", "size": 2})]
    await done(box.write("a", b"x" * (2 << 20)))
    assert [len(body) for _, _, body in server.requests] == [2 << 20] * 2


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda box: box.exec("true", timout=1), TypeError),
        (lambda box: box.exec("true", timeout=float("nan")), errors.InvalidRequest),
        (lambda box: box.exec([b"true"]), errors.InvalidRequest),
        (lambda box: box.exec("echo \udc80"), errors.InvalidRequest),
        (lambda box: box.read("\udc80"), errors.InvalidRequest),
        (lambda box: box.command("..").wait(), errors.InvalidRequest),
        (lambda box: box._client.destroy_all({}), errors.InvalidRequest),
    ],
)
async def test_a_bad_call_is_refused_before_it_is_sent(server, box, call, error):
    server.otherwise = reply(b"", 500)
    with pytest.raises(error):
        await done(call(box))
    assert server.requests == []


async def test_a_block_renews_its_lease_and_then_destroys(server, connect):
    short = INFO | {"ttl": 0.03, "expires_at": time.time()}
    server.otherwise = lambda: reply(b"" if server.requests[-1][0] == "DELETE" else short)
    box = await done(connect(server.url).create())
    prefix = "__a" if hasattr(box, "__aenter__") else "__"
    await done(getattr(box, f"{prefix}enter__")())
    await until(lambda: sum(path.endswith("/renew") for _, path, _ in server.requests) >= 3)
    assert ("DELETE", "/v1/sandboxes/box", b"") not in server.requests
    await done(getattr(box, f"{prefix}exit__")(None, None, None))
    assert ("DELETE", "/v1/sandboxes/box", b"") in server.requests


async def test_cancelling_an_exec_kills_its_command(server):
    cancelled = threading.Event()
    server.script += [reply(INFO), lambda: cancelled.wait(30) and HANG_UP, reply(b"")]
    async with sandboxd.AsyncClient(server.url) as client:
        running = asyncio.create_task((await client.get("box")).exec("sleep 9"))
        await until(lambda: len(server.script) == 1)
        running.cancel()
        with pytest.raises(asyncio.CancelledError):
            await running
    cancelled.set()
    command_id = json.loads(server.requests[1][2])["id"]
    assert server.requests[2][1] == f"/v1/sandboxes/box/commands/{command_id}/kill"


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("unix:///run/a.sock", "/run/a.sock"),
        ("unix:/run/a.sock", "/run/a.sock"),
        ("/run/a.sock\r\n", "/run/a.sock"),
        ("./a.sock", "./a.sock"),
        ("node7:7070", ("node7", 7070, False, "")),
        ("HTTP://node7:7070/", ("node7", 7070, False, "")),
        ("http://[::1]:7070", ("::1", 7070, False, "")),
        ("https://example.org/sandboxd/", ("example.org", 443, True, "/sandboxd")),
    ],
)
def test_addresses(url, expected):
    found = find_endpoint(url, None)
    assert (found.socket_path or (found.host, found.port, found.tls, found.prefix)) == expected


@pytest.mark.parametrize(
    "url",
    ["ftp://a", "http://", "http://a:port", "a:70000", "http://[::1", "unix://", "a b", "a..b", "a/ü", "a:0"],
)
def test_bad_addresses(url):
    with pytest.raises(errors.InvalidRequest, match="is not an address of sandboxd"):
        find_endpoint(url, None)


@given(st.sampled_from(["", "http://", "unix:"]), st.text("a1:/.[]@#?% \0ü", min_size=1))
def test_any_address_is_read_or_refused(scheme, rest):
    try:
        found = find_endpoint(scheme + rest, None)
    except errors.InvalidRequest as error:
        assert error.hint
    else:
        assert "\0" not in found.url
        assert found.socket_path or found.host.encode("idna")


def test_arguments_beat_the_environment_which_beats_the_local_socket(monkeypatch):
    monkeypatch.setenv("SANDBOXD_URL", "")
    monkeypatch.setenv("SANDBOXD_TOKEN", "from-env\r\n")
    assert find_endpoint(None, None).url == DEFAULT_URL
    monkeypatch.setenv("SANDBOXD_URL", "a:1")
    assert find_endpoint(None, None).host == "a"
    assert find_endpoint(None, None).headers == {"Authorization": "Bearer from-env"}
    given = find_endpoint("b:1", "given")
    assert (given.host, given.headers) == ("b", {"Authorization": "Bearer given"})
    assert "given" not in repr(given)
    with pytest.raises(errors.InvalidRequest, match="token"):
        find_endpoint(None, "a\nb")
