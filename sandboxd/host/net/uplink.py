"""A slot's link to the host. It is made only for a sandbox that asks for network, so others pay nothing."""

import asyncio
import os
import re
import socket
import tempfile
import time
from contextlib import suppress
from ipaddress import IPv4Address, IPv4Network
from pathlib import Path
from typing import IO, Any

import psutil

from sandboxd.config.schema import Networking
from sandboxd.errors import HostError
from sandboxd.host import journal, netlink
from sandboxd.host.launcher.client import Launcher
from sandboxd.host.net.firewall import GATEWAY, HOST_LINK_PREFIX, TABLE, host_rules, read_log, slot_rules
from sandboxd.host.net.policy import Policy, Surroundings
from sandboxd.host.programs import find_program
from sandboxd.host.slots import Slot
from sandboxd.host.tap import LINK_MAC, TAP_NAME, UPLINK, inside
from sandboxd.model.network import NetworkLog

_RELOAD_AFTER = 5.0
_FORWARDING = Path("/proc/sys/net/ipv4/ip_forward")
# The second file names the real resolvers where the first has only systemd's stub.
_RESOLVER_FILES = (Path("/etc/resolv.conf"), Path("/run/systemd/resolve/resolv.conf"))


def surroundings(config: Networking) -> Surroundings:
    own = [
        IPv4Address(address.address)
        for name, addresses in psutil.net_if_addrs().items()
        if not name.startswith(HOST_LINK_PREFIX)
        for address in addresses
        if address.family == socket.AF_INET
    ]
    return Surroundings(config.subnet, config.open, config.dns or _host_resolvers(), own)


def _host_resolvers() -> list[IPv4Address]:
    for path in _RESOLVER_FILES:
        with suppress(OSError, ValueError):
            listed = map(IPv4Address, re.findall(r"^nameserver\s+([0-9.]+)\s", path.read_text() + "\n", re.M))
            if usable := [address for address in listed if not address.is_loopback]:
                return usable
    return []


class Uplinks:
    def __init__(self, launcher: Launcher) -> None:
        self._launcher = launcher
        self._host_rules = ""
        self._loaded_at = 0.0
        self._loading = asyncio.Lock()

    async def apply(self, slot: Slot, policy: Policy, around: Surroundings) -> None:
        """The rules come before the link, so that nothing ever passes unfiltered. Do not cancel this call."""
        assert slot.namespace
        slot.fresh_tap = False
        await self._prepare_host(around)
        await self._load(slot_rules(policy, around), slot.namespace)
        namespace = await self._launcher.namespace(slot.namespace)
        await asyncio.to_thread(_connect, namespace, slot.index, around.subnet)

    @staticmethod
    def is_connected(slot: Slot) -> bool:
        """Whether its sandbox has ever had network. A slot loses its link before its next use."""
        return netlink.has_link(f"{HOST_LINK_PREFIX}{slot.index}")

    async def log(self, slot: Slot) -> NetworkLog:
        """The addresses that the slot's rules have seen."""
        with tempfile.TemporaryFile() as file:
            # The launcher keeps only the end of a program's output.
            argv = ["/bin/sh", "-c", 'exec "$@" >"$0"', _path_of(file), _nft(), "--json", "list", "table"]
            ending = await self._launcher.run([*argv, *TABLE.split()], namespace=slot.namespace)
            if ending.code:
                raise HostError(f"cannot read the firewall's log: nft {ending}")
            return read_log(file.read())

    async def _prepare_host(self, around: Surroundings) -> None:
        async with self._loading:
            # Unchanged rules are loaded again now and then: another firewall's reload flushes every table.
            rules = host_rules(around)
            if rules != self._host_rules or time.monotonic() - self._loaded_at > _RELOAD_AFTER:
                await self._load(rules, None)
                self._host_rules, self._loaded_at = rules, time.monotonic()
            if _FORWARDING.read_text().strip() == "0":
                _FORWARDING.write_text("1")
                journal.log("warning", "forwarding", "turned on net.ipv4.ip_forward for a sandbox's network")

    async def _load(self, rules: str, namespace: str | None) -> None:
        with tempfile.TemporaryFile("w") as file:
            file.write(rules)
            file.flush()
            ending = await self._launcher.run([_nft(), "--file", _path_of(file)], namespace=namespace)
        if ending.code:
            raise HostError(f"cannot load the firewall's rules: nft {ending}")


def _nft() -> str:
    return find_program("nft", "install nftables")


def _path_of(file: IO[Any]) -> str:
    return f"/proc/{os.getpid()}/fd/{file.fileno()}"


def _connect(namespace: Path, index: int, subnet: IPv4Network) -> None:
    if 2 * index + 1 >= subnet.num_addresses:
        raise HostError(f"network.subnet {subnet} has no addresses left for slot {index}", "widen it")
    name, outer, inner = f"{HOST_LINK_PREFIX}{index}", subnet[2 * index], subnet[2 * index + 1]
    try:
        if not netlink.has_link(name):
            with namespace.open("rb") as target:
                netlink.add_veth(name, LINK_MAC, UPLINK, target.fileno())
        with suppress(FileNotFoundError):
            Path(f"/proc/sys/net/ipv6/conf/{name}/disable_ipv6").write_text("1")
        netlink.set_address(name, outer, 31)
        netlink.bring_up(name)
        with inside(namespace):
            _FORWARDING.write_text("1")
            for device, address, prefix in ((UPLINK, inner, 31), (TAP_NAME, IPv4Address(GATEWAY), 30)):
                netlink.set_address(device, address, prefix)
                netlink.bring_up(device)
            netlink.set_default_route(outer)
    except OSError as error:
        raise HostError(f"cannot connect the sandbox: {error}", "load the veth module") from None
