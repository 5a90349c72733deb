"""Give a sandbox its network policy: the rules outside, then the interface inside."""

import asyncio
import secrets
import time
from collections.abc import Callable, Mapping
from contextlib import suppress

from sandboxd.backends.base import Backend, Site
from sandboxd.background import Background
from sandboxd.config.schema import Networking
from sandboxd.errors import Conflict, FileError, InvalidRequest
from sandboxd.guestlink import GuestLink, Launch
from sandboxd.guestlink.files import in_one_piece
from sandboxd.host.net.firewall import GATEWAY
from sandboxd.host.net.policy import Surroundings, read_policy
from sandboxd.host.net.proxy.client import Proxy
from sandboxd.host.net.proxy.messages import Grant
from sandboxd.host.net.uplink import Uplinks, surroundings
from sandboxd.host.slots import Slot
from sandboxd.model.network import AGENT, Network, NetworkLog, hosts_in

_TOOL_SECONDS = 600
_SURROUNDINGS_SECONDS = 5.0


class Networks:
    def __init__(self, site: Site, backend: Backend) -> None:
        self._site = site
        self._backend = backend
        self._work = Background()
        self._uplinks = Uplinks(site.launcher)
        self._proxy = Proxy(site.launcher, site.roster.own(site.config.runtime_dir) / "proxy.sock")
        self._known: tuple[Networking, Surroundings] | None = None
        self._looked_at = 0.0

    async def recover(self, leased: Mapping[Slot, Network]) -> None:
        """At start. The rules and the proxy have outlived the last daemon, and are left as they are."""
        await self._proxy.take_over(
            {slot: Grant(hosts_in(network), self._surroundings()) for slot, network in leased.items()}
        )

    async def keep_proxy(self) -> None:
        await self._proxy.keep_running()

    def check(self, network: Network | None) -> None:
        if network and network != "none":
            if not self._backend.capabilities.taps:
                raise InvalidRequest(f"the {self._backend.name} backend has no network", "use firecracker")
            if not self._site.config.network.enabled:
                raise InvalidRequest("this host gives sandboxes no network", "see network.enabled")
            read_policy(network, self._surroundings())

    async def connect(
        self,
        slot: Slot,
        link: GuestLink,
        network: Network,
        ended: Callable[[], bool],
        in_force: Callable[[], None] | None = None,
        *,
        used: bool = False,
    ) -> None:
        """`ended` tells whether the guest has given up its slot. `in_force` is called once the rules are.

        A `used` guest has run its holder's code, which may have broken its interface.
        """
        self.check(network)
        if not self._backend.capabilities.taps:
            return
        around = self._surroundings()
        policy = read_policy(network, around)

        async def wire() -> None:
            # The slot must not pass to another sandbox while these rules are on their way in.
            async with slot.wiring:
                if not ended() and (policy or not slot.fresh_tap):
                    await self._uplinks.apply(slot, policy, around)
                    await self._proxy.grant(slot, Grant(policy.hosts, around))
                if in_force:
                    in_force()

        await asyncio.shield(self._work.start(wire()))
        command_id = f"network-{secrets.token_hex(8)}"
        argv = [AGENT, "--network", "up" if policy else "down"]
        outcome = await link.run(command_id, Launch(argv, {}, "/", max_output=512, backstop=_TOOL_SECONDS))
        link.release(command_id)
        if policy and outcome.exit.exit_code:
            raise Conflict(
                f"the guest's interface did not come up: {outcome.stderr.decode(errors='replace')}",
                origin="sandbox" if used else "request",
            )
        if policy.dns or policy.hosts:
            resolvers = around.resolvers if policy.dns else [GATEWAY]
            with suppress(FileError):  # the sandbox's own code has made it so
                text = "".join(f"nameserver {address}\n" for address in resolvers)
                await link.write_file("/etc/resolv.conf", in_one_piece(text.encode()), mode=0o644)

    async def log(self, slot: Slot) -> NetworkLog:
        async with slot.wiring:
            if not (slot.namespace and self._uplinks.is_connected(slot)):
                return NetworkLog()
            names, addresses = await self._proxy.log(slot), await self._uplinks.log(slot)
        return NetworkLog(names.attempts + addresses.attempts, names.truncated or addresses.truncated)

    def _surroundings(self) -> Surroundings:
        """Listing the addresses of thousands of links is slow, so that is mostly done on the side."""
        config = self._site.config.network
        if self._known is None or self._known[0] != config:
            self._known, self._looked_at = (config, surroundings(config)), time.monotonic()
        elif time.monotonic() - self._looked_at > _SURROUNDINGS_SECONDS:
            self._looked_at = time.monotonic()
            self._work.start(self._look_again(config))
        return self._known[1]

    async def _look_again(self, config: Networking) -> None:
        self._known = config, await asyncio.to_thread(surroundings, config)
