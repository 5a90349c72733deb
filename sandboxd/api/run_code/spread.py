"""In a fleet, a program runs on any node, and on another if that one fails it."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable
from contextlib import suppress

from aiohttp import web

from sandboxd.client.calls import target
from sandboxd.errors import DaemonUnavailable, NodeLost
from sandboxd.fleet import Fleet
from sandboxd.fleet.placement import choose_for_program

#: Seconds of the caller's patience that went by before the request reached this node.
WAITED_HEADER = "Sandboxd-Waited"
# With less time left, a node's 504 is its last word, and it keeps the run for the caller's next try.
_LEAST_TIME = 1.0
# Within the time for which a stopping daemon still answers.
_STOPPING_SECONDS = 2.0


def short_key(key: bytes) -> str:
    return key[:8].hex()


class Spread:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._under_way: set[asyncio.Timeout] = set()

    def stop(self) -> None:
        end = asyncio.get_running_loop().time() + _STOPPING_SECONDS
        for scope in self._under_way:
            if not scope.expired():
                scope.reschedule(min(end, scope.when() or end))

    async def run(
        self,
        template: str,
        key: bytes,
        body: bytes,
        labels: dict[str, str],
        period: tuple[float, float],
        here: Callable[[], Awaitable[web.Response]],
    ) -> web.Response | None:
        """`period` is from the request's arrival to its deadline. None if no node has answered by then."""
        loop, (arrived, deadline) = asyncio.get_running_loop(), period
        peers, tried, response = self._fleet.peers, set[str](), None
        scope = asyncio.timeout_at(deadline + _LEAST_TIME)
        try:
            async with scope:
                self._under_way.add(scope)
                await self._fleet.joined()
                while node := self._next(template, short_key(key), tried):
                    tried.add(node)
                    if (peer := peers.named(node)) is None:
                        response = await here()
                    else:
                        headers = {WAITED_HEADER: f"{loop.time() - arrived:.3f}"}
                        with suppress(DaemonUnavailable, NodeLost):
                            async with peer.exchange(
                                "POST", target("/run_code", labels), headers, body, patient=False
                            ) as reply:
                                data = await reply.read()
                            response = web.Response(
                                status=reply.status, body=data, content_type="application/json"
                            )
                    if response is not None and response.status < 500:
                        return response
                    if deadline - loop.time() < _LEAST_TIME:
                        break
        except TimeoutError:
            if not scope.expired():
                raise
        finally:
            self._under_way.discard(scope)
        return response if response is not None and response.status == 504 else None

    def _next(self, template: str, key: str, tried: set[str]) -> str | None:
        fleet = self._fleet
        parked = {peer.name: peer.report.parked for peer in fleet.peers.up()}
        nodes = [node for node in fleet.load.candidates(template) if node.name not in tried]
        for node in nodes:
            if key in (parked[node.name] if node.name in parked else fleet.parked()):
                return node.name
        if nodes:
            return choose_for_program(nodes, secrets.token_hex(8))
        return None if fleet.peers.name in tried else fleet.peers.name
