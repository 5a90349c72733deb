"""A restorer's loop. It imports little, since every start of the daemon waits for it."""

import json
import os
import re
import select
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from sandboxd.host.jail import Jail, vcpu_threads

# The threads mostly wait: for a VMM, or for the disk.
_THREADS = 256
_MAX_REPLY = 4096


def populate(folder: str, shared: dict[str, str], scratch: str, uid: int) -> None:
    Jail(Path(folder)).populate(shared, scratch, uid)


def remove(folder: str) -> None:
    Jail(Path(folder)).remove()


def load(folder: str, pid: int, request: str) -> tuple[float, str, tuple[int, ...]] | None:
    """When the VMM began to listen, its answer, and its vCPUs' threads. None if the VMM died."""
    with suppress(ProcessLookupError, ConnectionError), _connect(Jail(Path(folder)), pid) as api:
        listening, answer = time.monotonic(), b""
        api.sendall(request.encode())
        while not _is_whole(answer) and (part := api.recv(_MAX_REPLY)):
            answer += part
        if answer:
            return listening, answer.decode(errors="replace"), vcpu_threads(pid)
    return None


def _is_whole(answer: bytes) -> bool:
    head, gap, body = answer.partition(b"\r\n\r\n")
    length = re.search(rb"(?i)content-length: *(\d{1,4})", head)
    return len(answer) >= _MAX_REPLY or (bool(gap) and len(body) >= (int(length[1]) if length else 0))


def _connect(jail: Jail, pid: int) -> socket.socket:
    """Firecracker signals nothing when it listens. Short steps at first keep a fast host fast."""
    death, delay = select.poll(), 1.0
    death.register(pidfd := os.pidfd_open(pid))
    try:
        while not death.poll(delay):
            with suppress(FileNotFoundError, ConnectionRefusedError), jail.socket(Jail.API_SOCKET) as path:
                api = socket.socket(socket.AF_UNIX)
                if not api.connect_ex(path):
                    return api
                api.close()
            delay = min(delay * 1.25, 25.0)
    finally:
        os.close(pidfd)
    raise ProcessLookupError


_OPERATIONS: dict[str, Callable[..., object]] = {"populate": populate, "load": load, "remove": remove}


def main() -> None:
    # The daemon decides when this process ends, and may still have jails to delete.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    daemon, send_lock = socket.socket(fileno=0), threading.Lock()

    def serve(serial: int, op: str, *arguments: Any) -> None:
        try:
            reply = [serial, _OPERATIONS[op](*arguments), None]
        except OSError as error:
            reply = [serial, None, [error.errno, error.strerror or str(error), error.filename]]
        except Exception as error:
            reply = [serial, None, [None, repr(error), None]]
        with send_lock, suppress(ConnectionError):
            daemon.sendall(json.dumps(reply, default=str).encode() + b"\n")

    threads = ThreadPoolExecutor(_THREADS)
    with suppress(ConnectionError):
        for line in sys.stdin.buffer:
            if line.endswith(b"\n"):
                threads.submit(serve, *json.loads(line))
    # Not waiting for the threads: none may still be changing a jail when the next daemon starts.
    os._exit(0)
