"""Give a sandbox its network policy: the rules outside, then the interface inside."""

import asyncio
import secrets
from collections.abc import AsyncIterator
from contextlib import suppress

from sandboxd.backends.base import Backend, Site
from sandboxd.engine.background import Background
from sandboxd.engine.clones import Clone
from sandboxd.errors import Conflict, FileError, InvalidRequest
from sandboxd.guestlink import Launch
from sandboxd.host.firewall import read_policy
from sandboxd.host.uplink import Uplinks, surroundings
from sandboxd.model.network import AGENT, Network

_TOOL_SECONDS = 600


class Networks:
    def __init__(self, site: Site, backend: Backend) -> None:
        self._site = site
        self._backend = backend
        self._work = Background()
        self._uplinks = Uplinks(site.launcher)

    def check(self, network: Network | None) -> None:
        if network and network != "none":
            if not self._backend.capabilities.taps:
                raise InvalidRequest(f"the {self._backend.name} backend has no network", "use firecracker")
            if not self._site.config.network.enabled:
                raise InvalidRequest("this host gives sandboxes no network", "see network.enabled")
            read_policy(network, surroundings(self._site.config.network))

    async def apply(self, clone: Clone, network: Network) -> None:
        self.check(network)
        if not self._backend.capabilities.taps:
            return
        around, link = surroundings(self._site.config.network), clone.machine.link
        policy = read_policy(network, around)

        async def wire() -> None:
            # The slot must not pass to another sandbox while these rules are on their way in.
            async with clone.slot.wiring:
                if not clone.discarded and (policy or not clone.slot.fresh_tap):
                    await self._uplinks.apply(clone.slot, policy, around)

        await asyncio.shield(self._work.start(wire()))
        command_id = f"network-{secrets.token_hex(8)}"
        argv = [AGENT, "--network", "up" if policy else "down"]
        outcome = await link.run(command_id, Launch(argv, {}, "/", max_output=512, backstop=_TOOL_SECONDS))
        link.release(command_id)
        if policy and outcome.exit.exit_code:
            raise Conflict(
                f"the guest's interface did not come up: {outcome.stderr.decode(errors='replace')}"
            )
        if policy.dns:
            with suppress(FileError):  # the sandbox's own code has made it so
                text = "".join(f"nameserver {address}\n" for address in around.resolvers)
                await link.write_file("/etc/resolv.conf", _once(text.encode()), mode=0o644)


async def _once(data: bytes) -> AsyncIterator[bytes]:
    yield data
