"""Join a command in a sandbox to this process's streams and signals."""

import os
import select
import signal
import socket
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from queue import SimpleQueue

from sandboxd.client.blocking import finish
from sandboxd.client.calls import CHUNK, ExecOptions, new_id
from sandboxd.client.sync import Command, Sandbox
from sandboxd.client.transport import CLEAN_UP_WAIT
from sandboxd.errors import SandboxdError
from sandboxd.model.command import ExecResult

_PASSED_ON = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM)


def attach(
    sandbox: Sandbox, argv: Sequence[str], options: ExecOptions, *, stdin: bool, stream: bool
) -> ExecResult:
    """Run `argv` to its end. With `stream` its output goes to ours, uncut; else it is in the result."""
    stdin = stdin and _has_stdin()
    command_id = new_id()
    with killed_on_error(sandbox.command(command_id)), _caught_signals() as signals:
        command = finish(sandbox._start(command_id, argv, keep_stdin=stdin, lossless=stream, **options))
        failures: list[Exception] = []
        threading.Thread(target=_pass_signals, args=(signals, command), daemon=True).start()
        if stdin:
            threading.Thread(target=_pass_stdin, args=(command, failures), daemon=True).start()
        result = stream_output(command) if stream else command.wait()
    if failures and result.signal == signal.SIGKILL and not (result.crashed or result.timed_out):
        raise failures[0]
    return result


@contextmanager
def killed_on_error(command: Command) -> Iterator[None]:
    """Unless the block ends in order, a child process kills the command. That holds even after SIGKILL."""
    ours, theirs = socket.socketpair()
    if (pid := os.fork()) == 0:
        try:
            ours.close()
            os.setsid()  # a signal to our process group must spare it
            null = os.open(os.devnull, os.O_RDWR)
            for descriptor in {0, 1, 2} - {theirs.fileno()}:  # whoever reads our output waits for no child
                os.dup2(null, descriptor)
            theirs.recv(1)
            command.kill()
        finally:
            os._exit(0)
    theirs.close()
    with ours:
        try:
            yield
        except BaseException:
            ours.shutdown(socket.SHUT_WR)
            if select.select([ours], [], [], CLEAN_UP_WAIT)[0]:
                _reap(pid)
            raise
        _reap(pid)


def _reap(pid: int) -> None:
    with suppress(ProcessLookupError, ChildProcessError):  # where SIGCHLD is ignored, the kernel reaps
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)


def _has_stdin() -> bool:
    return sys.stdin is not None and not os.path.samestat(os.fstat(0), os.stat(os.devnull))


def stream_output(command: Command) -> ExecResult:
    for piece in command.output():
        for stream, data in ((sys.stdout, piece.stdout), (sys.stderr, piece.stderr)):
            if data and stream:
                stream.buffer.write(data)
                stream.buffer.flush()
    assert piece.result
    return piece.result


def _pass_stdin(command: Command, failures: list[Exception]) -> None:
    try:
        while chunk := _read_stdin():
            command.write_stdin(chunk)
        command.write_stdin(close=True)
    except (SandboxdError, OSError) as error:
        # A command must not go on with a hole in its input. If it has ended already, this does nothing.
        failures.append(error)
        with suppress(SandboxdError):
            command.kill()


def _read_stdin() -> bytes:
    # Not sys.stdin, whose lock this thread would hold while Python exits.
    try:
        return os.read(0, CHUNK)
    except OSError:
        if os.isatty(0):  # a background job
            return b""
        raise


def _pass_signals(signals: SimpleQueue[int], command: Command) -> None:
    number = signals.get()
    with suppress(SandboxdError):
        command.signal(number)


@contextmanager
def _caught_signals() -> Iterator[SimpleQueue[int]]:
    """The first signal is queued for the command. The second ends us, and with us the command."""
    signals: SimpleQueue[int] = SimpleQueue()
    caught = False

    def catch(number: int, _: object) -> None:
        nonlocal caught
        if caught:
            sys.exit(128 + number)
        caught = True
        signals.put(number)

    heeded = [number for number in _PASSED_ON if signal.getsignal(number) != signal.SIG_IGN]  # nohup
    before = {number: signal.signal(number, catch) for number in heeded}
    # Reading the terminal would stop a background job.
    signal.signal(signal.SIGTTIN, signal.SIG_IGN)
    try:
        yield signals
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
