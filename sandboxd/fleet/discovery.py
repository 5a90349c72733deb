"""The addresses at which peers may be. No other address is ever called."""

import asyncio
import socket
from collections.abc import Iterable

from sandboxd.config import Config


async def resolve(name: str) -> Iterable[str]:
    found = await asyncio.get_running_loop().getaddrinfo(name, None, type=socket.SOCK_STREAM)
    return [str(address[0]) for *_, address in found]


async def urls_in_dns(config: Config) -> set[str]:
    """Raises OSError."""
    if not (config.fleet.dns and config.api.listen):
        return set()
    scheme, port = "https" if config.api.tls_cert else "http", config.api.listen[1]
    hosts = (f"[{host}]" if ":" in host else host for host in await resolve(config.fleet.dns))
    return {f"{scheme}://{host}:{port}" for host in hosts}
