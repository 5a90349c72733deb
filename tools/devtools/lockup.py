"""Tells a dead test host from a slow one."""

import re

from .errors import ToolError, tail
from .machine import CONSOLE, live_pid

# Not "soft lockup" or an RCU stall: a busy machine starves QEMU into those, and the host recovers.
FATAL = re.compile(r"Kernel panic - not syncing.*|Watchdog detected hard LOCKUP.*|You are in emergency mode")


class HostLost(ToolError):
    def __init__(self, cause: str) -> None:
        super().__init__(f"the test host {cause}; `tools/testhost up` boots a new one", tail(_console()))


def _console() -> str:
    try:
        with CONSOLE.open("rb") as file:
            file.seek(max(0, CONSOLE.stat().st_size - (64 << 10)))
            return file.read().decode(errors="replace")
    except FileNotFoundError:
        return ""


def fatal_line(console: str) -> str | None:
    match = FATAL.search(console)
    return match[0].strip() if match else None


def check_alive() -> None:
    if line := fatal_line(_console()):
        raise HostLost(f"locked up ({line})")
    if live_pid() is None:
        raise HostLost("is gone (QEMU ended)")
