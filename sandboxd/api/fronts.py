"""The APIs of other sandbox services, which the listeners serve beside our own."""

import asyncio
from collections.abc import Callable

from aiohttp import web

from sandboxd.api.e2b import E2bFront
from sandboxd.api.run_code import RunCodeFront
from sandboxd.engine import Engine
from sandboxd.fleet import Fleet

_DRAIN_SECONDS = 3.0
_DRAIN_STEP = 0.02


class Fronts:
    def __init__(self, engine: Engine, fleet: Fleet | None) -> None:
        self._run_code = RunCodeFront(engine, fleet)
        self._e2b = E2bFront(engine)

    def add_routes(self, app: web.Application, *, trusted: bool) -> None:
        self._run_code.add_routes(app, trusted=trusted)
        self._e2b.add_routes(app, trusted=trusted)

    async def drain(self, requests_to_come: Callable[[], bool]) -> None:
        """Answer whoever has connected. To a caller of /run_code, a dropped connection is a failed test."""
        await self._run_code.stop()
        for _ in range(int(_DRAIN_SECONDS / _DRAIN_STEP)):
            await asyncio.sleep(_DRAIN_STEP)
            if not (self._run_code.pending or requests_to_come()):
                return
