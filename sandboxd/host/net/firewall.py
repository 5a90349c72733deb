"""The nftables rules behind a network policy, as text. Pure: `uplink` loads them.

    guest eth0 -- tap0 [the slot's namespace] uplink -- sbxN [the host] -- the world
                    `-- host names: the proxy's sockets -- the proxy [the host] -- the world

The slot's namespace holds the sandbox's policy, and the host's table closes the same ranges again. The
host's table also knows the host's own addresses, and sees a destination that other software has rewritten.
"""

import json
from collections.abc import Iterable, Iterator
from ipaddress import IPv4Network

from sandboxd.host.net.policy import CLOSED, Policy, Surroundings
from sandboxd.host.tap import TAP_NAME, UPLINK
from sandboxd.model.network import LOG_ENTRIES, Attempt, Destination, NetworkLog, Ports

# These addresses are the same in every slot, since a fork's children inherit them. See guest/tools.c too.
GUEST_ADDRESS = "169.254.0.2"
GATEWAY = "169.254.0.1"
HOST_LINK_PREFIX = "sbx"
TABLE = "inet sandboxd"
#: The proxy's sockets, at the gateway's address.
PROXY_TCP_PORT, PROXY_DNS_PORT = 3128, 5353
#: Above the uid of any slot.
PROXY_UID = 2_100_000_000
# The connection table is shared by the whole host.
_CONNECTIONS = 1024
# The proxy's CPU is shared too. A sender tries again by itself.
_OVER_RATE = "limit rate over 200/second burst 1000 packets drop"
_REFUSE = "goto refuse"
_SOURCE_NAT = "type nat hook postrouting priority srcnat;"
_FROM_GUEST = f'iifname "{TAP_NAME}" ip saddr {GUEST_ADDRESS}'
_WITH_PORTS = "meta l4proto { tcp, udp }"


def slot_rules(policy: Policy, around: Surroundings) -> str:
    """Outbound packets are checked one by one, so a new policy also ends the old one's connections."""
    over_limit = f"ct state new ct count over {_CONNECTIONS} {_REFUSE}"
    # A flush leaves the sets, so the log outlasts a change of policy.
    return _table(
        "flush",
        *_log_sets("allowed"),
        *_log_sets("refused"),
        _chain("allow", *_log_rules("allowed"), "accept"),
        _refuse_chain(*_log_rules("refused")),
        _closed_chain(_rules(around.opened, "return"), around.closed),
        _chain(
            "outbound",
            f"ip saddr != {GUEST_ADDRESS} drop",
            over_limit,
            *_rules(_resolvers(around) if policy.dns else (), "goto allow"),
            "jump closed",
            *_rules(policy.allowed, "goto allow"),
            _REFUSE,
        ),
        _chain(
            "to_proxy",
            *(f"tcp dport {_span(ports)} redirect to :{PROXY_TCP_PORT}" for ports in _ports(policy)),
        ),
        _chain("by_name", *(_by_name(policy, around) if policy.hosts else ())),
        _chain("prerouting", "type nat hook prerouting priority dstnat;", f"{_FROM_GUEST} jump by_name"),
        _chain(
            "proxied", f"meta l4proto udp {_OVER_RATE}", f"ct state new {_OVER_RATE}", over_limit, "accept"
        ),
        _chain(
            "input",
            "type filter hook input priority filter; policy drop;",
            *([f"{_FROM_GUEST} ct status dnat goto proxied"] if policy.hosts else []),
            f"{_FROM_GUEST} {_REFUSE}",
        ),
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

    def if_opened(verdict: str) -> list[str]:
        # On Kubernetes, a Service's address has become a pod's by now.
        return [*_rules(opened, verdict), *_rules(opened, verdict, before_nat=True)]

    return _table(
        "delete",
        _refuse_chain(),
        _closed_chain(if_opened("return"), CLOSED),
        _chain(
            "input",
            "type filter hook input priority filter - 1;",
            f"iifname != {ours} accept",
            *if_opened("accept"),
            _REFUSE,
        ),
        _chain(
            "forward",
            "type filter hook forward priority filter - 1;",
            f"iifname {ours} oifname {ours} {_REFUSE}",
            f"iifname {ours} jump closed",
            f"oifname {ours} ct state != {{ established, related }} drop",
        ),
        _chain(
            "proxy",
            f"oifname {ours} {_REFUSE}",
            *if_opened("accept"),
            f"fib daddr type local {_REFUSE}",
            "jump closed",
        ),
        _chain(
            "output",
            "type filter hook output priority filter - 1;",
            f"meta skuid {PROXY_UID} ct direction original jump proxy",
        ),
        _chain("postrouting", _SOURCE_NAT, f"iifname {ours} ip saddr {around.subnet} masquerade"),
    )


def read_log(listing: bytes) -> NetworkLog:
    """From a slot's table, as `nft --json` lists it."""
    log = NetworkLog()
    for found in (item["set"] for item in json.loads(listing)["nftables"] if "set" in item):
        allowed, elements = found["name"].startswith("allowed"), found.get("elem", [])
        log.truncated |= len(elements) >= LOG_ENTRIES
        for element in elements:
            address, protocol, *port = element["elem"]["val"]["concat"]
            attempt = Attempt(
                host=address,
                port=port[0] if port else None,
                protocol=str(protocol),
                allowed=allowed,
                count=element["elem"]["counter"]["packets"],
            )
            log.attempts.append(attempt)
    log.attempts.sort(key=lambda attempt: (attempt.host, attempt.port or 0, attempt.protocol))
    return log


def _by_name(policy: Policy, around: Surroundings) -> Iterator[str]:
    """What the policy allows by address goes its own way. The proxy judges the rest, on the names' ports."""
    to_resolver = f"udp dport 53 redirect to :{PROXY_DNS_PORT}"
    yield f"ip daddr {GATEWAY} {to_resolver}"
    yield from _rules(_resolvers(around) if policy.dns else (), "accept")
    yield from _rules(policy.allowed, "accept")
    yield to_resolver
    yield from _rules(around.opened, "goto to_proxy")
    yield from _rules(map(Destination, around.closed), "accept")  # for `outbound` to refuse
    yield "goto to_proxy"


def _ports(policy: Policy) -> list[Ports]:
    return sorted({ports for hosts in policy.hosts for ports in hosts.ports})


def _span(ports: Ports) -> str:
    return f"{ports[0]}-{ports[1]}" if ports[1] > ports[0] else str(ports[0])


def _log_sets(name: str) -> Iterator[str]:
    for suffix, port in (("", " . inet_service"), ("_portless", "")):
        key = f"ipv4_addr . inet_proto{port}"
        yield f"  set {name}{suffix} {{ type {key}; size {LOG_ENTRIES}; flags dynamic; }}\n"


def _log_rules(name: str) -> Iterator[str]:
    """With no verdict, since a rule stops short when its set is full."""
    key = "ip daddr . meta l4proto"
    yield f"ct state new {_WITH_PORTS} add @{name} {{ {key} . th dport counter }}"
    yield f"ct state new meta l4proto != {{ tcp, udp }} add @{name}_portless {{ {key} counter }}"


def _resolvers(around: Surroundings) -> list[Destination]:
    return [Destination(IPv4Network(address), (53, 53)) for address in around.resolvers]


def _refuse_chain(*first: str) -> str:
    """A refusal fails at once. A drop would run a command into its time-out."""
    return _chain(
        "refuse", *first, "meta l4proto tcp reject with tcp reset", "reject with icmpx admin-prohibited"
    )


def _closed_chain(exceptions: Iterable[str], closed: Iterable[IPv4Network]) -> str:
    return _chain("closed", *exceptions, *_rules(map(Destination, closed), _REFUSE))


def _rules(destinations: Iterable[Destination], verdict: str, *, before_nat: bool = False) -> Iterator[str]:
    address, port = (
        ("ct original ip daddr", "ct original proto-dst") if before_nat else ("ip daddr", "th dport")
    )
    for destination in destinations:
        ports = f" {_WITH_PORTS} {port} {_span(destination.ports)}" if destination.ports else ""
        yield f"{address} {destination.addresses}{ports} {verdict}"


def _chain(name: str, *rules: str) -> str:
    return f"  chain {name} {{\n" + "".join(f"    {rule}\n" for rule in rules) + "  }\n"


def _table(clear: str, *parts: str) -> str:
    """One transaction, which replaces the table's rules whether or not it exists."""
    return f"table {TABLE}\n{clear} table {TABLE}\ntable {TABLE} {{\n{''.join(parts)}}}\n"
