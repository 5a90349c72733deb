"""Load a snapshot into a VMM that has just been spawned.

A load mostly waits, so it is a generator, and one thread can follow any number of them.
"""

import os
import re
import select
import socket
import time
from collections.abc import Generator
from contextlib import suppress

from sandboxd.host.jail import Jail, vcpu_threads

_MAX_REPLY = 4096
_CONTENT_LENGTH = re.compile(rb"(?i)content-length: *(\d{1,4})")
# Firecracker signals nothing when it listens. Short pauses at first keep a fast host fast.
_FIRST_PAUSE, _LONGEST_PAUSE = 0.001, 0.025

#: Seconds to pause for, or a socket that must become readable.
Wait = float | socket.socket
#: When the VMM began to listen, its answer, and its vCPUs' threads. None if the VMM died.
Loaded = tuple[float, str, tuple[int, ...]] | None
Load = Generator[Wait, None, Loaded]


def load(folder: str, pid: int, request: str) -> Load:
    jail, pause, answer = Jail(folder), _FIRST_PAUSE, b""
    with suppress(ProcessLookupError, ConnectionError):
        while not (api := _connect(jail)):
            if _has_died(pid):
                return None
            yield pause
            pause = min(1.25 * pause, _LONGEST_PAUSE)
        with api:
            listening = time.monotonic()
            api.sendall(request.encode())
            while not _is_whole(answer):
                yield api
                if not (part := api.recv(_MAX_REPLY)):
                    break
                answer += part
    return (listening, answer.decode(errors="replace"), vcpu_threads(pid)) if answer else None


def finish(steps: Load) -> Loaded:
    """Blocks."""
    try:
        while True:
            if isinstance(wait := next(steps), float):
                time.sleep(wait)
            else:
                select.select([wait], [], [])
    except StopIteration as end:
        loaded: Loaded = end.value
        return loaded


def _connect(jail: Jail) -> socket.socket | None:
    with suppress(FileNotFoundError, ConnectionRefusedError), jail.socket(Jail.API_SOCKET) as path:
        api = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        if not api.connect_ex(path):
            return api
        api.close()
    return None


def _has_died(pid: int) -> bool:
    death = select.poll()
    death.register(pidfd := os.pidfd_open(pid))
    try:
        return bool(death.poll(0))
    finally:
        os.close(pidfd)


def _is_whole(answer: bytes) -> bool:
    head, gap, body = answer.partition(b"\r\n\r\n")
    length = _CONTENT_LENGTH.search(head)
    return len(answer) >= _MAX_REPLY or (bool(gap) and len(body) >= (int(length[1]) if length else 0))
