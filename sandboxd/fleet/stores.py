"""Which hosts have an image, or layers of it, in their store.

A store may hold thousands, so no report lists them. The hosts are asked when a create needs to know.
"""

import asyncio
from collections.abc import Mapping
from contextlib import suppress

from sandboxd.background import Background
from sandboxd.client.calls import Call, encode
from sandboxd.engine.engine import Engine
from sandboxd.errors import SandboxdError
from sandboxd.fleet.peer import Peer
from sandboxd.fleet.peers import Peers
from sandboxd.fleet.recipe_sync import RecipeSync
from sandboxd.fleet.wire import PATH, Inquiry, Stored

# Long enough for a group's creates to share one search. By then reports tell who has taken the image up.
_REMEMBERED = 5.0
_FOR_PEERS = 0.5
_FOR_REGISTRY = 3.0


class Stores:
    def __init__(self, engine: Engine, peers: Peers, recipes: RecipeSync, work: Background) -> None:
        self._catalog, self._peers, self._recipes, self._work = engine.catalog, peers, recipes, work
        self._searches: dict[str, asyncio.Task[None]] = {}
        self._found: dict[str, dict[str, Stored]] = {}

    def found(self, template: str) -> Mapping[str, Stored]:
        """By host, from a recent search."""
        return self._found.get(template, {})

    async def search(self, template: str, timeout: float) -> None:
        """It only informs a choice, so it never fails."""
        if template not in self._searches:
            self._searches[template] = self._work.start(self._search(template))
        if not (search := self._searches[template]).done():
            await asyncio.wait([search], timeout=timeout)

    async def answer(self, inquiry: Inquiry) -> Stored:
        await self._recipes.install(inquiry.template)
        held = sum(size for name, size in inquiry.layers.items() if self._catalog.has_layer(name))
        built = await self._catalog.is_built(inquiry.template)
        return Stored(built=built, share=held / (sum(inquiry.layers.values()) or 1))

    async def _search(self, template: str) -> None:
        found = self._found[template] = {}
        try:
            with suppress(SandboxdError, OSError):
                await self._recipes.install(template)
                self._catalog.recipe(template)  # no host is asked about a name that is wrong
                await self._ask_all(Inquiry(template=template), found)
                if not any(it.built for it in found.values()):
                    async with asyncio.timeout(_FOR_REGISTRY):
                        layers = {blob.name: blob.size or 1 for blob in await self._catalog.layers(template)}
                    await self._ask_all(Inquiry(template=template, layers=layers), found)
        finally:
            asyncio.get_running_loop().call_later(_REMEMBERED, self._forget, template)

    async def _ask_all(self, inquiry: Inquiry, found: dict[str, Stored]) -> None:
        call = Call("POST", f"{PATH}/stored", Stored, encode(inquiry))

        async def ask(peer: Peer) -> None:
            with suppress(SandboxdError, TimeoutError):
                async with asyncio.timeout(_FOR_PEERS):
                    found[peer.name] = await peer.send(call)

        found[self._peers.name] = await self.answer(inquiry)
        # A host of the first release reports no space, and has no such route.
        await asyncio.gather(*(ask(it) for it in self._peers.up() if it.report.accepting and it.report.space))

    def _forget(self, template: str) -> None:
        del self._searches[template], self._found[template]
