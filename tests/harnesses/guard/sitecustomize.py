"""Loaded into each harness's Python. It may reach only DOCKER_HOST and the loopback."""

import os
import sys

_LOOPBACK = ("127.0.0.1", "::1", "localhost", None)


def _check(event, arguments):
    if event in ("socket.connect", "socket.sendto"):
        target = arguments[1]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        target = arguments
    else:
        return
    if not (
        target[0] in _LOOPBACK
        if isinstance(target, tuple)
        else os.environ["DOCKER_HOST"] == f"unix://{target}"
    ):
        with open(os.environ["REFUSED_ADDRESSES"], "a") as file:
            print(target, file=file)
        raise PermissionError(f"the test allows no connection to {target}")


sys.addaudithook(_check)
