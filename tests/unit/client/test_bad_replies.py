"""Replies that are cut, lost or never given, and callers that give up."""

import asyncio
import json
import signal
import socket
import threading
import time

import pytest

import sandboxd
from sandboxd import errors
from sandboxd.client import calls, silence, sync_transport, transport
from tests.support.scripted import HANG_UP, INFO, SILENCE, done, reply, until

HEAD = b"HTTP/1.1 200 OK\r\nConnection: close\r\n"
CHUNKED = HEAD + b"Transfer-Encoding: chunked\r\n\r\n2\r\nhe\r\n03\r\nllo\r\n0\r\n\r\n"


def refusal(kind):
    return reply({"code": kind.code, "message": "the true cause"}, kind.status)


@pytest.fixture
def short_steps(monkeypatch):
    monkeypatch.setattr(silence, "STEP", 0.02)


async def box_of(server, connect, **options):
    server.script.append(reply(INFO))
    box = await done(connect(server.url, **options).get("box"))
    server.requests.clear()
    return box


@pytest.mark.parametrize("whole", [reply(b"hello"), CHUNKED], ids=["length", "chunked"])
async def test_a_file_cut_at_any_byte_is_never_taken_for_whole(server, connect, whole):
    box = await box_of(server, connect, retry_for=0)
    for size in range(len(whole)):
        server.otherwise = whole[:size]
        for read in (box.read, box.read_chunks):
            with pytest.raises(errors.DaemonUnavailable):
                await done(read("file"))
    server.otherwise = whole
    assert await done(box.read("file")) == b"".join(await done(box.read_chunks("file"))) == b"hello"


@pytest.mark.parametrize("whole", [reply({"exit_code": 0}), refusal(errors.SandboxCrashed)])
async def test_a_reply_cut_at_any_byte_is_asked_for_again(server, box, monkeypatch, whole):
    monkeypatch.setattr(transport.Retries, "next_delay", lambda *_: 0)
    server.script += [whole[:size] for size in range(len(whole))] + [reply({"exit_code": 7})]
    assert (await done(box.exec("true"))).exit_code == 7


async def test_only_json_shows_by_itself_that_it_is_whole(server, connect):
    box = await box_of(server, connect, retry_for=0)
    server.otherwise = HEAD + b'\r\n{"exit_code": 7}'
    assert (await done(box.exec("true"))).exit_code == 7
    with pytest.raises(errors.DaemonUnavailable):
        await done(box.read("file"))


@pytest.mark.parametrize("method", ["read", "read_chunks"])
@pytest.mark.parametrize(
    ("answers", "cause"),
    [
        ([refusal(errors.SandboxCrashed)], errors.SandboxCrashed),
        ([reply(INFO), refusal(errors.FileError)], errors.FileError),
    ],
)
async def test_a_read_that_fails_midway_gives_the_cause(server, box, method, answers, cause):
    server.script += [CHUNKED[:-12], *answers]
    with pytest.raises(cause, match="the true cause"):
        await done(getattr(box, method)("file"))


async def test_a_read_that_the_network_cut_is_repeated_or_says_so(server, box):
    first_release = [CHUNKED[:-12], reply(INFO), refusal(errors.InvalidRequest)]
    server.script += [*first_release, CHUNKED, *first_release]
    assert await done(box.read("file")) == b"hello"
    with pytest.raises(errors.DaemonUnavailable, match="was cut short"):
        await done(box.read_chunks("file"))


@pytest.mark.parametrize(
    "call",
    [
        lambda box: box.exec("true"),
        lambda box: box.fork(),
        lambda box: box.read_chunks("file"),
        lambda box: box.command("c").write_stdin(b"x"),
    ],
)
async def test_no_call_waits_for_ever_on_a_silent_daemon(server, connect, monkeypatch, call):
    box = await box_of(server, connect, retry_for=0)
    monkeypatch.setattr(silence, "STEP", 0.02)
    server.otherwise = server.health = SILENCE
    with pytest.raises(errors.DaemonUnavailable, match="has not answered"):
        await done(call(box))


async def test_nor_does_an_upload_that_nobody_reads(connect, short_steps):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        client = connect(f"127.0.0.1:{listener.getsockname()[1]}", retry_for=0)
        with pytest.raises(errors.DaemonUnavailable, match="has not answered"):
            await done(client.upload_root(iter(lambda: bytes(1 << 20), None)))


async def test_nor_does_a_call_whose_daemon_accepts_no_connection(
    connect, short_steps, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sync_transport, "CONNECT_TIMEOUT", 1)
    with socket.socket(socket.AF_UNIX) as listener, socket.socket(socket.AF_UNIX) as waiting:
        listener.bind("s")
        listener.listen(0)
        waiting.connect("s")
        with pytest.raises(errors.DaemonUnavailable):
            await done(connect("./s", retry_for=0).status())


async def test_a_long_call_to_a_daemon_that_lives_is_left_alone(server, connect, short_steps):
    def after_many_probes():
        while server.probes < 5 and not server.ended.wait(0.01):
            pass
        return reply(INFO)

    server.script.append(after_many_probes)
    assert (await done(connect(server.url).create())).id == "box"
    assert len(server.requests) == 1


def test_silence_counts_only_while_the_daemon_says_nothing():
    replies = []
    answered = silence.Silence(replies.__len__, lambda: replies.append(1), 0, overdue_after=3600)
    assert not any(answered.step() for _ in range(1199))
    assert answered.step() and not answered.is_total
    unanswered = silence.Silence(replies.__len__, lambda: None, 60, overdue_after=20)
    assert [unanswered.step() for _ in range(21)] == [False] * 20 + [True]
    assert unanswered.is_total


async def test_a_reply_that_is_lost_on_an_open_connection_is_asked_for_again(
    server, box, short_steps, monkeypatch
):
    monkeypatch.setattr(calls, "PROMPT", 0.05)
    server.script.append(SILENCE)
    server.otherwise = reply({"exit_code": 7})
    assert (await done(box.exec("true"))).exit_code == 7


async def give_up(server, call):
    """Cancel an async call, or raise from a signal's handler in a blocking one, once the server has it."""
    arrived = threading.Event()
    main = threading.get_ident()

    def interrupt(*_):
        raise TimeoutError("the trainer's own alarm")

    def first():
        if "Async" not in type(call.__self__).__name__:
            signal.pthread_kill(main, signal.SIGUSR1)
        arrived.set()
        server.ended.wait()
        return HANG_UP

    server.script.insert(0, first)
    before = signal.signal(signal.SIGUSR1, interrupt)
    try:
        with pytest.raises((TimeoutError, asyncio.CancelledError)):
            task = asyncio.ensure_future(call(*ARGUMENTS.get(call.__name__, ())))
            await until(arrived.is_set)
            task.cancel()
            await task
    finally:
        signal.signal(signal.SIGUSR1, before)


ARGUMENTS = {"exec": ["sleep 9"], "start": ["sleep 9"], "create_group": ["python", 2]}


@pytest.mark.parametrize("method", ["exec", "start"])
@pytest.mark.parametrize("answer", [reply(b""), SILENCE], ids=["answered", "silent"])
async def test_giving_up_on_a_command_kills_it(server, box, monkeypatch, method, answer):
    monkeypatch.setattr(transport, "CLEAN_UP_WAIT", 0.05)
    server.script.append(answer)
    server.otherwise = reply(b"")
    await give_up(server, getattr(box, method))
    await until(lambda: len(server.requests) == 2)
    command_id = json.loads(server.requests[0][2])["id"]
    assert server.requests[1][1] == f"/v1/sandboxes/box/commands/{command_id}/kill"
    server.ended.set()


@pytest.mark.parametrize("method", ["create", "create_group", "fork"])
async def test_giving_up_on_a_create_destroys_what_it_made(server, box, method):
    made = ["a"] if method == "create" else ["a", "b"]
    infos = [INFO | {"id": it} for it in made]
    server.script.append(reply(infos[0] if method == "create" else {"sandboxes": infos}))
    server.otherwise = reply(b"")
    await give_up(server, getattr(box if method == "fork" else box._client, method))
    await until(lambda: len(server.requests) == 2 + len(made))
    first, again = (json.loads(body) for _, _, body in server.requests[:2])
    assert again == first | {"timeout": 0, "ttl": 5}
    assert server.requests[2:] == [("DELETE", f"/v1/sandboxes/{it}", b"") for it in made]


async def test_a_block_that_is_cancelled_again_and_again_still_destroys(server):
    server.script.append(reply(INFO))
    server.otherwise = reply(b"")
    entered = asyncio.Event()

    async def rollout():
        async with client.create():
            entered.set()
            await asyncio.Event().wait()

    async with sandboxd.AsyncClient(server.url) as client:
        task = asyncio.create_task(rollout())
        await entered.wait()
        while task.cancel():
            await asyncio.sleep(0)
        await until(lambda: len(server.requests) == 2)
    assert server.requests[1] == ("DELETE", "/v1/sandboxes/box", b"")


async def enter(held):
    await done(held.__aenter__() if hasattr(held, "__aenter__") else held.__enter__())


async def test_the_renewer_outlasts_all_but_the_end_of_its_sandbox(server, connect):
    short = INFO | {"ttl": 0.03, "expires_at": time.time()}
    troubles = [
        *(reply(b"<html>", status) for status in (200, 401, 404, 429, 500, 502)),
        *map(refusal, (errors.SandboxdError, errors.HostError, errors.Unauthorized, errors.NodeLost)),
        reply(b"null"),
        b"\xff\xfe\r\n",
        HANG_UP,
    ]
    server.script += [reply(short), *troubles, reply(short), refusal(errors.SandboxNotFound)]
    await enter(await done(connect(server.url).create()))
    await until(lambda: not server.script)
    await asyncio.sleep(0.1)
    assert len(server.requests) == len(troubles) + 3


async def test_a_renewal_that_is_never_answered_is_not_the_last(server, connect, short_steps):
    server.otherwise = short = reply(INFO | {"ttl": 0.03, "expires_at": time.time()})
    server.script += [short, SILENCE]
    await enter(await done(connect(server.url).create()))
    await until(lambda: len(server.requests) > 3)


async def test_a_busy_event_loop_costs_no_renewal(server, connect):
    server.otherwise = reply(INFO | {"ttl": 0.03, "expires_at": time.time()})
    await enter(await done(connect(server.url).create()))
    deadline = time.monotonic() + 30
    while len(server.requests) < 3:
        assert time.monotonic() < deadline
        time.sleep(0.005)


async def test_one_member_that_cannot_be_destroyed_spares_no_other(server, connect):
    server.script += [reply({"sandboxes": [INFO | {"id": it} for it in "abc"]}), refusal(errors.NodeLost)]
    server.otherwise = reply(b"")
    group = await done(connect(server.url).create_group("python", 3))
    await enter(group)
    await done((getattr(group, "__aexit__", None) or group.__exit__)(None, None, None))
    assert [path[-1] for _, path, _ in server.requests[1:]] == ["a", "b", "c"]
