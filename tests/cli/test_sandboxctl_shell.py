import os
import pty
import signal
import subprocess
import termios

from tests.support.local import BIN


def test_a_shell_follows_the_window_passes_ctrl_c_and_restores_the_terminal(local_daemon, client):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(ours, (33, 99))
    before = termios.tcgetattr(theirs)

    def expect(wanted):
        seen = b""
        while wanted not in seen:
            seen += os.read(ours, 4096)

    streams = {"stdin": theirs, "stdout": theirs, "stderr": theirs}
    with subprocess.Popen([BIN / "sandboxctl", "shell"], env=local_daemon.env, **streams) as shell:
        try:
            expect(b"/workspace# ")
            os.write(ours, b"sh -c 'while :; do stty size; sleep 0.05; done'\r")
            expect(b"33 99")
            termios.tcsetwinsize(ours, (44, 111))
            shell.send_signal(signal.SIGWINCH)
            expect(b"44 111")
            os.write(ours, b"\x03")
            expect(b"/workspace# ")
            os.write(ours, b"exit 5\r")
            assert shell.wait() == 5
        finally:
            shell.kill()
    assert termios.tcgetattr(theirs) == before and client.list() == []
    os.close(ours)
    os.close(theirs)


def test_a_shell_without_a_terminal_says_what_to_use(ctl):
    assert "sandboxctl exec" in ctl.one_line("shell", status=125)
