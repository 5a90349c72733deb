"""A hold on a sandbox's PID 1, which is bubblewrap's child and so not the launcher's."""

import asyncio
import os
import signal
import socket
import struct
from contextlib import suppress

from sandboxd.guestlink import dial_unix

_CREDENTIALS = struct.Struct("iII")


class Init:
    def __init__(self, socket_path: str) -> None:
        self._dial = dial_unix(socket_path)
        #: Known once it has been dialled.
        self.pid = 0
        self._pidfd: int | None = None
        self._stopped = False

    async def dial(self) -> socket.socket:
        sock = await self._dial()
        if self._pidfd is None and not self._stopped:
            credentials = sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
            self.pid = _CREDENTIALS.unpack(credentials)[0]
            # It may be gone already, or outside this process's PID namespace.
            with suppress(OSError):
                self._pidfd = os.pidfd_open(self.pid)
        return sock

    async def stop(self) -> None:
        """Return once the whole sandbox is dead: PID 1 is the last to go, some time after bubblewrap."""
        self._stopped = True
        pidfd, self._pidfd = self._pidfd, None
        if pidfd is None:
            return
        loop = asyncio.get_running_loop()
        gone = asyncio.Event()
        loop.add_reader(pidfd, gone.set)
        try:
            with suppress(ProcessLookupError):
                signal.pidfd_send_signal(pidfd, signal.SIGKILL)
            await gone.wait()
        finally:
            loop.remove_reader(pidfd)
            os.close(pidfd)
