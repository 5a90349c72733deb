"""From a name to the addresses that a guest may reach under it."""

from functools import lru_cache
from ipaddress import IPv4Address, IPv4Network

import dns.asyncresolver
import dns.exception
import dns.resolver

from sandboxd.host.net.proxy.messages import Grant

# So many fit a DNS reply of 512 bytes, whatever the name.
_MOST_ADDRESSES = 8
_CACHED_NAMES = 2048
_LOOK_UP_SECONDS = 10.0


class Refused(Exception):
    """The guest may not reach this. The message is for its log."""


class Unreachable(Exception):
    """The guest may reach this, but the proxy could not."""


class NoSuchName(Unreachable):
    pass


async def addresses_of(name: str, port: int | None, grant: Grant) -> list[str]:
    """Only a name that the grant covers is sent to a resolver, so a look-up carries nothing else out."""
    if not grant.covers(name, port):
        raise Refused("not in the policy")
    try:
        answer = await _resolver(tuple(grant.around.resolvers)).resolve(f"{name}.", "A")
    except (dns.resolver.NXDOMAIN, dns.resolver.NoAnswer):
        raise NoSuchName("the name has no IPv4 address") from None
    except dns.exception.DNSException:
        raise Unreachable("the resolvers failed") from None
    spans = (
        {(port, port)} if port else {span for each in grant.hosts if each.covers(name) for span in each.ports}
    )
    found = [IPv4Network(record.address) for record in answer][: 2 * _MOST_ADDRESSES]
    usable = [each for each in found if not all(grant.around.shuts_out(each, span) for span in spans)]
    if usable:
        return [str(each.network_address) for each in usable[:_MOST_ADDRESSES]]
    raise Refused("the name has a private address, or the host's")


@lru_cache(maxsize=4)
def _resolver(servers: tuple[IPv4Address, ...]) -> dns.asyncresolver.Resolver:
    resolver = dns.asyncresolver.Resolver(configure=False)
    resolver.nameservers = [str(server) for server in servers]
    resolver.lifetime = _LOOK_UP_SECONDS
    resolver.cache = dns.resolver.LRUCache(_CACHED_NAMES)
    return resolver
