"""For tests of a daemon that has workers."""

from contextlib import ExitStack, contextmanager

import psutil

from sandboxd.workers import WORKER_VARIABLE


@contextmanager
def one_on_each(daemon, count=2):
    """Clients, each with its connection to another worker."""
    with ExitStack() as stack:
        clients = [stack.enter_context(daemon.client()) for _ in range(count)]
        for client in clients:
            client.status()
        yield clients


def worker_processes(daemon):
    """Of a local daemon, the oldest first."""
    found = []
    for child in psutil.Process(daemon.process.pid).children():
        try:
            if WORKER_VARIABLE in child.environ():
                found.append(child)
        except psutil.Error:  # it has just ended
            continue
    return sorted(found, key=lambda process: process.pid)
