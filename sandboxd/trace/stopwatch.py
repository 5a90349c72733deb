"""Splits a wait by what it was for. The parts are those of `culprits`."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager


class Stopwatch:
    """It always runs, so its parts add up to the time since it was made."""

    def __init__(self, part: str) -> None:
        self._parts: dict[str, float] = {}
        self._part, self._since = part, time.monotonic()

    def switch(self, part: str) -> None:
        now = time.monotonic()
        self._add(self._part, now - self._since)
        self._part, self._since = part, now

    def read(self) -> dict[str, float]:
        self.switch(self._part)
        return dict(self._parts)

    def take_in(self, spent: Mapping[str, float], then: str) -> None:
        """Another process has measured most of the time since the last switch, which is made to `then`."""
        for part, seconds in spent.items():
            self._add(part, seconds)
        self._since = min(self._since + sum(spent.values()), time.monotonic())
        self._part = then

    @contextmanager
    def following(self, other: "Stopwatch") -> Iterator[None]:
        """For a wait on another's work: the block's time goes to the parts that `other`'s goes to."""
        self.switch(self._part)
        before = other.read()
        try:
            yield
        finally:
            for part, seconds in other.read().items():
                if seconds > before.get(part, 0.0):
                    self._add(part, seconds - before.get(part, 0.0))
            self._since = time.monotonic()

    def _add(self, part: str, seconds: float) -> None:
        self._parts[part] = self._parts.get(part, 0.0) + seconds
