"""What the daemon asks of the proxy: a connection for each request, in JSON after a byte with any sockets.

A proxy outlives an upgrade, so a change here needs a new number in its name, `client.PROXY`.
"""

from dataclasses import dataclass
from typing import Literal, TypeVar

import msgspec

from sandboxd.host.net.policy import Surroundings
from sandboxd.model.network import Hosts, NetworkLog

T = TypeVar("T")


@dataclass(frozen=True)
class Grant:
    hosts: tuple[Hosts, ...]
    around: Surroundings

    def covers(self, name: str, port: int | None = None) -> bool:
        return any(hosts.covers(name, port) for hosts in self.hosts)


class Request(msgspec.Struct):
    """A slot's first `grant` comes with its TCP listener and its DNS socket."""

    op: Literal["grant", "drop", "log", "slots"]
    slot: int = -1
    grant: Grant | None = None


class Reply(msgspec.Struct):
    log: NetworkLog = msgspec.field(default_factory=NetworkLog)
    slots: list[int] = []


def encode(message: Request | Reply) -> bytes:
    return msgspec.json.encode(message, enc_hook=str)


def decode(data: bytes, kind: type[T]) -> T:
    return msgspec.json.decode(data, type=kind, dec_hook=lambda address_kind, text: address_kind(text))
