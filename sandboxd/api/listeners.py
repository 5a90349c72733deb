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


def open_listeners(config: Config) -> dict[str, socket.socket]:
    """By name: "unix", and where they are configured, "docker" and "tcp"."""
    inherited = [socket.socket(fileno=descriptor) for descriptor in journal.inherited_descriptors()]
    paths = {"unix": (config.socket, "api.socket")}
    if config.docker.enabled:
        paths["docker"] = config.docker_socket, "docker.socket"
    kept = {name: _take(inherited, str(path)) for name, (path, _) in paths.items() if path.is_socket()}
    if config.api.listen:
        family, address = _resolve(*config.api.listen)
        kept["tcp"] = _take(inherited, address)
    for name in ("unix", "docker", "tcp"):
        if inherited and not kept.get(name):
            journal.notify(f"FDSTOREREMOVE=1\nFDNAME={name}")
    for stale in inherited:
        with stale, suppress(OSError):  # frees its port, although systemd may not have let go yet
            stale.shutdown(socket.SHUT_RDWR)
    sockets = {name: kept.get(name) or _keep(name, _bind_unix(*place)) for name, place in paths.items()}
    if config.api.listen:
        try:
            sockets["tcp"] = kept["tcp"] or _keep(
                "tcp", socket.create_server(address, family=family, backlog=BACKLOG)
            )
        except OSError as error:
            cause = os.strerror(error.errno or 0)
            raise HostError(
                f"cannot listen on port {config.api.listen[1]} of {config.api.listen[0]}: {cause}",
                "change api.listen",
            ) from None
    return sockets


def bind_inner(path: Path) -> socket.socket:
    """For the daemon's own processes."""
    path.parent.mkdir(mode=0o700, exist_ok=True)
    path.unlink(missing_ok=True)  # the last daemon's workers may still have it
    return _bind_unix(path, "runtime_dir", for_group=False)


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


def _bind_unix(path: Path, key: str, for_group: bool = True) -> socket.socket:
    if len(bytes(path)) > _MAX_SOCKET_PATH:
        raise ConfigError(f"{path} is too long for a socket", f"shorten {key} or runtime_dir")
    if path.is_socket():
        with socket.socket(socket.AF_UNIX) as probe:
            probe.setblocking(False)
            if probe.connect_ex(str(path)) == 0:
                raise HostError(f"something is listening on {path} already", f"stop it, or change {key}")
        path.unlink()
    sock = socket.socket(socket.AF_UNIX)
    try:
        sock.bind(str(path))
        # Nobody can connect before `listen`, so the mode is in place in time.
        path.chmod(0o600)
        with suppress(KeyError, PermissionError):
            if for_group:
                os.chown(path, -1, grp.getgrnam(GROUP).gr_gid)
                path.chmod(0o660)
        sock.listen(BACKLOG)
    except OSError as error:
        sock.close()
        raise HostError(f"cannot listen on {path}: {error.strerror}", f"change {key}") from None
    return sock
