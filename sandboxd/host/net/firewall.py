"""The nftables rules behind a network policy, as text. Pure: `uplink` loads them.

    guest eth0 -- tap0 [the slot's namespace] uplink -- sbxN [the host] -- the world

The slot's namespace holds the sandbox's policy, and the host's table closes the same ranges again. The
host's table also knows the host's own addresses, and sees a destination that other software has rewritten.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv4Network

from sandboxd.errors import InvalidRequest
from sandboxd.host.tap import TAP_NAME, UPLINK
from sandboxd.model.network import DNS, Destination, Network, parse_destination

# These addresses are the same in every slot, since a fork's children inherit them. See guest/tools.c too.
GUEST_ADDRESS = "169.254.0.2"
GATEWAY = "169.254.0.1"
HOST_LINK_PREFIX = "sbx"
TABLE = "inet sandboxd"
# Private, shared, loopback, link-local (cloud metadata), benchmarking, multicast and reserved.
_CLOSED_RANGES = (
    *("0.0.0.0/8", "10.0.0.0/8", "100.64.0.0/10", "127.0.0.0/8", "169.254.0.0/16", "172.16.0.0/12"),
    *("192.0.0.0/24", "192.168.0.0/16", "198.18.0.0/15", "224.0.0.0/3"),
    "168.63.129.16/32",  # Azure's host endpoint, which is in no private range
)
CLOSED = tuple(map(IPv4Network, _CLOSED_RANGES))
# The connection table is shared by the whole host.
_CONNECTIONS = 1024
_REFUSE = "goto refuse"
_SOURCE_NAT = "type nat hook postrouting priority srcnat;"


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


@dataclass(frozen=True)
class Policy:
    allowed: tuple[Destination, ...] = ()
    dns: bool = False

    def __bool__(self) -> bool:
        return bool(self.allowed or self.dns)


def read_policy(network: Network, around: Surroundings) -> Policy:
    """Refuses an entry that could never be reached, since its sandbox would fail later with no hint why."""
    if isinstance(network, str):
        everywhere = Destination(IPv4Network("0.0.0.0/0"))
        return Policy((everywhere,), dns=True) if network == "internet" else Policy()
    allowed = []
    for entry in network:
        if entry == DNS:
            continue
        try:
            allowed.append(wanted := parse_destination(entry))
        except ValueError as error:
            raise InvalidRequest(*str(error).rsplit("; ", 1)) from None
        closed = any(wanted.addresses.subnet_of(addresses) for addresses in around.closed)
        if closed and not any(map(wanted.overlaps, around.opened)):
            raise InvalidRequest(
                f"{entry} is the host's own or a private address, which sandboxes cannot reach",
                "the operator can open it with network.open",
            )
    return Policy(tuple(allowed), DNS in network)


def slot_rules(policy: Policy, around: Surroundings) -> str:
    """Outbound packets are checked one by one, so a new policy also ends the old one's connections."""
    return _table(
        _closed_chain(around.opened, around.closed),
        _chain(
            "outbound",
            f"ip saddr != {GUEST_ADDRESS} drop",
            f"ct state new ct count over {_CONNECTIONS} {_REFUSE}",
            *_rules(_resolvers(around) if policy.dns else (), "accept"),
            "jump closed",
            *_rules(policy.allowed, "accept"),
            _REFUSE,
        ),
        _chain("input", "type filter hook input priority filter; policy drop;"),
        _chain(
            "forward",
            "type filter hook forward priority filter; policy drop;",
            f'iifname "{TAP_NAME}" meta nfproto ipv4 jump outbound',
            *([f'iifname "{UPLINK}" ct state established,related accept'] if policy else []),
        ),
        _chain("postrouting", _SOURCE_NAT, f'oifname "{UPLINK}" masquerade'),
    )


def host_rules(around: Surroundings) -> str:
    ours = f'"{HOST_LINK_PREFIX}*"'
    opened = [*around.opened, *_resolvers(around)]
    return _table(
        _closed_chain(opened, CLOSED),
        _chain(
            "input",
            "type filter hook input priority filter - 1;",
            f"iifname != {ours} accept",
            *_rules(opened, "accept"),
            _REFUSE,
        ),
        _chain(
            "forward",
            "type filter hook forward priority filter - 1;",
            f"iifname {ours} oifname {ours} {_REFUSE}",
            f"iifname {ours} jump closed",
            f"oifname {ours} ct state != {{ established, related }} drop",
        ),
        _chain("postrouting", _SOURCE_NAT, f"iifname {ours} ip saddr {around.subnet} masquerade"),
    )


def _resolvers(around: Surroundings) -> list[Destination]:
    return [Destination(IPv4Network(address), (53, 53)) for address in around.resolvers]


def _closed_chain(opened: Iterable[Destination], closed: Iterable[IPv4Network]) -> str:
    return _chain("closed", *_rules(opened, "return"), *_rules(map(Destination, closed), _REFUSE))


def _rules(destinations: Iterable[Destination], verdict: str) -> Iterator[str]:
    for destination in destinations:
        match = f"ip daddr {destination.addresses}"
        if destination.ports:
            first, last = destination.ports
            match += f" meta l4proto {{ tcp, udp }} th dport {first}" + (f"-{last}" if last > first else "")
        yield f"{match} {verdict}"


def _chain(name: str, *rules: str) -> str:
    return f"  chain {name} {{\n" + "".join(f"    {rule}\n" for rule in rules) + "  }\n"


def _table(*chains: str) -> str:
    """One transaction, which replaces the table whether or not it exists."""
    # A refusal fails at once. A drop would run a command into its time-out.
    refuse = ["meta l4proto tcp reject with tcp reset", "reject with icmpx admin-prohibited"]
    chains = (_chain("refuse", *refuse), *chains)
    return f"table {TABLE}\ndelete table {TABLE}\ntable {TABLE} {{\n{''.join(chains)}}}\n"
