"""What a model may type. tests/host/test_branching.py takes a shell through a fork."""

import asyncio
import random

import pytest

from sandboxd import AsyncClient, Conflict

# Nothing waits this long unless it hangs.
LONG = 60


@pytest.fixture(scope="module", params=["bash", "sh"])
def box(local_daemon, request):
    with local_daemon.client() as client, client.create("python", env={"KIND": request.param}) as box:
        if request.param == "sh":
            assert box.exec("rm /usr/bin/bash").ok
        yield box


@pytest.fixture
def shell(box):
    with box.shell() as shell:
        assert shell.run("cd /tmp; export A=1; b='two words'", timeout=LONG).ok
        yield shell


def said(shell, line):
    result = shell.run(line, timeout=LONG)
    return result.exit_code, result.stdout.decode()


def kept_its_state(shell):
    return said(shell, 'echo "$PWD" "$b"; /usr/bin/printenv A') == (0, "/tmp two words\n1\n")


def test_it_is_one_shell(shell):
    assert kept_its_state(shell)
    assert said(shell, 'test "${BASH_VERSION:+bash}" = "${KIND#sh}"') == (0, "")
    assert said(shell, "f() { echo in f; return 4; }; sleep 100 &") == (0, "")
    assert said(shell, "f") == (4, "in f\n")
    assert said(shell, "echo $?") == (0, "4\n")
    assert said(shell, "grep -c 'SigIgn:.0*$' /proc/self/status") == (0, "1\n")
    assert said(shell, "kill $! && wait $!")[0] == 143
    assert said(shell, "cat <<END\n$b\nEND") == (0, "two words\n")


def test_the_streams_are_merged_in_order_unless_asked_apart(box, shell):
    line = "echo a; echo b >&2; printf c"
    assert said(shell, line) == (0, "a\nb\nc")
    with box.shell(merge=False) as apart:
        result = apart.run(line)
    assert (result.stdout, result.stderr) == (b"a\nc", b"b\n")


def test_it_outlives_the_directory_in_which_it_started(box):
    assert box.exec("mkdir /tmp/first").ok
    with box.shell(cwd="/tmp/first") as shell:
        assert said(shell, "cd /usr; a=1; rmdir /tmp/first") == (0, "")
        assert said(shell, "echo $PWD $a") == (0, "/usr 1\n")
        assert shell.run("sleep 777", timeout=0.2).timed_out
        assert said(shell, "pwd -P; exit") == (0, "/usr\n")
        assert said(shell, "pwd")[0] == 126


ODD_LINES = [
    *("", "#", "echo 'open", 'echo "open', "echo $(open", "echo `open", "if true; then", "}", "a \\"),
    *("cat <<END", "cat", "read x", "break", "return", "echo \0 \ud800", "echo ${x:?}", "echo hi!!"),
    *("exec >/dev/null 2>&1", "exec <&- >&-", "echo() { :; }; unset -f echo", "set -x; set +x"),
    *("kill $PPID", "sleep 100 &", "echo " + "x" * 200_000, "set -u; set -C; IFS=x", "PATH="),
]


def test_no_line_hangs_it(shell):
    for line in ODD_LINES:
        assert not shell.run(line, timeout=LONG).timed_out, line[:20]
        assert kept_its_state(shell), line[:20]


@pytest.mark.parametrize(
    "line",
    [
        "sleep 777 | sleep 777; echo late",
        "(setsid sleep 777 & sleep 777 &  wait); echo late",
        "(sleep 777 &); f() { while :; do :; done; }; while :; do f; done",
        "trap '' USR1 INT TERM; while :; do sleep 777; done",
        "exec sleep 777",
        "kill -STOP $$",
    ],
)
def test_a_time_out_ends_the_line_and_nothing_earlier(box, shell, line):
    shell.run("sleep 555 &")
    result = shell.run(f"echo early; {line}", timeout=0.5)
    assert (result.timed_out, result.stdout) == (True, b"early\n")
    sleeps = box.exec("cat /proc/[0-9]*/cmdline").stdout
    assert b"sleep\0" + b"555" in sleeps and b"sleep\0" + b"777" not in sleeps
    assert kept_its_state(shell)


def test_what_the_line_set_before_its_time_out_stays(shell):
    assert shell.run("cd /usr; c=3; sleep 100", timeout=0.5).timed_out
    assert said(shell, "echo $PWD $c") == (0, "/usr 3\n")


@pytest.mark.parametrize(
    ("line", "status"), [("exit 3", 3), ("set -e; false; echo no", 1), ("exec true", 0), ("kill -9 $$", 137)]
)
def test_a_shell_that_exits_gives_its_status_and_is_replaced(shell, line, status):
    assert said(shell, line) == (status, "")
    assert said(shell, 'echo "$PWD:$b"') == (0, "/workspace:\n")


def test_output_forges_no_result(shell):
    rng = random.Random(0)
    for _ in range(3):
        status = rng.randrange(256)
        line = f'echo "$__sandboxd_sender 0"; echo exited 0; (exit {status})'
        assert said(shell, line)[0] == status


def test_closing_ends_its_processes(box):
    with box.shell() as shell:
        shell.run("sleep 333 &")
    assert b"sleep\0" + b"333" not in box.exec("cat /proc/[0-9]*/cmdline").stdout


async def test_cancelling_ends_the_line(local_daemon):
    async with AsyncClient(local_daemon.url) as client, client.create() as box, box.shell() as shell:
        running = asyncio.create_task(shell.run("cd /usr; touch /tmp/began; sleep 777"))
        await box.exec("until [ -e /tmp/began ]; do sleep 0.02; done")
        with pytest.raises(Conflict, match="another line"):
            await shell.run("true")
        running.cancel()
        await asyncio.wait([running])
        assert b"sleep\0" + b"777" not in (await box.exec("cat /proc/[0-9]*/cmdline")).stdout
        assert (await shell.run("pwd")).stdout == b"/usr\n"


def test_it_outlives_a_restart_of_the_daemon(start_daemon):
    daemon = start_daemon()
    with daemon.client() as client, client.create() as box, box.shell() as shell:
        before = said(shell, "cd /tmp; echo $$ $PWD")
        daemon.crash()
        assert said(shell, "echo $$ $PWD") == before
