"""Where the daemon is, and what to say when it is not there."""

import os
import re
import socket
import ssl
from contextlib import suppress
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from sandboxd.errors import DaemonUnavailable, InvalidRequest, SandboxdError
from sandboxd.model.fleet import ANY_NODE, NODE_HEADER

DEFAULT_URL = "unix:///run/sandboxd/sandboxd.sock"
CONNECT_TIMEOUT = 10.0
# What http.client and aiohttp raise when the other end hangs up without a word.
_DROPPED = ("RemoteDisconnected", "ServerDisconnectedError")


@dataclass(frozen=True)
class Endpoint:
    """`socket_path` is set for a Unix socket; else `host` and `port` say where to connect."""

    url: str
    socket_path: str | None
    host: str = "localhost"
    port: int = 80
    tls: bool = False
    prefix: str = ""
    headers: dict[str, str] = field(default_factory=dict, repr=False)
    #: A PEM file to trust, in place of the system's CAs.
    ca: str | None = None
    # Not a cached_property, whose lock a fork may copy while another thread holds it.
    _tls: list[ssl.SSLContext] = field(default_factory=list, repr=False, compare=False)

    @property
    def scheme(self) -> str:
        return "https" if self.tls else "http"

    @property
    def address(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def base_url(self) -> str:
        return f"{self.scheme}://{self.address}{self.prefix}"

    @property
    def tls_context(self) -> ssl.SSLContext:
        try:
            self._tls[:] = self._tls or [ssl.create_default_context(cafile=self.ca)]
            return self._tls[0]
        except OSError as error:
            cause = "it holds no certificate" if isinstance(error, ssl.SSLError) else error.strerror
            raise InvalidRequest(
                f"cannot load the CA {self.ca!r}: {cause}", "set SANDBOXD_CA to the path of a PEM file"
            ) from None

    def unreachable(self, error: BaseException) -> DaemonUnavailable:
        error = getattr(error, "certificate_error", error)
        number = getattr(error, "errno", None)
        cause = str(error) or type(error).__name__
        # TLS and name look-ups have numbers of their own.
        if number and number > 0 and not isinstance(error, ssl.SSLError):
            cause = os.strerror(number)
        if isinstance(error.__cause__ or error, PermissionError):
            fix = "use sudo, or join the group sandboxd"
        elif isinstance(error, ssl.SSLCertVerificationError):
            cause = f"its certificate is not trusted ({error.verify_message.rstrip('.')})"
            fix = "set SANDBOXD_CA to its CA's file, and use a name that is in the certificate"
        elif isinstance(error, ssl.SSLError):
            fix = "use http:// if it has no TLS"
        elif not (self.tls or self.socket_path) and type(error).__name__ in _DROPPED:
            fix = "check that it is running, and use https:// if it has TLS"
        else:
            fix = "start it with `systemctl start sandboxd`, or point SANDBOXD_URL at it"
        return DaemonUnavailable(f"cannot reach sandboxd at {self.url}: {cause}", fix)

    def silent(self, seconds: float) -> DaemonUnavailable:
        return DaemonUnavailable(
            f"sandboxd at {self.url} has not answered for {seconds:g} s",
            "check it and any proxy before it, or raise retry_for",
        )

    def cut_short(self) -> DaemonUnavailable:
        return DaemonUnavailable(f"the reply from sandboxd at {self.url} was cut short", "try again")

    def foreign(self) -> SandboxdError:
        return SandboxdError(f"what answers at {self.url} does not speak HTTP", "check SANDBOXD_URL")


def find_endpoint(
    url: str | None, token: str | None, ca: str | os.PathLike[str] | None = None, local: bool = False
) -> Endpoint:
    url = (url or os.environ.get("SANDBOXD_URL") or DEFAULT_URL).strip()
    token = (token or os.environ.get("SANDBOXD_TOKEN") or "").strip()
    if not (token.isascii() and token.isprintable()):
        raise InvalidRequest("the token has characters that no token has", "copy it again from api.tokens")
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    if local:
        headers[NODE_HEADER] = ANY_NODE
    ca_file = os.fspath(ca or os.environ.get("SANDBOXD_CA", "")) or None
    if url.startswith(("unix:", "/", "./", "../")):
        if (path := url.removeprefix("unix:").removeprefix("//")) and path.isprintable():
            return Endpoint(url, path, headers=headers)
    elif re.fullmatch(r"[!-~]+", url):
        with suppress(ValueError):
            parts = urlsplit(url if "://" in url else f"http://{url}")
            tls = parts.scheme == "https"
            host = (parts.hostname or "").encode("idna").decode()
            if re.fullmatch(r"[\w.:%-]+", host) and parts.scheme in ("http", "https") and parts.port != 0:
                port = parts.port or (443 if tls else 80)
                return Endpoint(url, None, host, port, tls, parts.path.rstrip("/"), headers, ca_file)
    raise InvalidRequest(f"{url!r} is not an address of sandboxd", "use http://HOST:PORT or unix:///PATH")


def keep_alive(connection: socket.socket) -> None:
    """Calls may wait for hours, so let TCP notice a host that has vanished, in about a minute."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in (("TCP_KEEPIDLE", 30), ("TCP_KEEPINTVL", 10), ("TCP_KEEPCNT", 3)):
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
