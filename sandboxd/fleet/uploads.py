"""Copy the archives that recipes name from the hosts that have them."""

import asyncio
import random
from collections.abc import Iterable
from contextlib import suppress
from weakref import WeakValueDictionary

from sandboxd.engine.engine import Engine
from sandboxd.errors import DaemonUnavailable, NodeLost
from sandboxd.fleet.peers import Peers
from sandboxd.fleet.wire import PATH


class Uploads:
    def __init__(self, engine: Engine, peers: Peers) -> None:
        self._engine = engine
        self._peers = peers
        self._turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    def missing(self, digests: Iterable[str]) -> list[str]:
        return [digest for digest in digests if not self._engine.store.root(digest).exists()]

    async def fetch(self, digests: Iterable[str]) -> None:
        """Those that no host within reach has stay missing."""
        for digest in self.missing(digests):
            async with self._turns.setdefault(digest, asyncio.Lock()):
                peers = self._peers.up()
                for peer in random.sample(peers, len(peers)):
                    if not self.missing([digest]):
                        break
                    with suppress(DaemonUnavailable, NodeLost):
                        async with peer.exchange(
                            "GET", f"{PATH}/roots/{digest}", {}, None, patient=False
                        ) as response:
                            if response.status == 200:  # it is stored under the digest of what arrives
                                await self._engine.templates.upload(response.content.iter_any())
