"""A local port that leads to one in a sandbox. It goes through the API, so it needs no network policy."""

import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Self

from sandboxd.client.calls import CHUNK
from sandboxd.client.handles import Command
from sandboxd.errors import InvalidRequest, SandboxdError
from sandboxd.model.network import AGENT


class Forward:
    """Serves on threads of its own until it is closed. `error` says why the last connection failed."""

    def __init__(self, start: Callable[..., Command], port: int, local_port: int, host: str) -> None:
        if not (0 < port < 65536 and 0 <= local_port < 65536):
            raise InvalidRequest(
                f"there is no port {local_port if 0 < port < 65536 else port}", "use 1 to 65535"
            )
        self.error: str | None = None
        self._start = start
        self._guest_port = port
        self._listener = socket.create_server((host, local_port))
        self._connections: dict[socket.socket, Command | None] = {}
        self.host, self.port = self._listener.getsockname()
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        for sock in (self._listener, *list(self._connections)):
            with suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        for command in list(self._connections.values()):
            _kill(command)

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                connection, _ = self._listener.accept()
                self._connections[connection] = None
                threading.Thread(target=self._serve, args=(connection,), daemon=True).start()

    def _serve(self, connection: socket.socket) -> None:
        command = None
        try:
            argv = [AGENT, "--connect", str(self._guest_port)]
            command = self._start(
                argv, user="root", cwd="/", keep_stdin=True, lossless=True, max_output=CHUNK
            )
            self._connections[connection] = command
            threading.Thread(target=self._send, args=(connection, command), daemon=True).start()
            for piece in command.output():
                connection.sendall(piece.stdout)
                if piece.stderr:
                    self.error = piece.stderr.decode(errors="replace").strip()
        except SandboxdError as error:
            self.error = str(error)
        except OSError:
            _kill(command)
        finally:
            del self._connections[connection]
            with connection, suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def _send(self, connection: socket.socket, command: Command) -> None:
        try:
            while data := connection.recv(CHUNK):
                command.write_stdin(data)
            if self._listener.fileno() >= 0:
                command.write_stdin(close=True)
                return
        except (OSError, SandboxdError):
            pass
        _kill(command)  # which also ends `_serve`


def _kill(command: Command | None) -> None:
    with suppress(SandboxdError):
        if command:
            command.kill()
