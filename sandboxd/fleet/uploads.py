"""Copy the uploads that recipes need from the hosts that have them."""

import asyncio
import random
from contextlib import suppress
from weakref import WeakValueDictionary

from sandboxd.engine.engine import Engine
from sandboxd.errors import DaemonUnavailable, NodeLost
from sandboxd.fleet.peers import Peers
from sandboxd.fleet.wire import PATH
from sandboxd.model.template import Recipe


class Uploads:
    def __init__(self, engine: Engine, peers: Peers) -> None:
        self._engine = engine
        self._peers = peers
        self._turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    def missing(self, recipe: Recipe) -> set[str]:
        return {digest for digest in self._engine.store.uploads_of(recipe) if not self._has(digest)}

    async def fetch(self, recipe: Recipe) -> None:
        """Those that no host within reach has stay missing."""
        tried: set[str] = set()
        while wanted := self.missing(recipe) - tried:  # a manifest that has arrived names more
            tried |= wanted
            for digest in wanted:
                async with self._turns.setdefault(digest, asyncio.Lock()):
                    await self._fetch(digest)

    def _has(self, digest: str) -> bool:
        return self._engine.store.root(digest).exists()

    async def _fetch(self, digest: str) -> None:
        peers = self._peers.up()
        for peer in random.sample(peers, len(peers)):
            if self._has(digest):
                return
            with suppress(DaemonUnavailable, NodeLost):
                async with peer.exchange(
                    "GET", f"{PATH}/roots/{digest}", {}, None, patient=False
                ) as response:
                    if response.status == 200:  # it is stored under the digest of what arrives
                        await self._engine.templates.upload(response.content.iter_any())
