"""Terminals, and a memory limit for one command."""

import pytest

from sandboxd import LimitExceeded
from sandboxd.model.units import GIB, MIB

HOLD = "import time; data = b'x' * ({} << 20); time.sleep({}); print('held')"


def read_until(pieces, wanted):
    seen = b""
    while wanted not in seen:
        seen += next(pieces).stdout
    return seen


def test_a_terminal_has_a_size_echoes_and_interrupts(box):
    shell = box.start(["sh", "-i"], terminal=(31, 97), env={"PS1": "ready>"}, lossless=True)
    pieces = shell.output()
    read_until(pieces, b"ready>")
    shell.write_stdin("stty size </dev/tty\n")
    assert b"stty size" in read_until(pieces, b"31 97\r\n")
    shell.resize(50, 132)
    shell.write_stdin("sh -c 'stty size >&2; exec sleep 600'\n")
    read_until(pieces, b"50 132\r\n")
    shell.write_stdin("\x03")
    read_until(pieces, b"ready>")
    shell.write_stdin("exit 7\n")
    assert list(pieces)[-1].result.exit_code == 7


@pytest.mark.parametrize("lossless", [False, True])
def test_a_terminal_loses_no_output_at_the_exit_though_a_child_holds_it(box, lossless):
    options = {"lossless": True, "max_output": 2048} if lossless else {}
    command = box.start("trap '' HUP; sleep 600 & head -c 30000 /dev/zero", terminal=(24, 80), **options)
    assert b"".join(piece.stdout for piece in command.output()) == bytes(30000)
    command.kill()


def test_a_memory_limit_holds_for_its_command_alone(box):
    over = box.exec(["python3", "-c", HOLD.format(20, 60)], memory_limit=12 * MIB)
    assert (over.oom_killed, over.stdout) == (True, b"")
    assert box.exec(["python3", "-c", HOLD.format(2, 0.1)], memory_limit=12 * MIB).stdout == b"held\n"
    assert box.exec(["python3", "-c", HOLD.format(20, 0.1)]).stdout == b"held\n"


def test_a_memory_limit_that_the_sandbox_cannot_give_is_refused(box):
    with pytest.raises(LimitExceeded, match="more than the sandbox has"):
        box.exec("true", memory_limit=GIB)
