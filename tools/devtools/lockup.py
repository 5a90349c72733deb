"""Tells a dead test host from a slow one."""

import os
import re
from pathlib import Path

from .errors import ToolError, tail
from .machine import CONSOLE, FIRST, PIDFILE, live_pid

# Not "soft lockup" or an RCU stall: a busy machine starves QEMU into those, and the host recovers.
FATAL = re.compile(r"Kernel panic - not syncing.*|Watchdog detected hard LOCKUP.*|You are in emergency mode")


class HostLost(ToolError):
    def __init__(self, cause: str, folder: Path) -> None:
        super().__init__(
            f"the test host {cause}; `tools/testhost up` boots a new one", tail(_console(folder))
        )


def _console(folder: Path) -> str:
    try:
        with (folder / CONSOLE).open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - (64 << 10)))
            return file.read().decode(errors="replace")
    except FileNotFoundError:
        return ""


def fatal_line(console: str) -> str | None:
    match = FATAL.search(console)
    return match[0].strip() if match else None


def check_alive(folder: Path = FIRST) -> None:
    if line := fatal_line(_console(folder)):
        raise HostLost(f"locked up ({line})", folder)
    if live_pid(folder / PIDFILE) is None:
        raise HostLost("is gone (QEMU ended)", folder)
