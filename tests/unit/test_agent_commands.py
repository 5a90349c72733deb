"""Commands, through the real agent."""

import asyncio
import hashlib
import os
import random
import signal

import pytest

from sandboxd.errors import CommandNotFound, InvalidRequest, LimitExceeded
from sandboxd.guestlink.arguments import MOST_STRINGS
from sandboxd.guestlink.wire import PIECE
from tests.unit import agent_rig
from tests.unit.agent_rig import launch, out, run, until

rig, link = agent_rig.rig, agent_rig.link
needs_users = pytest.mark.skipif(os.geteuid() != 0, reason="an ordinary user's sandboxes have root alone")
NOISE = random.Random(0).randbytes(3 * 1024 * 1024 + 7)


async def test_streams_and_status_are_kept_apart(link):
    outcome = await run(link, r"printf 'a\0\377'; printf '\376b' >&2; exit 3")
    assert (outcome.stdout, outcome.stderr, outcome.truncated) == (b"a\0\xff", b"\xfeb", False)
    assert (outcome.exit.exit_code, outcome.exit.signal, outcome.exit.killed) == (3, None, False)


async def test_arguments_environment_and_directory_arrive_unchanged(link):
    words = ["", "a b", "$HOME", "é\n'\"", "x" * 100_000]
    assert (await run(link, ["printf", "%s|", *words])).stdout.decode() == "".join(f"{w}|" for w in words)
    assert (
        await out(link, 'echo "$A $HOME $PWD"', env={"A": "x=y", "HOME": "/h"}, cwd="/etc") == "x=y /h /etc"
    )


async def test_a_command_inherits_nothing_of_the_agents(link):
    names = {line.partition("=")[0] for line in (await out(link, ["env"])).splitlines()}
    assert names == {"PATH", "HOME", "HOSTNAME", "USER", "LOGNAME"}
    assert (await out(link, ["ls", "/proc/self/fd"])).split() == ["0", "1", "2", "3"]
    masks = await out(link, ["grep", "-E", "^Sig(Blk|Ign)", "/proc/self/status"])
    assert masks.split()[1::2] == ["0" * 16] * 2


@pytest.mark.parametrize(
    ("program", "code", "why"),
    [
        ("no-such-program", 127, b"command not found"),
        ("/etc/passwd", 126, b"not executable"),
        ("./orphan", 127, b"interpreter is missing"),
    ],
)
async def test_a_program_that_cannot_run_is_a_result(link, program, code, why):
    await out(link, "echo '#!/gone' >orphan; chmod +x orphan")
    outcome = await run(link, [program])
    assert outcome.exit.exit_code == code
    assert why in outcome.stderr


async def test_bad_requests_name_their_cause_and_leave_the_id_free(link):
    for options, message in [
        ({"cwd": "/gone"}, "'/gone' as the working directory: no such file"),
        ({"user": "stranger"}, "no user 'stranger'"),
        ({"user": "root:strangers"}, "no group 'strangers'"),
        ({"env": {"A=B": ""}}, "cannot name an environment variable"),
        ({"env": {"A": "\0"}}, "NUL byte"),
    ]:
        with pytest.raises(InvalidRequest, match=message):
            await link.run("c", launch("true", **options))
    with pytest.raises(LimitExceeded):
        await link.run("c", launch(["true", "x" * (5 << 20)]))
    assert (await link.run("c", launch("echo ok"))).stdout == b"ok\n"


@needs_users
async def test_users(link):
    assert await out(link, "echo $(id -u) $(id -g) $HOME >/dev/stdout", user="user") == "1000 1000 /home/user"
    assert await out(link, "echo $(id -u) $(id -G)", user="1234:77") == "1234 77"
    await out(link, "echo staff2:x:555:other,user >>/etc/group")
    assert await out(link, "id -G", user="user") == "1000 555"
    assert (await run(link, "touch /etc/x", user="user")).exit.exit_code == 1
    await out(link, "touch mine", user="user")


async def test_a_cut_keeps_head_and_tail(link):
    for limit in (0, 1, 2, 1023, 1024, 1025, 65536, 2 * PIECE, 2 * PIECE + 2, 1_000_001):
        for size in {max(limit - 1, 0), limit, limit + 1, 3 * limit + 5}:
            data = NOISE[:size]
            outcome = await run(link, "tee /dev/stderr", stdin=data, max_output=limit)
            kept = data if size <= limit else data[: limit // 2] + data[size - (limit - limit // 2) :]
            assert (outcome.stdout == kept, outcome.stderr == kept) == (True, True), (limit, size)
            assert outcome.truncated == (size > limit)


async def test_an_endless_flood_is_bounded_and_can_be_killed(link):
    await link.start("c", launch(["yes"], max_output=1000))
    offset = 0
    while offset < 50_000_000:
        offset = (await link.read("c", offset, 0)).stdout_offset
    assert int(await out(link, "ps -o rss= -p 1")) < 4096
    await link.kill("c")
    outcome = await link.wait("c")
    assert (len(outcome.stdout), outcome.truncated, outcome.exit.killed) == (1000, True, True)


async def test_a_background_server_holding_stdout_neither_blocks_the_call_nor_dies(link):
    server = "until [ -e go ]; do sleep 0.01; done; head -c 1000000 /dev/zero && touch survived"
    assert (await link.run("c", launch(f"({server}) & echo started"))).stdout == b"started\n"
    link.release("c")
    await out(link, "touch go")
    await until(link, "[ -e survived ]")


async def test_large_stdin(link):
    assert await out(link, "sha256sum", stdin=NOISE) == f"{hashlib.sha256(NOISE).hexdigest()}  -"
    assert await out(link, "head -c 5 | wc -c", stdin=NOISE) == "5"
    assert await out(link, "exec <&-; echo unread", stdin=NOISE) == "unread"
    assert await out(link, "wc -c") == "0"


async def test_a_conversation(link):
    await link.start("c", launch(["cat"], keep_stdin=True))
    await link.write_stdin("c", b"one")
    first = await link.read("c", 0, 0)
    assert (first.stdout, first.exit) == (b"one", None)
    await link.write_stdin("c", b"two", close=True)
    await link.wait("c")
    last = await link.read("c", first.stdout_offset, 0)
    assert (last.stdout, last.exit.exit_code) == (b"two", 0)


async def test_lossless_output_arrives_whole_through_a_small_buffer(link):
    await link.start("c", launch(["cat"], stdin=NOISE, lossless=True, max_output=5000))
    received = bytearray()
    while True:
        chunk = await link.read("c", len(received), 0)
        assert not chunk.skipped
        received += chunk.stdout
        if chunk.exit:
            break
    assert received == NOISE


async def test_signals(link):
    await link.start("trap", launch("trap 'exit 7' USR1; echo ready; while :; do sleep 0.01; done"))
    await link.read("trap", 0, 0)
    await link.signal("trap", signal.SIGUSR1)
    assert (await link.wait("trap")).exit.exit_code == 7
    await link.start("plain", launch(["sleep", "600"]))
    await link.signal("plain", signal.SIGTERM)
    ended = (await link.wait("plain")).exit
    assert (ended.exit_code, ended.signal, ended.killed) == (143, signal.SIGTERM, False)


async def test_a_kill_takes_the_whole_tree_and_no_other(link):
    await link.start("other", launch(["sleep", "601"]))
    tree = "setsid sleep 600 & (setsid sh -c 'env -i sleep 600 &' &); trap '' TERM; sleep 600"
    await link.start("c", launch(tree))
    await until(link, "[ $(pgrep -cxf 'sleep 600') = 3 ]")
    await link.kill("c")
    assert (await link.wait("c")).exit.killed
    await until(link, "! pgrep -xf 'sleep 600'")
    assert await out(link, "pgrep -cxf 'sleep 601'") == "1"


async def test_a_kill_catches_a_process_that_keeps_changing_its_pid(link):
    hop = "import os\nos.write(1, b'.')\nwhile not os.fork(): os.setsid()\nos._exit(0)"
    await link.start("c", launch(["sh", "-c", 'flock lock python3 -c "$0"; sleep 600', hop]))
    await link.read("c", 0, 0)
    await link.kill("c")
    await out(link, "flock lock true", backstop=60)


async def test_a_kill_after_the_exit_ends_the_children_and_keeps_the_result(link):
    await link.run("c", launch("setsid sleep 600 &"))
    await until(link, "pgrep -xf 'sleep 600'")
    await link.kill("c")
    await until(link, "! pgrep -xf 'sleep 600'")
    ended = (await link.wait("c")).exit
    assert (ended.exit_code, ended.killed) == (0, False)


async def test_the_backstop_kills_without_the_host(link):
    ended = (await run(link, "sleep 600", backstop=0.05)).exit
    assert (ended.killed, ended.signal) == (True, signal.SIGKILL)
    assert ended.seconds >= 0.05


async def test_the_agent_survives_signals_from_its_sandbox(link):
    await run(link, "for n in $(seq 64); do kill -$n 1; done; kill -9 -1")
    assert await out(link, "echo alive") == "alive"


async def test_a_command_that_is_stopped_as_it_starts_does_not_hold_up_the_agent(link):
    stopper = "import os\nos.write(1, b'.')\nwhile True:\n try: os.kill(-1, 19)\n except OSError: pass"
    await link.start("stopper", launch(["python3", "-c", stopper]))
    await link.read("stopper", 0, 0)
    # A long search for the program keeps the child from its exec.
    slow = {"PATH": "/nowhere:" * 14_000 + "/bin"}
    for _ in range(5):
        assert (await run(link, ["true"], env=slow, backstop=0.2)).exit.exit_code in (0, 137)


async def test_the_most_arguments_run_and_one_more_is_refused(link):
    words = ["x" * 15] * (MOST_STRINGS - 1)
    assert (await run(link, ["true", *words])).exit.exit_code == 0
    with pytest.raises(LimitExceeded, match="250,000"):
        await run(link, ["true", "", *words])


async def test_an_id_runs_once_until_it_is_released(link):
    count = launch("echo >>runs; wc -l <runs")
    outcomes = await asyncio.gather(link.run("c", count), link.run("c", count))
    assert [o.stdout for o in (*outcomes, await link.run("c", count))] == [b"1\n"] * 3
    link.release("c")
    with pytest.raises(CommandNotFound):
        await link.wait("c")
    assert (await link.run("c", count)).stdout == b"2\n"


async def test_many_commands_at_once_keep_their_own_output(link):
    outputs = await asyncio.gather(*(out(link, "cat", stdin=b"%d" % n) for n in range(100)))
    assert outputs == [str(n) for n in range(100)]


async def test_a_cancelled_wait_leaves_the_command_and_the_link_whole(link):
    await link.start("c", launch(["cat"], keep_stdin=True))
    waiting = asyncio.create_task(link.wait("c"))
    await link.ping()
    waiting.cancel()
    await link.write_stdin("c", b"still here", close=True)
    assert (await link.wait("c")).stdout == b"still here"
    assert link.reconnects == 0


async def test_prepare_gives_a_name_a_boot_id_and_a_directory(link):
    before = await out(link, "cat /proc/sys/kernel/random/boot_id")
    await link.prepare("fresh", "/a/b")
    assert await out(link, "hostname", cwd="/a/b") == "fresh"
    assert await out(link, "grep 127.0.1.1 /etc/hosts | cut -d' ' -f2") == "fresh"
    assert await out(link, "cat /proc/sys/kernel/random/boot_id") != before


async def test_quiesce_forgets_commands_and_lets_them_run(link):
    await link.start("c", launch(["sleep", "600"]))
    await link.quiesce()
    with pytest.raises(CommandNotFound):
        await link.wait("c")
    await out(link, "pgrep -xf 'sleep 600'")
