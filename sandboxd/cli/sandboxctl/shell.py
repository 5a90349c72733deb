"""`sandboxctl shell`."""

import os
import signal
import sys
import termios
import threading
import tty
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from queue import SimpleQueue
from typing import NoReturn

import click

from sandboxd.cli import output
from sandboxd.cli.sandboxctl.attach import killed_on_error, stream_output
from sandboxd.cli.sandboxctl.progress import showing_build
from sandboxd.cli.sandboxctl.run_exec import HELD_TTL, OWN_FAILURE
from sandboxd.cli.sandboxctl.shared import Pairs, connect, process_options
from sandboxd.client.calls import CHUNK
from sandboxd.client.sync import Command
from sandboxd.errors import DaemonUnavailable, InvalidRequest, SandboxdError

_BEST_SHELL = "command -v bash >/dev/null && exec bash; exec sh"


@output.command(
    failure=OWN_FAILURE,
    examples="""
        sandboxctl shell
        sandboxctl shell --template swe
        sandboxctl shell $id --user user
    """,
)
@click.argument("sandbox_id", metavar="[ID]", required=False)
@click.option("-t", "--template", metavar="NAME", help="What a new sandbox starts as. Default: python.")
@process_options
def shell(
    sandbox_id: str | None, template: str | None, env: Pairs, workdir: str | None, user: str | None
) -> NoReturn:
    """Open a shell in a sandbox, on a terminal.

    Without ID, it is a new sandbox, which ends with the shell. The exit status is the shell's.
    """
    if sandbox_id is not None and template:
        raise click.UsageError("give an ID or --template, not both")
    if not (os.isatty(0) and os.isatty(1)):
        raise InvalidRequest("a shell needs a terminal", "for a script, use `sandboxctl exec` or `run`")
    with ExitStack() as stack:
        if sandbox_id is None:
            with showing_build(client := connect(), template := template or "python"):
                sandbox = stack.enter_context(client.create(template, ttl=HELD_TTL))
        else:
            sandbox = connect().get(sandbox_id)
        variables = {"TERM": os.environ.get("TERM") or "xterm", **dict(env)}
        command = sandbox.start(
            _BEST_SHELL, env=variables, cwd=workdir, user=user, terminal=_size(), lossless=True
        )
        with _joined(command), killed_on_error(command):
            result = stream_output(command)
    if result.crashed:
        output.note("the sandbox crashed")
    sys.exit(result.exit_code)


def _size() -> tuple[int, int]:
    columns, rows = os.get_terminal_size(1)
    return rows or 24, columns or 80


@contextmanager
def _joined(command: Command) -> Iterator[None]:
    """Every key goes to the command, Ctrl-C too, and so does the window's size."""
    modes = termios.tcgetattr(0)
    resized: SimpleQueue[None] = SimpleQueue()

    def pass_keys() -> None:
        with suppress(SandboxdError, OSError):
            while keys := os.read(0, CHUNK):
                with suppress(DaemonUnavailable):  # keys typed during a restart are lost
                    command.write_stdin(keys)

    def pass_sizes() -> None:
        with suppress(SandboxdError, OSError):
            while True:
                resized.get()
                command.resize(*_size())

    signal.signal(signal.SIGWINCH, lambda *_: resized.put(None))
    tty.setraw(0, termios.TCSANOW)
    try:
        for target in (pass_keys, pass_sizes):
            threading.Thread(target=target, daemon=True).start()
        yield
    finally:
        with suppress(termios.error):  # the window was closed
            termios.tcsetattr(0, termios.TCSADRAIN, modes)
