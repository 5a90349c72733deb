"""Names of images in registries, in the grammar that container tools share."""

import ipaddress
import re
from collections.abc import Iterable
from dataclasses import dataclass

from sandboxd.errors import InvalidRequest

DIGEST = "sha256:[0-9a-f]{64}"

_HUB = "docker.io"
_LABEL = "[A-Za-z0-9](?:[A-Za-z0-9-]*[A-Za-z0-9])?"
_REGISTRY = re.compile(rf"(?:{_LABEL}(?:\.{_LABEL})*|\[[0-9A-Fa-f:]+\])(?::[0-9]{{1,5}})?")
_WORD = "[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*"
_REST = re.compile(rf"({_WORD}(?:/{_WORD})*)(?::(\w[\w.-]{{0,127}}))?(?:@({DIGEST}))?", re.ASCII)
_LONGEST = 512


@dataclass(frozen=True)
class Reference:
    registry: str
    repository: str
    tag: str | None
    digest: str | None

    def __str__(self) -> str:
        """The full form. A digest makes the tag needless."""
        return self.at(self.digest) if self.digest else f"{self.registry}/{self.repository}:{self.tag}"

    @property
    def name(self) -> str:
        return f"{self.registry}/{self.repository}"

    @property
    def short(self) -> str:
        """As Docker shows it."""
        return re.sub(rf"^{re.escape(_HUB)}/(library/(?=[^/]*$))?", "", str(self))

    def at(self, digest: str) -> str:
        return f"{self.registry}/{self.repository}@{digest}"

    def is_under(self, prefixes: Iterable[str]) -> bool:
        """A prefix is a registry, with whole parts of a repository's name or without."""
        name = f"{self.registry}/{self.repository}/"
        return any(prefix == "*" or name.startswith(f"{prefix}/") for prefix in prefixes)

    @property
    def on_loopback(self) -> bool:
        return is_loopback(re.sub(r":[0-9]+$", "", self.registry).strip("[]"))


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def parse_reference(text: str) -> Reference:
    """A name without a registry is Docker Hub's, and one without a tag is `latest`."""
    name = text.removeprefix("docker://")
    first, slash, rest = name.partition("/")
    registry, rest = (first.lower(), rest) if slash and _is_registry(first) else (_HUB, name)
    match = len(text) <= _LONGEST and _REST.fullmatch(rest)
    if not match:
        raise InvalidRequest(
            f"{text[:_LONGEST]!r} is not the name of an image",
            "write REGISTRY/NAME:TAG or REGISTRY/NAME@sha256:DIGEST, with NAME in lower case",
        )
    repository, tag, digest = match.groups()
    if registry == f"index.{_HUB}":
        registry = _HUB
    if registry == _HUB and "/" not in repository:
        repository = f"library/{repository}"
    return Reference(registry, repository, tag or (None if digest else "latest"), digest)


def parse_prefix(text: str) -> str:
    """An entry of an allow-list, as `is_under` takes it. Raises ValueError."""
    registry, slash, rest = text.removesuffix("/").partition("/")
    if text != "*" and not (_is_registry(registry) and re.fullmatch(f"(?:/{_WORD})*", slash + rest)):
        raise ValueError(f'{text!r} is not a registry; write it like "registry.example:5000/team"')
    return registry.lower() + slash + rest


def _is_registry(word: str) -> bool:
    marked = "." in word or ":" in word or word.lower() == "localhost"
    return marked and len(word) <= _LONGEST and bool(_REGISTRY.fullmatch(word))
