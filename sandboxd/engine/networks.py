"""Give a sandbox its network policy: the rules outside, then the interface inside."""

import asyncio
import secrets
import time
from collections.abc import Callable
from contextlib import suppress

from sandboxd.backends.base import Backend, Site
from sandboxd.background import Background
from sandboxd.config.schema import Networking
from sandboxd.errors import Conflict, FileError, InvalidRequest
from sandboxd.guestlink import GuestLink, Launch
from sandboxd.guestlink.files import in_one_piece
from sandboxd.host.net.firewall import Surroundings, read_policy
from sandboxd.host.net.uplink import Uplinks, surroundings
from sandboxd.host.slots import Slot
from sandboxd.model.network import AGENT, Network

_TOOL_SECONDS = 600
_SURROUNDINGS_SECONDS = 5.0


class Networks:
    def __init__(self, site: Site, backend: Backend) -> None:
        self._site = site
        self._backend = backend
        self._work = Background()
        self._uplinks = Uplinks(site.launcher)
        self._known: tuple[Networking, Surroundings] | None = None
        self._looked_at = 0.0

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
        if policy.dns:
            with suppress(FileError):  # the sandbox's own code has made it so
                text = "".join(f"nameserver {address}\n" for address in around.resolvers)
                await link.write_file("/etc/resolv.conf", in_one_piece(text.encode()), mode=0o644)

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
