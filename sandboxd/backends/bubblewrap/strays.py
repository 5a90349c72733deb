"""Bubblewrap's processes, found through /proc: one whose parent died early is nobody's child."""

import os
import re
import signal
from contextlib import suppress
from pathlib import Path


class Strays:
    def __init__(self, jails: Path) -> None:
        self._link = re.compile(rb"\0--bind\0%b/(sb-[0-9a-f-]+)\0/link\0" % re.escape(bytes(jails)))
        self._seen: dict[str, list[int]] = {}

    def survey(self) -> list[str]:
        """The ids of all sandboxes that have such a process, stray or not. Blocks."""
        seen: dict[str, list[int]] = {}
        for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
            if sandbox_id := self._sandbox_of(pid):
                seen.setdefault(sandbox_id, []).append(pid)
        self._seen = seen
        return list(seen)

    def kill(self, sandbox_id: str) -> None:
        """Those that the last survey saw."""
        for pid in self._seen.pop(sandbox_id, ()):
            with suppress(ProcessLookupError):
                pidfd = os.pidfd_open(pid)
                try:
                    if self._sandbox_of(pid) == sandbox_id:  # the number may have been used again
                        signal.pidfd_send_signal(pidfd, signal.SIGKILL)
                finally:
                    os.close(pidfd)

    def _sandbox_of(self, pid: int) -> str | None:
        with suppress(OSError), open(f"/proc/{pid}/cmdline", "rb", buffering=0) as file:
            if match := self._link.search(file.read(1 << 14)):
                return match[1].decode()
        return None
