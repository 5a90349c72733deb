"""The names that one guest has asked for."""

from collections import Counter

from sandboxd.model.network import LOG_ENTRIES, Attempt, NetworkLog
from sandboxd.model.text import printable


class Log:
    def __init__(self) -> None:
        self._counts: Counter[tuple[str, int | None, str, bool, str]] = Counter()
        self._truncated = False

    def add(self, host: str, port: int | None, protocol: str, allowed: bool, reason: str = "") -> None:
        key = printable(host[:253]), port, protocol, allowed, reason
        if key in self._counts or len(self._counts) < LOG_ENTRIES:
            self._counts[key] += 1
        else:
            self._truncated = True

    def read(self) -> NetworkLog:
        """In the order of their first attempts."""
        attempts = [
            Attempt(host=host, port=port, protocol=protocol, allowed=allowed, reason=reason, count=count)
            for (host, port, protocol, allowed, reason), count in self._counts.items()
        ]
        return NetworkLog(attempts, self._truncated)
