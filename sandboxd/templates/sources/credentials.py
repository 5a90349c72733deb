"""A registry's credentials: from the files that `docker login` and `podman login` write, or from a helper."""

import base64
import os
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
from msgspec import Struct

from sandboxd.errors import HostError
from sandboxd.host import journal
from sandboxd.host.programs import find_program
from sandboxd.templates.sources import host_files
from sandboxd.templates.sources.locations import Location

_HUB, _HUB_KEY = "docker.io", "https://index.docker.io/v1/"
# What stands for the files in registries.conf's list of helpers.
_THE_FILES = "containers-auth.json"
_HELPER_PATIENCE = 60


@dataclass(frozen=True)
class Credentials:
    """An `identity_token` is traded for an access token, in place of the password."""

    user: str = ""
    password: str = field(default="", repr=False)
    identity_token: str = field(default="", repr=False)

    @property
    def basic(self) -> str:
        pair = f"{self.user}:{self.password}".encode(errors="surrogateescape")
        return f"Basic {base64.b64encode(pair).decode()}"


class _Login(Struct):
    auth: bytes = b""
    username: str = ""
    password: str = ""
    identitytoken: str = ""


class _File(Struct, rename="camel"):
    auths: dict[str, _Login] | None = None
    cred_helpers: dict[str, str] | None = None
    creds_store: str | None = None


class _Answer(Struct, rename="pascal"):
    username: str = ""
    secret: str = ""


def find_credentials(location: Location, auth_file: Path | None) -> Credentials | None:
    """Looked up afresh each time, since tokens expire and users log in again. Blocks."""
    for helper in location.helpers or [_THE_FILES]:
        if helper == _THE_FILES:
            found = next(filter(None, (_in_file(file, location) for file in _files(auth_file))), None)
        else:
            found = _ask(helper, location.registry)
        if found:
            return found
    return None


def _files(auth_file: Path | None) -> Iterator[_File]:
    home, variable = host_files.home(), os.environ.get
    runtime = variable("XDG_RUNTIME_DIR")
    session = f"{runtime}/containers/auth.json" if runtime else f"/run/containers/{os.getuid()}/auth.json"
    for path in (
        Path(auth_file or variable("REGISTRY_AUTH_FILE") or session),
        Path(variable("XDG_CONFIG_HOME") or home / ".config") / "containers/auth.json",
        Path(variable("DOCKER_CONFIG") or home / ".docker") / "config.json",
    ):
        # Another user's /run/containers may be closed to this one.
        if path == auth_file or os.path.exists(path):
            yield host_files.load(path, _File) or _File()
    yield _File(host_files.load(home / ".dockercfg", dict[str, _Login]))


def _in_file(file: _File, location: Location) -> Credentials | None:
    for key, helper in (file.cred_helpers or {}).items():
        if _plain(key) == location.registry and helper:
            return _ask(helper, key)
    logins = {_plain(key): (key, login) for key, login in (file.auths or {}).items()}
    scope, server = f"{location.registry}/{location.repository}", location.registry
    while scope and scope not in logins:
        scope = scope.rpartition("/")[0]
    if scope:
        server, login = logins[scope]
        user, _, password = login.auth.decode(errors="surrogateescape").rstrip("\0\n").partition(":")
        if user or login.username or login.identitytoken:
            return Credentials(user or login.username, password or login.password, login.identitytoken)
    try:
        return _ask(file.creds_store, _HUB_KEY if server == _HUB else server) if file.creds_store else None
    except HostError as error:
        # A store is asked about every registry, so a desktop's that is locked would stop public pulls too.
        journal.log("warning", "credential_helper_failed", str(error))
        return None


def _plain(key: str) -> str:
    """Docker writes some keys as URLs, whose paths mean nothing."""
    if "://" in key:
        key = key.partition("://")[2].partition("/")[0]
    return _HUB if key in (f"index.{_HUB}", f"registry-1.{_HUB}") else key.rstrip("/")


def _ask(helper: str, server: str) -> Credentials | None:
    name, fix = f"docker-credential-{helper}", "see that it works for the daemon's user"
    argv = [find_program(name, "install it, or take it out of the registry credentials"), "get"]
    env = {"HOME": str(host_files.home()), **os.environ}
    try:
        done = subprocess.run(
            argv, input=server.encode(), capture_output=True, env=env, timeout=_HELPER_PATIENCE, check=False
        )
        if done.returncode == 0:
            answer = msgspec.json.decode(done.stdout, type=_Answer)
            if answer.username == "<token>":
                return Credentials(identity_token=answer.secret)
            return Credentials(answer.username, answer.secret) if answer.username or answer.secret else None
    except (OSError, subprocess.TimeoutExpired, msgspec.DecodeError) as error:
        raise HostError(f"{name} gave no credentials for {server}: {error}", fix) from None
    if b"credentials not found" in done.stdout:
        return None
    said = " ".join((done.stderr.strip() or done.stdout).decode(errors="replace").split())[-300:]
    raise HostError(f"{name} gave no credentials for {server}: {said}", fix)
