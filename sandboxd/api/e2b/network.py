"""E2B's network options, as our policy."""

from ipaddress import IPv4Network, ip_network
from typing import Annotated, Any

from msgspec import Meta, Struct, field

from sandboxd.api.e2b.calls import unsupported
from sandboxd.model.network import Network
from sandboxd.model.text import Name
from sandboxd.service import Host

_EVERYTHING = IPv4Network("0.0.0.0/0")
_Rules = Annotated[list[Name], Meta(max_length=1024)]


class NetworkOptions(Struct, rename="camel"):
    allow_out: _Rules | None = None
    deny_out: _Rules | None = None
    allow_internet_access: bool | None = field(default=None, name="allow_internet_access")
    allow_public_traffic: bool | None = None
    dns_servers: Any = None
    egress_proxy: Any = None
    rules: Any = None


def default_policy(host: Host) -> Network:
    can = host.has_network and host.config.network.enabled
    return "internet" if can and host.config.e2b.internet else "none"


def policy_of(options: NetworkOptions, default: Network) -> Network:
    """As at E2B, what is allowed wins over what is denied."""
    for name in ("dns_servers", "egress_proxy", "rules"):
        if getattr(options, name):
            raise unsupported(f"the network option {name}")
    allowed, denied = _ranges(options.allow_out), _ranges(options.deny_out)
    if _EVERYTHING in allowed:
        return "internet"
    closed = default == "none" if options.allow_internet_access is None else not options.allow_internet_access
    if closed or _EVERYTHING in denied:
        return [str(addresses) for addresses in allowed] or "none"
    if denied:
        raise unsupported("denying some addresses", "deny 0.0.0.0/0 and allow the others")
    return "internet"


def _ranges(entries: list[str] | None) -> list[IPv4Network]:
    """Sandboxes have no IPv6, so there is none to deny, and none can be allowed."""
    ranges = []
    for entry in entries or ():
        try:
            addresses = ip_network(entry, strict=False)
        except ValueError:
            raise unsupported(f"the host name {entry!r} in a network rule", "give its addresses") from None
        if isinstance(addresses, IPv4Network):
            ranges.append(addresses)
    return ranges
