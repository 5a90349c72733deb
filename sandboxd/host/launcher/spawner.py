"""The launcher's end of guest/spawner.c, which forks at a tenth of the cost of forking Python."""

import os
import signal
import socket
import struct
from typing import Any

_HEADER = struct.Struct("4I1024s")
_ANSWER = struct.Struct("i")
_MOST_WORDS, _MOST_BYTES = 256, 16384


class Spawner:
    def __init__(self, agent: str) -> None:
        """Raises OSError if `agent` is missing, or of a release that has no spawner mode."""
        self._socket, its_end = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        actions = [(os.POSIX_SPAWN_DUP2, its_end.fileno(), 0), (os.POSIX_SPAWN_DUP2, 0, 2)]
        try:
            with its_end:
                os.posix_spawn(
                    agent,
                    [agent, "--spawner-1"],
                    {},
                    file_actions=actions,
                    setsid=True,
                    setsigdef=(signal.SIGPIPE, signal.SIGXFSZ),
                )
            if self._socket.recv(_ANSWER.size) != _ANSWER.pack(0):
                raise OSError(f"{agent} is no spawner")
        except OSError:
            self.close()
            raise

    def close(self) -> None:
        self._socket.close()

    def spawn(self, request: dict[str, Any], namespace: int | None, console: int) -> int | None:
        """As `spawn.spawn`. None if nothing was started, and the launcher must fork by itself."""
        words = [*request["argv"], *(f"{name}={value}" for name, value in request.get("env", {}).items())]
        text = os.fsencode("\0".join(words) + "\0")
        fits = len(text) <= _MOST_BYTES and text.count(0) == len(words) <= _MOST_WORDS
        if not fits or request.get("uid") is not None:
            return None
        descriptors = [console] if namespace is None else [console, namespace]
        cgroup = len(descriptors) if request.get("cgroup") else 0
        cpus = sum(1 << cpu for cpu in request.get("cpus") or ())
        mask = cpus.to_bytes(cpus.bit_length() // 8 + 1, "little")
        header = _HEADER.pack(namespace is not None, cgroup, bool(cpus), len(request["argv"]), mask)
        if cgroup:
            descriptors.append(os.open(request["cgroup"], os.O_PATH | os.O_DIRECTORY))
        try:
            socket.send_fds(self._socket, [header + text], descriptors)
        except ConnectionError:
            return None
        finally:
            if cgroup:
                os.close(descriptors[cgroup])
        if not (answer := self._socket.recv(_ANSWER.size)):
            raise OSError("the spawner has died")
        (pid,) = _ANSWER.unpack(answer)
        if pid < 0:
            raise OSError(-pid, os.strerror(-pid))
        return int(pid)
