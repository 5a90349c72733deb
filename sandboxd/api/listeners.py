"""The listening sockets. systemd keeps them between daemons, so a restart only delays a connection."""

import grp
import os
import socket
from contextlib import suppress
from pathlib import Path

from sandboxd.config import Config
from sandboxd.errors import ConfigError, HostError
from sandboxd.host import journal

GROUP = "sandboxd"
BACKLOG = 4096
_MAX_SOCKET_PATH = 107


def open_listeners(config: Config) -> tuple[socket.socket, socket.socket | None]:
    """The Unix socket, and the TCP one if it is configured."""
    inherited = [socket.socket(fileno=descriptor) for descriptor in journal.inherited_descriptors()]
    path, tcp = config.socket, None
    unix = _take(inherited, str(path)) if path.is_socket() else None
    if config.api.listen:
        family, address = _resolve(*config.api.listen)
        tcp = _take(inherited, address)
    for name, kept in (("unix", unix), ("tcp", tcp)):
        if inherited and not kept:
            journal.notify(f"FDSTOREREMOVE=1\nFDNAME={name}")
    for stale in inherited:
        with stale, suppress(OSError):  # frees its port, although systemd may not have let go yet
            stale.shutdown(socket.SHUT_RDWR)
    unix = unix or _keep("unix", _bind_unix(path))
    if config.api.listen and not tcp:
        try:
            tcp = _keep("tcp", socket.create_server(address, family=family, backlog=BACKLOG))
        except OSError as error:
            cause = os.strerror(error.errno or 0)
            raise HostError(
                f"cannot listen on port {config.api.listen[1]} of {config.api.listen[0]}: {cause}",
                "change api.listen",
            ) from None
    return unix, tcp


def _take(sockets: list[socket.socket], address: object) -> socket.socket | None:
    for sock in sockets:
        if sock.getsockname() == address:
            sockets.remove(sock)
            return sock
    return None


def _keep(name: str, sock: socket.socket) -> socket.socket:
    journal.notify(f"FDSTORE=1\nFDNAME={name}", [sock.fileno()])
    return sock


def _resolve(host: str, port: int) -> tuple[socket.AddressFamily, tuple[str | int | bytes, ...]]:
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    except (OSError, UnicodeError) as error:
        raise HostError(f"cannot resolve {host!r}: {error}", "change api.listen") from None
    return family, address


def _bind_unix(path: Path) -> socket.socket:
    if len(bytes(path)) > _MAX_SOCKET_PATH:
        raise ConfigError(f"{path} is too long for a socket", "shorten api.socket or runtime_dir")
    if path.is_socket():
        with socket.socket(socket.AF_UNIX) as probe:
            probe.setblocking(False)
            if probe.connect_ex(str(path)) == 0:
                raise HostError(f"something is listening on {path} already", "stop it, or change api.socket")
        path.unlink()
    sock = socket.socket(socket.AF_UNIX)
    try:
        sock.bind(str(path))
        # Nobody can connect before `listen`, so the mode is in place in time.
        path.chmod(0o600)
        with suppress(KeyError, PermissionError):
            os.chown(path, -1, grp.getgrnam(GROUP).gr_gid)
            path.chmod(0o660)
        sock.listen(BACKLOG)
    except OSError as error:
        sock.close()
        raise HostError(f"cannot listen on {path}: {error.strerror}", "change api.socket") from None
    return sock
