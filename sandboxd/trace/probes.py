"""The daemon's side of the probe process (bpf/loader.py): start it, map its counters, and retry it."""

import asyncio
import json
import os
import socket
import subprocess
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from sandboxd.host import journal
from sandboxd.model.status import ProbeStatus
from sandboxd.trace.counters import MAX_ROWS, SIZES, Counters

_VERSION = 1
_LONGEST_RETRY = 300.0
_ROWS_PER_CPU = 64


class _Failed(Exception):
    pass


def loader_command() -> list[str]:
    """BCC comes with the distribution's Python. The sources are in a wheel, a checkout or a package."""
    places = [parent / "bpf/loader.py" for parent in Path(__file__).parents[1:4]]
    return ["/usr/bin/python3", "-I", str(next(filter(Path.exists, places), places[0]))]


def _possible_cpus() -> int:
    return int(Path("/sys/devices/system/cpu/possible").read_text().replace("-", ",").split(",")[-1]) + 1


class Probes:
    """`changed` is called whenever `counters` is set or cleared. `part` is as for `Counters`."""

    def __init__(
        self,
        command: Sequence[str],
        changed: Callable[[], None],
        first_retry: float = 2.0,
        part: tuple[int, int] = (0, 1),
    ) -> None:
        #: In a worker, which can only `borrow` them.
        self.lenders_status: ProbeStatus | None = None
        self._part = part
        self._descriptors: list[int] = []
        # Sandboxes are not spread evenly over the processes.
        rows = max(1024, _ROWS_PER_CPU * (os.cpu_count() or 1)) * min(part[1], 2)
        self._rows = min(rows, MAX_ROWS)
        self.counters: Counters | None = None
        self.failures = 0
        self._command = command
        self._changed = changed
        self._first_retry = first_retry
        self._wanted = False
        self._failure: str | None = None
        self._slots: Path | None = None
        self._link: socket.socket | None = None
        self._task: asyncio.Task[None] | None = None

    def status(self) -> ProbeStatus:
        if self.lenders_status:
            return self.lenders_status
        if not self._wanted:
            return ProbeStatus(state="off", reason="trace.probes is false")
        if self.counters:
            return ProbeStatus(state="on")
        if self._failure:
            return ProbeStatus(state="failed", reason=self._failure)
        return ProbeStatus(state="starting", reason="BCC is compiling them")

    def want(self, wanted: bool) -> None:
        """Unwanted probes are detached but stay compiled, so that they come back at once."""
        if wanted == self._wanted:
            return
        self._wanted = wanted
        self._publish(None)
        self._send(attach=wanted)
        if wanted and (self._task is None or self._task.done()):
            self._task = asyncio.create_task(self._supervise())

    def set_slots(self, cgroup: Path) -> None:
        """What runs below `cgroup`, and is no leased sandbox, counts as the pool's refill."""
        if cgroup != self._slots:
            self._slots = cgroup
            self._send(slots=str(cgroup))

    def descriptors(self) -> list[int]:
        """Of the maps, while the probes count."""
        return self._descriptors if self.counters else []

    def borrow(self, descriptors: list[int]) -> None:
        """Use the main process's `descriptors`, and close them."""
        self._publish(None)
        try:
            if descriptors:
                self._publish(self._map(descriptors))
        finally:
            for descriptor in descriptors:
                os.close(descriptor)

    async def close(self) -> None:
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])

    def _map(self, descriptors: list[int]) -> Counters:
        by_name = dict(zip(SIZES, descriptors, strict=True))
        return Counters.from_descriptors(by_name, self._rows, _possible_cpus(), self._part)

    def _publish(self, counters: Counters | None) -> None:
        if counters is not self.counters:
            self.counters = counters
            self._changed()

    def _send(self, **request: object) -> None:
        # `_serve` notices if the probe process has ended.
        with suppress(OSError):
            if self._link:
                self._link.send(json.dumps(request).encode())

    async def _supervise(self) -> None:
        delay = self._first_retry
        while self._wanted:
            began = time.monotonic()
            try:
                await self._run()
            except (_Failed, OSError, ValueError) as error:
                self.failures += 1
                if str(error) != self._failure:
                    journal.log("warning", "probes_failed", f"timing is partial for now: {error}")
                self._failure = str(error)
            if time.monotonic() - began > _LONGEST_RETRY:
                delay = self._first_retry
            await asyncio.sleep(delay)
            delay = min(delay * 3, _LONGEST_RETRY)

    async def _run(self) -> None:
        ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with ours:
            with theirs:
                argv = [*self._command, str(self._rows), str(_possible_cpus()), str(os.getpid())]
                process = subprocess.Popen(
                    argv, stdin=theirs.fileno(), env={"PATH": "/usr/sbin:/usr/bin:/sbin:/bin"}
                )
            ours.setblocking(False)
            try:
                with suppress(EOFError, ConnectionError):
                    await self._serve(ours)
            finally:
                self._link = None
                self._publish(None)
                while self._descriptors:
                    os.close(self._descriptors.pop())
                process.kill()
                code = await asyncio.to_thread(process.wait)
        how = f"signal {-code}" if code < 0 else f"status {code}"
        raise _Failed(f"the probe process ended with {how}; it will be started again")

    async def _serve(self, link: socket.socket) -> None:
        hello, self._descriptors = await _receive(link)
        if hello.get("version") != _VERSION or hello.get("maps") != SIZES:
            raise _Failed("the probes are of another version than the daemon; restart sandboxd")
        by_name = dict(zip(hello["maps"], self._descriptors, strict=True))
        self._descriptors = [by_name[name] for name in SIZES]
        counters = self._map(self._descriptors)
        self._link = link
        if self._slots:
            self._send(slots=str(self._slots))
        self._send(attach=self._wanted)
        while True:
            reply, _ = await _receive(link)
            self._failure = None
            self._publish(counters if reply["attached"] and self._wanted else None)
            journal.log("info", "probes", f"the probes are {'on' if reply['attached'] else 'off'}")


async def _receive(link: socket.socket) -> tuple[dict[str, Any], list[int]]:
    loop, readable = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(link.fileno(), readable.set)
    try:
        await readable.wait()
    finally:
        loop.remove_reader(link.fileno())
    packet, descriptors, _, _ = socket.recv_fds(link, 8192, len(SIZES))
    if not packet:
        raise EOFError
    message = json.loads(packet)
    if "error" in message:
        raise _Failed(message["error"])
    return message, descriptors
