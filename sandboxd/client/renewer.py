"""Keep a blocking client's leases alive."""

import math
import os
import threading
import time
from collections.abc import Callable

from sandboxd.client.handles import renewal_delay
from sandboxd.errors import DaemonUnavailable, HostError, HostOverloaded, SandboxdError
from sandboxd.model.ids import tag_of
from sandboxd.model.sandbox import SandboxInfo


class Renewer:
    """A thread for each node, so that the wait for one that is down costs no other node's leases."""

    def __init__(self, renew: Callable[[str], SandboxInfo]) -> None:
        self._renew = renew
        self._nodes: dict[str | None, _NodeRenewer] = {}

    def add(self, info: SandboxInfo) -> None:
        self._of(info.id).add(info)

    def update(self, info: SandboxInfo) -> None:
        self._of(info.id).update(info)

    def remove(self, sandbox_id: str) -> None:
        self._of(sandbox_id).remove(sandbox_id)

    def close(self) -> None:
        for renewer in list(self._nodes.values()):
            renewer.close()

    def _of(self, sandbox_id: str) -> "_NodeRenewer":
        tag = tag_of(sandbox_id)
        return self._nodes.get(tag) or self._nodes.setdefault(tag, _NodeRenewer(self._renew))


class _NodeRenewer:
    def __init__(self, renew: Callable[[str], SandboxInfo]) -> None:
        self._renew = renew
        self._reset()

    def _reset(self) -> None:
        self._pid = os.getpid()
        self._changed = threading.Condition()
        self._due: dict[str, float] = {}
        self._wakes_at: float | None = None

    def add(self, info: SandboxInfo) -> None:
        if self._pid != os.getpid():  # a fork copies neither the thread nor the duty
            self._reset()
        with self._changed:
            due = self._due[info.id] = time.monotonic() + renewal_delay(info)
            if self._wakes_at is None:
                self._wakes_at = due
                threading.Thread(target=self._run, name="sandboxd-renewer", daemon=True).start()
            elif due < self._wakes_at:
                self._changed.notify()

    def update(self, info: SandboxInfo) -> None:
        with self._changed:
            if info.id in self._due:
                self.add(info)

    def remove(self, sandbox_id: str) -> None:
        with self._changed:
            self._due.pop(sandbox_id, None)

    def close(self) -> None:
        with self._changed:
            self._due.clear()
            self._changed.notify()

    def _run(self) -> None:
        while sandbox_id := self._next():
            try:
                self.update(self._renew(sandbox_id))
            except (DaemonUnavailable, HostError, HostOverloaded):
                time.sleep(1)
            except SandboxdError:  # it has ended, and the owner's next call will say how
                self.remove(sandbox_id)

    def _next(self) -> str | None:
        with self._changed:
            while self._due:
                sandbox_id = min(self._due, key=self._due.__getitem__)
                self._wakes_at = self._due[sandbox_id]
                if (delay := self._wakes_at - time.monotonic()) <= 0:
                    self._wakes_at = -math.inf
                    return sandbox_id
                self._changed.wait(delay)
            self._wakes_at = None
            return None
