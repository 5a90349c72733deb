"""Descriptors that the main process hands to a worker: its share of the connections, and the probes' maps."""

import asyncio
import itertools
import socket
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

#: Begins a message with the probes' maps. Any other is the name of the listener that took a connection.
PROBES = "probes"
_MOST_DESCRIPTORS = 8
_ACCEPTS_AT_ONCE = 64
_PAUSE = 0.02


class Handover:
    """The main process keeps both ends, so what a dying worker has left unread goes to the next."""

    def __init__(self) -> None:
        self._ours, self.theirs = socket.socketpair(
            socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK
        )
        #: Whether a worker reads it.
        self.open = False

    def send(self, message: str, descriptors: Sequence[int]) -> bool:
        try:
            socket.send_fds(self._ours, [message.encode()], descriptors)
        except OSError:
            return False
        return True

    def close(self) -> None:
        self._ours.close()
        self.theirs.close()


def receive_all(sock: socket.socket, take: Callable[[str, list[int]], None]) -> None:
    with suppress(BlockingIOError):
        while (received := socket.recv_fds(sock, 256, _MOST_DESCRIPTORS, socket.MSG_CMSG_CLOEXEC))[0]:
            take(received[0].decode(), received[1])


class Dealer:
    """Deals connections out in turn. Workers that accepted by themselves would get very unequal shares."""

    def __init__(self, listeners: Mapping[str, socket.socket], hands: Sequence[Handover]) -> None:
        self._listeners, self._count, self._hands = listeners, len(hands), itertools.cycle(hands)
        self._loop = asyncio.get_running_loop()
        self._waiting: deque[tuple[str, socket.socket]] = deque()
        self._timer: asyncio.TimerHandle | None = None
        self._go_on()

    def close(self) -> None:
        self._stop_accepting()
        if self._timer:
            self._timer.cancel()
        self._deal()
        for _, connection in self._waiting:
            connection.close()

    def _accept(self, name: str) -> None:
        for _ in range(_ACCEPTS_AT_ONCE):
            try:
                self._waiting.append((name, self._listeners[name].accept()[0]))
            except (BlockingIOError, ConnectionError):
                return
            except OSError:  # out of descriptors
                self._pause()
                return
            if not self._deal():
                self._pause()
                return

    def _deal(self) -> bool:
        while self._waiting:
            name, connection = self._waiting[0]
            hands = itertools.islice(self._hands, self._count)
            if not any(hand.open and hand.send(name, [connection.fileno()]) for hand in hands):
                return False
            self._waiting.popleft()[1].close()
        return True

    def _pause(self) -> None:
        """New connections wait in the listeners' queues meanwhile."""
        self._stop_accepting()
        self._timer = self._loop.call_later(_PAUSE, self._go_on)

    def _go_on(self) -> None:
        if not self._deal():
            self._pause()
            return
        for name, listener in self._listeners.items():
            listener.setblocking(False)
            self._loop.add_reader(listener.fileno(), self._accept, name)

    def _stop_accepting(self) -> None:
        for listener in self._listeners.values():
            self._loop.remove_reader(listener.fileno())
