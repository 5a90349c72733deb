"""Keeps leases alive, on threads for both clients, so that a busy event loop costs no lease."""

import math
import os
import threading
import time
from dataclasses import replace

from sandboxd.client import calls
from sandboxd.client.blocking import finish
from sandboxd.client.sync_transport import BlockingTransport
from sandboxd.errors import NodeLost, SandboxCrashed, SandboxLost, SandboxNotFound
from sandboxd.model.ids import tag_of
from sandboxd.model.sandbox import SandboxInfo

_THREADS_PER_HOST = 4
_ENDED = (SandboxNotFound, SandboxLost, SandboxCrashed)
# After each failure, so that thousands of leases do not flood a daemon that is in trouble.
_PAUSE = 0.01


class Renewer:
    """Each host has its own threads, so that the wait for one that is down costs no other host's leases."""

    def __init__(self, transport: BlockingTransport) -> None:
        self._transport = transport
        # By process too: a fork copies the locks, but neither the threads nor the duty.
        self._schedules: dict[tuple[int, str | None, int], Schedule] = {}

    def of(self, sandbox_id: str) -> "Schedule":
        key = os.getpid(), tag_of(sandbox_id), hash(sandbox_id) % _THREADS_PER_HOST
        return self._schedules.get(key) or self._schedules.setdefault(key, Schedule(self._transport))

    def close(self) -> None:
        for (pid, _, _), schedule in list(self._schedules.items()):
            if pid == os.getpid():
                schedule.close()
        finish(self._transport.close())


class Schedule:
    """The leases that one thread renews."""

    def __init__(self, transport: BlockingTransport) -> None:
        self._transport = transport
        self._changed = threading.Condition()
        self._due: dict[str, float] = {}
        self._ttls: dict[str, float] = {}
        self._wakes_at: float | None = None

    def add(self, info: SandboxInfo) -> None:
        with self._changed:
            self._due.setdefault(info.id, math.inf)
            self.update(info)

    def update(self, info: SandboxInfo) -> None:
        self._renew_within(info.id, _delay(info), info.ttl)

    def remove(self, sandbox_id: str) -> None:
        with self._changed:
            self._due.pop(sandbox_id, None)
            self._ttls.pop(sandbox_id, None)

    def close(self) -> None:
        with self._changed:
            self._due.clear()
            self._ttls.clear()
            self._changed.notify()

    def _renew_within(self, sandbox_id: str, seconds: float, ttl: float) -> None:
        """Never later than planned: the reply to an older renewal may come after that to a newer one."""
        with self._changed:
            if sandbox_id not in self._due:
                return
            due = self._due[sandbox_id] = min(self._due[sandbox_id], time.monotonic() + seconds)
            self._ttls[sandbox_id] = ttl
            if self._wakes_at is None:
                threading.Thread(target=self._run, name="sandboxd-renewer", daemon=True).start()
                self._wakes_at = due
            elif due < self._wakes_at:
                self._changed.notify()

    def _run(self) -> None:
        while lease := self._next():
            sandbox_id, ttl = lease
            try:
                call = replace(
                    calls.renew(sandbox_id, None), repeatable=False, overdue_after=min(ttl / 6, calls.PROMPT)
                )
                info = finish(self._transport.send(call))
                self._renew_within(sandbox_id, _delay(info), info.ttl)
            except Exception as error:
                # A lost host may come back. Of any other end, the owner's next call will say how it came.
                if isinstance(error, _ENDED) and not isinstance(error, NodeLost):
                    self.remove(sandbox_id)
                else:
                    self._renew_within(sandbox_id, min(ttl / 10, 1), ttl)
                    time.sleep(_PAUSE)

    def _next(self) -> tuple[str, float] | None:
        with self._changed:
            while self._due:
                sandbox_id = min(self._due, key=self._due.__getitem__)
                self._wakes_at = self._due[sandbox_id]
                if (delay := self._wakes_at - time.monotonic()) <= 0:
                    self._due[sandbox_id] = math.inf
                    return sandbox_id, self._ttls[sandbox_id]
                self._changed.wait(delay)
            self._wakes_at = None
            return None


def _delay(info: SandboxInfo) -> float:
    """A third of what is left, so that two renewals may fail. The bounds cover a skewed clock."""
    return min(info.ttl, max(info.expires_at - time.time(), min(info.ttl / 2, 1.0))) / 3
