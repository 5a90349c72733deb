"""A network policy, and the addresses that are closed under all of them."""

from collections.abc import Sequence
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv4Network

from sandboxd.errors import InvalidRequest
from sandboxd.model.network import DNS, Destination, Hosts, Network, Ports, read_entry

# Private, shared, loopback, link-local (cloud metadata), benchmarking, multicast and reserved.
_CLOSED_RANGES = (
    *("0.0.0.0/8", "10.0.0.0/8", "100.64.0.0/10", "127.0.0.0/8", "169.254.0.0/16", "172.16.0.0/12"),
    *("192.0.0.0/24", "192.168.0.0/16", "198.18.0.0/15", "224.0.0.0/3"),
    "168.63.129.16/32",  # Azure's host endpoint, which is in no private range
)
CLOSED = tuple(map(IPv4Network, _CLOSED_RANGES))


@dataclass(frozen=True)
class Surroundings:
    """The config's and the host's addresses, which apply under every policy."""

    subnet: IPv4Network
    opened: Sequence[Destination]
    resolvers: Sequence[IPv4Address]
    host_addresses: Sequence[IPv4Address]

    @property
    def closed(self) -> list[IPv4Network]:
        return [*CLOSED, self.subnet, *map(IPv4Network, self.host_addresses)]

    def shuts_out(self, addresses: IPv4Network, ports: Ports | None) -> bool:
        """Whether no sandbox can reach any of these."""
        closed = any(map(addresses.subnet_of, self.closed))
        return closed and not any(map(Destination(addresses, ports).overlaps, self.opened))


@dataclass(frozen=True)
class Policy:
    allowed: tuple[Destination, ...] = ()
    hosts: tuple[Hosts, ...] = ()
    dns: bool = False

    def __bool__(self) -> bool:
        return bool(self.allowed or self.hosts or self.dns)


def read_policy(network: Network, around: Surroundings) -> Policy:
    """Refuses an entry that could never be reached, since its sandbox would fail later with no hint why."""
    if isinstance(network, str):
        everywhere = Destination(IPv4Network("0.0.0.0/0"))
        return Policy((everywhere,), dns=True) if network == "internet" else Policy()
    allowed, hosts = [], []
    for entry in network:
        if entry == DNS:
            continue
        if isinstance(wanted := read_entry(entry), Hosts):
            if not around.resolvers:
                raise InvalidRequest(
                    f"this host has no resolver for {entry}", "the operator can name one in network.dns"
                )
            hosts.append(wanted)
        elif around.shuts_out(wanted.addresses, wanted.ports):
            raise InvalidRequest(
                f"{entry} is the host's own or a private address, which sandboxes cannot reach",
                "the operator can open it with network.open",
            )
        else:
            allowed.append(wanted)
    return Policy(tuple(allowed), tuple(hosts), DNS in network)
