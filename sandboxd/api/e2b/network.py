"""E2B's network options, as our policy."""

from ipaddress import IPv4Network, ip_network
from typing import Annotated, Any

from msgspec import Meta, Struct, field

from sandboxd.api.e2b.calls import unsupported
from sandboxd.model.network import Network, read_entry
from sandboxd.model.text import Name
from sandboxd.service import Host

_EVERYTHING = IPv4Network("0.0.0.0/0")
_Rules = Annotated[list[Name], Meta(max_length=1024)]


class NetworkOptions(Struct, rename="camel"):
    allow_out: _Rules | None = None
    deny_out: _Rules | None = None
    allow_internet_access: bool | None = field(default=None, name="allow_internet_access")
    allow_public_traffic: bool | None = None
    https_ports: Any = None
    mask_request_host: Any = None
    expose_localhost_ports: bool | None = None
    dns_servers: Any = None
    egress_proxy: Any = None
    rules: Any = None


def default_policy(host: Host) -> Network:
    can = host.has_network and host.config.network.enabled
    return "internet" if can and host.config.e2b.internet else "none"


def policy_of(options: NetworkOptions, default: Network) -> Network:
    """As at E2B, what is allowed wins over what is denied."""
    if options.expose_localhost_ports is False:
        raise unsupported("hiding the servers that listen on the loopback")
    for name in ("https_ports", "mask_request_host", "dns_servers", "egress_proxy", "rules"):
        if getattr(options, name):
            raise unsupported(f"the network option {name}")
    (allowed, names), (denied, denied_names) = _read(options.allow_out), _read(options.deny_out)
    if denied_names:
        raise unsupported(f"denying the host name {denied_names[0]!r}", "deny 0.0.0.0/0 and allow the others")
    if _EVERYTHING in allowed:
        return "internet"
    closed = default == "none" if options.allow_internet_access is None else not options.allow_internet_access
    if closed or _EVERYTHING in denied:
        return [*map(str, allowed), *names] or "none"
    if denied:
        raise unsupported("denying some addresses", "deny 0.0.0.0/0 and allow the others")
    return "internet"


def _read(entries: list[str] | None) -> tuple[list[IPv4Network], list[str]]:
    """The ranges and the host names. Sandboxes have no IPv6, so none is denied and none allowed."""
    ranges, names = [], []
    for entry in entries or ():
        try:
            addresses = ip_network(entry, strict=False)
        except ValueError:
            read_entry(entry)  # else the word "dns" would open the resolvers
            names.append(entry)
        else:
            if isinstance(addresses, IPv4Network):
                ranges.append(addresses)
    return ranges, names
