"""Times a create and its first command, the same way for any version of the daemon.

Runs on the host under test, with the standard library alone: `python3 first_result.py SOCKET CREATE ARGV`.
The last two are JSON. As a program, it first waits for the host to fall idle.
"""

import base64
import http.client
import json
import socket
import sys
import time
from pathlib import Path
from typing import Any

_IDLE_TICKS, _WINDOW, _PATIENCE = 12, 0.5, 20


def _post(connection: http.client.HTTPConnection, path: str, body: object) -> Any:
    connection.request("POST", path, json.dumps(body), {"Content-Type": "application/json"})
    reply = connection.getresponse()
    answer = json.load(reply)
    if reply.status >= 300:
        raise RuntimeError(f"{path}: {answer}")
    return answer


def _pss(pid: int) -> int:
    """Of a process and its descendants, in bytes."""
    own = Path(f"/proc/{pid}/smaps_rollup").read_text().partition("\nPss:")[2].split()[0]
    children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    return 1024 * int(own) + sum(_pss(int(child)) for child in children)


def first_result(path: str, create: dict[str, Any], argv: list[str]) -> dict[str, Any]:
    """`pss` is the sandbox's memory after the command."""
    connection = http.client.HTTPConnection("localhost")
    connection.sock = socket.socket(socket.AF_UNIX)
    connection.sock.connect(path)
    began = time.monotonic()
    box = _post(connection, "/v1/sandboxes", {**create, "timeout": 3600})
    result = _post(connection, f"/v1/sandboxes/{box['id']}/exec", {"command": argv})
    seconds, pss = time.monotonic() - began, _pss(box["pid"])
    connection.request("DELETE", f"/v1/sandboxes/{box['id']}")
    connection.getresponse().read()
    connection.close()
    if result["exit_code"]:
        raise RuntimeError(f"{argv} failed: {result}")
    said = base64.b64decode(result["stdout"]).decode()
    return {"seconds": seconds, "pss": pss, "said": said, "stages": box["stages"], "hit": box["pool_hit"]}


def _wait_until_idle() -> None:
    def busy() -> int:
        user, nice, system = map(int, Path("/proc/stat").read_text().split()[1:4])
        return user + nice + system

    for _ in range(int(_PATIENCE / _WINDOW)):
        before = busy()
        time.sleep(_WINDOW)
        if busy() - before <= _IDLE_TICKS:
            return


if __name__ == "__main__":
    _wait_until_idle()
    print(json.dumps(first_result(sys.argv[1], *map(json.loads, sys.argv[2:]))))
