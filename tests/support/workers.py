"""The processes of a daemon that has workers."""

import psutil

from sandboxd.workers import WORKER_VARIABLE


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
