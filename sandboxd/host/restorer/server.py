"""A restorer's loop. It imports little, since every start of the daemon waits for it.

Threads that run side by side hand the interpreter's lock over at each system call, which costs more than the
calls do. So this thread follows every load, and one more does the file work unless that backs up.
"""

import heapq
import json
import os
import select
import signal
import socket
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

from sandboxd.host.jail import Jail
from sandboxd.host.restorer.load import Load, load

_MOST_THREADS = 256
# File work that has waited this long stands behind a slow disk or a large copy, and gets another thread.
_BACKED_UP = 0.005
_FILE_WORK: dict[str, Callable[..., None]] = {"populate": Jail.populate, "remove": Jail.remove}


def _failure(error: Exception) -> list[object]:
    if isinstance(error, OSError):
        return [error.errno, error.strerror or str(error), error.filename and str(error.filename)]
    return [None, repr(error), None]


class _FileThreads:
    def __init__(self, reply: Callable[[int, object, object], None]) -> None:
        #: Each request, with when it came.
        self.waiting: deque[tuple[float, list[Any]]] = deque()
        self._reply = reply
        self._calls: SimpleQueue[None] = SimpleQueue()
        self._count = 0
        #: An item for each thread that rests. A list, since its changes are atomic.
        self._resting: list[None] = []

    def staff(self) -> None:
        """Set a thread to work if none is working, or if the work has backed up."""
        try:
            waited = time.monotonic() - self.waiting[0][0]
        except IndexError:
            return
        if len(self._resting) < self._count and waited < _BACKED_UP:
            return
        if self._resting:
            self._resting.pop()
            self._calls.put(None)
        elif self._count < _MOST_THREADS:
            self._count += 1
            threading.Thread(target=self._work, daemon=True).start()

    def _work(self) -> None:
        while True:
            try:
                _, (serial, op, folder, *arguments) = self.waiting.popleft()
            except IndexError:
                self._resting.append(None)
                self._calls.get()
                continue
            try:
                _FILE_WORK[op](Jail(folder), *arguments)
            except Exception as error:
                self._reply(serial, None, _failure(error))
            else:
                self._reply(serial, None, None)


class _Server:
    def __init__(self, daemon: socket.socket) -> None:
        self._daemon, self._sending = daemon, threading.Lock()
        self._inbox = b""
        self._files = _FileThreads(self._reply)
        self._poll = select.poll()
        #: Loads with their serials: by when their pause ends, and by the socket that they wait on.
        self._paused: list[tuple[float, int, Load]] = []
        self._reading: dict[int, tuple[int, Load]] = {}

    def serve(self) -> None:
        """Ends with a ConnectionError."""
        self._poll.register(self._daemon, select.POLLIN)
        while True:
            for descriptor, _ in self._poll.poll(self._milliseconds_free()):
                if descriptor in self._reading:
                    self._poll.unregister(descriptor)
                    self._advance(*self._reading.pop(descriptor))
                else:
                    self._receive()
            now = time.monotonic()
            while self._paused and self._paused[0][0] <= now:
                self._advance(*heapq.heappop(self._paused)[1:])
            self._files.staff()

    def _milliseconds_free(self) -> float | None:
        ends = [self._paused[0][0] - time.monotonic()] if self._paused else []
        ends += [_BACKED_UP] if self._files.waiting else []
        return max(0.0, 1e3 * min(ends)) if ends else None

    def _receive(self) -> None:
        if not (data := self._daemon.recv(1 << 16)):
            raise ConnectionResetError
        *lines, self._inbox = (self._inbox + data).split(b"\n")
        for request in json.loads(b"[%s]" % b",".join(lines)):
            if request[1] == "load":
                self._advance(request[0], load(*request[2:]))
            else:
                self._files.waiting.append((time.monotonic(), request))

    def _advance(self, serial: int, steps: Load) -> None:
        try:
            wait = next(steps)
        except StopIteration as end:
            self._reply(serial, end.value, None)
        except Exception as error:
            self._reply(serial, None, _failure(error))
        else:
            if isinstance(wait, float):
                heapq.heappush(self._paused, (time.monotonic() + wait, serial, steps))
            else:
                self._poll.register(wait, select.POLLIN)
                self._reading[wait.fileno()] = serial, steps

    def _reply(self, serial: int, result: object, failure: object) -> None:
        line = json.dumps([serial, result, failure]).encode() + b"\n"
        with self._sending, suppress(ConnectionError):
            self._daemon.sendall(line)


def main() -> None:
    # The daemon decides when this process ends, and may still have jails to delete.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    with suppress(ConnectionError):
        _Server(socket.socket(fileno=0)).serve()
    # Not waiting for the threads: none may still be changing a jail when the next daemon starts.
    os._exit(0)
