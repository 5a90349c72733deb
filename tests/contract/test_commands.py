import random
import signal

import pytest

from sandboxd import CommandNotFound, Conflict, InvalidRequest
from sandboxd.client import calls
from tests.support.waiting import wait_for

MIB = 1 << 20


def running(box, marker):
    return box.exec(["pgrep", "-f", marker]).exit_code == 0


def test_a_result_has_the_exit_code_and_both_streams(box):
    result = box.exec("echo out; echo err >&2; exit 3")
    assert (result.exit_code, result.stdout, result.stderr) == (3, b"out\n", b"err\n")
    assert not (result.ok or result.timed_out or result.oom_killed or result.crashed or result.truncated)
    assert sum(result.timing.values()) == pytest.approx(result.duration, rel=0.01)


def test_an_argv_reaches_the_program_untouched(box):
    words = ["a b", "$HOME", "'\"", "", "é\n;"]
    assert box.exec(["printf", r"%s\0", *words]).stdout.decode().split("\0")[:-1] == words


def test_environments_are_layered(box):
    assert box.exec("echo $LAYER $KEPT").stdout == b"sandbox yes\n"
    assert box.exec("echo $LAYER $KEPT", env={"LAYER": "command"}).stdout == b"command yes\n"


def test_directory_and_user(box):
    assert box.exec(["pwd"]).stdout == b"/workspace\n"
    assert box.exec("pwd; id -un; echo $HOME", cwd="/tmp", user="user").stdout == b"/tmp\nuser\n/home/user\n"
    with pytest.raises(InvalidRequest, match="/nowhere"):
        box.exec(["true"], cwd="/nowhere")
    with pytest.raises(InvalidRequest, match="no user 'ghost'"):
        box.exec(["true"], user="ghost")


def test_a_missing_program_is_a_result(box):
    result = box.exec(["no-such-program"])
    assert result.exit_code == 127
    assert b"no-such-program" in result.stderr


def test_binary_stdin_comes_back_whole(box):
    data = random.Random(1).randbytes(MIB + 17)
    assert box.exec(["cat"], stdin=data).stdout == data


def test_a_cut_keeps_head_and_tail(box):
    result = box.exec("echo first; seq 20000; echo last", max_output=1000)
    assert result.truncated and len(result.stdout) == 1000
    assert result.stdout.startswith(b"first\n") and result.stdout.endswith(b"last\n")


def test_a_time_out_kills_the_whole_tree_and_spares_the_sandbox(box):
    result = box.exec("echo begun; (setsid sleep 7001 &); sleep 7002", timeout=2)
    assert result.timed_out and not result.ok
    assert result.stdout == b"begun\n"
    wait_for(lambda: not running(box, "sleep 700[12]"))


def test_a_wall_clock_time_out(box):
    assert box.exec(["sleep", "1000"], timeout=0.2, wall_clock=True).timed_out


def test_a_server_that_holds_stdout_lives_on(box):
    assert box.exec("sleep 7003 & echo started").stdout == b"started\n"
    wait_for(lambda: running(box, "^sleep 7003"))


def test_a_background_command_streams_and_takes_input(box):
    command = box.start("echo ready; cat; echo done >&2", keep_stdin=True)
    pieces = command.output()
    assert next(pieces).stdout == b"ready\n"
    command.write_stdin(b"\xff\0", close=True)
    rest = list(pieces)
    assert b"".join(piece.stdout for piece in rest) == b"\xff\0"
    assert b"".join(piece.stderr for piece in rest) == b"done\n"
    assert rest[-1].result.exit_code == 0
    assert command.wait().stdout == b"ready\n\xff\0"


def test_signals_and_kills(box):
    command = box.start("trap 'exit 9' TERM; echo ready; sleep 1000 & wait")
    next(command.output())
    command.signal(signal.SIGTERM)
    assert command.wait().exit_code == 9
    command = box.start(["sleep", "1000"])
    command.kill()
    result = command.wait()
    assert (result.exit_code, result.signal, result.timed_out) == (137, 9, False)


def test_commands_that_overlap_say_so(box):
    command = box.start(["sleep", "1000"])
    assert box.exec(["true"]).overlapped
    command.kill()
    assert command.wait().overlapped
    assert not box.exec(["true"]).overlapped


def test_a_resent_command_runs_once(client, box):
    call = calls.execute(box.id, "once", "echo x >>count; cat count; head -c 100000 /dev/zero", {})
    first, second = client._send(call), client._send(call)
    assert first.stdout == second.stdout == b"x\n" + bytes(100000)
    assert box.read("count") == b"x\n"


def test_a_kill_that_overtakes_its_command_stops_it(client, box):
    with pytest.raises(CommandNotFound):
        box.command("late").kill()
    with pytest.raises(Conflict):
        client._send(calls.execute(box.id, "late", "touch ran", {}))
    assert box.exec("test -e ran").exit_code == 1


def test_running_out_of_memory_is_a_result(box):
    hog = "import time; x = [b'x' * (8 << 20) for _ in range(50)]; time.sleep(600)"
    result = box.exec(["python3", "-c", hog], timeout=200, wall_clock=True)
    assert result.oom_killed and not result.ok and not result.timed_out
    assert box.exec(["echo", "alive"]).stdout == b"alive\n"


@pytest.mark.long_in_host
def test_peak_memory_is_the_commands_own(box):
    grow = "python3 -c 'kept = b\"x\" * (40 << 20)'; true"
    assert 40 * MIB < box.exec(grow).peak_memory < 60 * MIB
    assert 0 < box.exec(["true"]).peak_memory < 6 * MIB
    # The agent holds this output, and lends its memory to the next command's first moments.
    assert len(box.exec(["head", "-c", "9M", "/dev/zero"], max_output=9 * MIB).stdout) == 9 * MIB
    assert (box.exec(["true"]).peak_memory or 0) < 6 * MIB
    assert 40 * MIB < box.exec(grow).peak_memory < 60 * MIB
