"""Where an image is fetched from, by registries.conf, and with which certificates and proxy."""

import ipaddress
import os
import ssl
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from urllib.request import getproxies_environment

from msgspec import Struct, field
from yarl import URL

from sandboxd.errors import HostError, InvalidRequest, TemplateError
from sandboxd.host.files import file_identity
from sandboxd.model.reference import Reference, is_loopback, parse_reference
from sandboxd.templates.sources import host_files

_DOCKER_CERTS = Path("/etc/docker/certs.d")


@dataclass(frozen=True)
class Location:
    """A repository as it is reached. An `insecure` one may have any certificate, or no TLS."""

    registry: str
    repository: str
    insecure: bool
    #: Credential helpers that registries.conf names for every registry.
    helpers: tuple[str, ...]
    #: Its login must allow writing.
    to_push: bool = False


class _Mirror(Struct, rename="kebab"):
    location: str = ""
    insecure: bool = False
    pull_from_mirror: str = "all"


class _Registry(_Mirror, rename="kebab"):
    prefix: str = ""
    blocked: bool = False
    mirror: list[_Mirror] = []
    mirror_by_digest_only: bool = False


class _Names(Struct):
    registries: list[str] = []


class _FirstFormat(Struct):
    insecure: _Names = field(default_factory=_Names)
    block: _Names = field(default_factory=_Names)


class _File(Struct, rename="kebab"):
    registry: list[_Registry] = []
    credential_helpers: list[str] | None = None
    registries: _FirstFormat = field(default_factory=_FirstFormat)


def locations(reference: Reference, verb: str = "pull") -> list[Location]:
    """In the order to try them: the mirrors, then the registry. Blocks."""
    tables, helpers = _load(tuple((path, file_identity(path)) for path in _files() if path.is_file()))
    name = str(reference)
    matches = [(prefix, rest) for prefix in tables if (rest := _after(prefix, name)) is not None]
    if not matches:
        return [Location(reference.registry, reference.repository, reference.on_loopback, helpers)]
    prefix, rest = max(matches, key=lambda match: len(match[0]))
    if (table := tables[prefix]).blocked:
        raise TemplateError(f"cannot {verb} {name}: this host's registries.conf blocks {prefix}")
    unfit = "tag-only" if reference.digest else "digest-only"
    mirrors = table.mirror if reference.digest or not table.mirror_by_digest_only else []
    found = []
    for place in (*(mirror for mirror in mirrors if mirror.pull_from_mirror != unfit), table):
        try:
            there = parse_reference(place.location.rstrip("/") + rest) if place.location else reference
        except InvalidRequest:
            raise HostError(f"registries.conf has the bad location {place.location!r}", "mend it") from None
        found.append(Location(there.registry, there.repository, place.insecure or there.on_loopback, helpers))
    return found


def _files() -> list[Path]:
    own, system = host_files.own() / "registries.conf", host_files.SYSTEM / "registries.conf"
    mains = [own] if own.exists() else [system, own]
    drop_ins = [path for main in mains for path in sorted(main.with_suffix(".conf.d").glob("*.conf"))]
    return [Path(os.environ.get("CONTAINERS_REGISTRIES_CONF") or mains[0]), *drop_ins]


@lru_cache(maxsize=1)
def _load(files: tuple[tuple[Path, str], ...]) -> tuple[dict[str, _Registry], tuple[str, ...]]:
    tables: dict[str, _Registry] = {}
    helpers: list[str] = []
    for path, _ in files:
        file = host_files.load(path, _File, toml=True) or _File()
        insecure, blocked = file.registries.insecure.registries, file.registries.block.registries
        old = [_Registry(it, it in insecure, blocked=it in blocked) for it in (*insecure, *blocked)]
        tables |= {(it.prefix or it.location).rstrip("/"): it for it in (*old, *file.registry)}
        helpers = helpers if file.credential_helpers is None else file.credential_helpers
    return tables, tuple(helpers)


def _after(prefix: str, name: str) -> str | None:
    """What follows `prefix` in an image's full name, if it is that image's."""
    if prefix.startswith("*."):
        host = name.partition("/")[0].partition(":")[0]
        return name.removeprefix(host) if host.endswith(prefix[1:]) else None
    rest = name.removeprefix(prefix)
    return rest if name.startswith(prefix) and rest[:1] in ("", "/", ":", "@") else None


def tls(location: Location) -> ssl.SSLContext | bool:
    """As aiohttp takes it, with the authorities and the client's certificate in certs.d. Blocks."""
    for folder in (host_files.own() / "certs.d", host_files.SYSTEM / "certs.d", _DOCKER_CERTS):
        try:
            if files := sorted((folder / location.registry).glob("*")):
                return _context(tuple((path, file_identity(path)) for path in files), location.insecure)
        except OSError as error:
            raise HostError(f"cannot use the certificates in {folder / location.registry}: {error}") from None
    return not location.insecure


@lru_cache(maxsize=64)
def _context(files: tuple[tuple[Path, str], ...], insecure: bool) -> ssl.SSLContext:
    context = ssl.create_default_context()
    if insecure:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    for path, _ in files:
        if path.suffix == ".crt":
            context.load_verify_locations(path)
        elif path.suffix == ".cert":
            context.load_cert_chain(path, path.with_suffix(".key"), password="")  # never ask a terminal
    return context


def proxy(url: URL) -> str | None:
    """By the environment, as Go's programs read it: NO_PROXY may have ports, `*.` and address ranges."""
    proxies, host = getproxies_environment(), url.host or ""
    if not (address := proxies.get(url.scheme)) or is_loopback(host):
        return None
    for entry in proxies.get("no", "").lower().replace(",", " ").split():
        with suppress(ValueError):
            if ipaddress.ip_address(host) in ipaddress.ip_network(entry, strict=False):
                return None
        if entry == "*" or f".{host}".endswith("." + entry.removesuffix(f":{url.port}").lstrip("*.")):
            return None
    return address if "://" in address else f"http://{address}"
