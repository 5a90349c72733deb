"""Ways to reach an agent."""

import asyncio
import os
import socket
from collections.abc import Awaitable, Callable

#: Gives a connected, non-blocking Unix socket. OSError means try again.
Dial = Callable[[], Awaitable[socket.socket]]

AGENT_PORT = 1024
_MAX_ANSWER = 32
_MAX_SOCKET_PATH = 107


def _connect(path: str) -> socket.socket:
    if len(os.fsencode(path)) > _MAX_SOCKET_PATH:
        target = os.open(path, os.O_PATH)
        try:
            return _connect(f"/proc/self/fd/{target}")
        finally:
            os.close(target)
    sock = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
    try:
        # A Unix socket connects at once or not at all.
        sock.connect(path)
    except OSError:
        sock.close()
        raise
    return sock


def dial_unix(path: str) -> Dial:
    """Reach an agent that listens on a Unix socket."""

    async def dial() -> socket.socket:
        return _connect(path)

    return dial


def dial_vsock(path: str) -> Dial:
    """Reach an agent through the Unix socket of Firecracker's vsock device."""

    async def dial() -> socket.socket:
        loop = asyncio.get_running_loop()
        sock = _connect(path)
        try:
            sock.send(b"CONNECT %d\n" % AGENT_PORT, socket.MSG_NOSIGNAL)
            answer = b""
            while b"\n" not in answer and len(answer) < _MAX_ANSWER:
                if not (part := await loop.sock_recv(sock, _MAX_ANSWER)):
                    break
                answer += part
            if not (answer.startswith(b"OK ") and answer.endswith(b"\n")):
                raise ConnectionRefusedError("the guest did not accept the vsock connection")
        except BaseException:
            sock.close()
            raise
        return sock

    return dial
