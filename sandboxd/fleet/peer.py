"""Another host: whether it lives, and calls that end when it does not."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Literal, TypeVar

from aiohttp import ClientResponse

from sandboxd.client.calls import Call
from sandboxd.errors import DaemonUnavailable, NodeLost, SandboxdError
from sandboxd.fleet.link import BROKEN, NOT_CONNECTED, SILENCE, Link, describe
from sandboxd.fleet.wire import Report
from sandboxd.host import journal
from sandboxd.model.fleet import MISDIRECTED, NODE_HEADER
from sandboxd.model.ids import node_tag
from sandboxd.model.ports import PORT_HEADER
from sandboxd.model.units import format_duration
from sandboxd.service import Body

T = TypeVar("T")
_PAUSE = 0.1


class Peer:
    def __init__(self, link: Link, url: str, report: Report, lost_after: float) -> None:
        self.name = report.name
        self.tag = node_tag(report.name)
        self.url = url
        self.report = report
        self.problem: str | None = None
        #: Sandboxes on their way to it from here that its report does not count yet, by template.
        self.offered: Counter[str] = Counter()
        self._link = link
        self._lost_after = lost_after
        self._down_since: float | None = None
        self._back = asyncio.Event()
        #: Each call under way, and how long an outage it sits out.
        self._calls: dict[asyncio.Timeout, float] = {}

    @property
    def up(self) -> bool:
        return self._down_since is None

    @property
    def down_for(self) -> float:
        return 0.0 if self._down_since is None else time.monotonic() - self._down_since

    @property
    def state(self) -> Literal["up", "down", "lost"]:
        return "up" if self.up else "down" if self.down_for < self._lost_after else "lost"

    def answered(self, url: str, report: Report) -> None:
        if not self.up:
            journal.log("info", "peer_up", f"host {self.name} is back after {format_duration(self.down_for)}")
        self.url, self.report, self.problem, self._down_since = url, report, None, None
        self.offered = Counter()
        self._back.set()

    def failed(self, problem: str, since: float | None = None) -> None:
        self.problem = problem
        if self.up:
            journal.log("warning", "peer_down", f"host {self.name} at {self.url} is down: {problem}")
            self._down_since = since or time.monotonic()
            self._back.clear()

    def end_hopeless_calls(self) -> None:
        """A host that has lost its power breaks no connection."""
        for scope, patience in self._calls.items():
            if self.down_for >= patience and scope.when() is None:
                scope.reschedule(0)

    @asynccontextmanager
    async def exchange(
        self, method: str, target: str, headers: Mapping[str, str], body: Body, *, patient: bool
    ) -> AsyncIterator[ClientResponse]:
        """A `patient` call waits for a host that is down, until that is lost. None is sent twice."""
        if self.state == "lost":
            raise self._absence()
        scope = asyncio.timeout(None)
        try:
            async with scope:
                self._calls[scope] = self._lost_after if patient else min(SILENCE, self._lost_after)
                async with await self._request(method, target, headers, body, patient) as response:
                    yield response
        except BROKEN as error:
            if scope.expired():
                raise self._absence() from None
            raise DaemonUnavailable(f"the connection to host {self.name} broke: {describe(error)}") from None
        finally:
            del self._calls[scope]

    async def send(self, call: Call[T], *, patient: bool = False) -> T:
        """A `patient` call is also repeated, if it is safe to."""
        while True:
            try:
                async with self.exchange(call.method, call.target, {}, call.body, patient=patient) as reply:
                    return call.decode(reply.status, await reply.read())
            except DaemonUnavailable:
                if not (patient and call.repeatable):
                    raise
            await asyncio.sleep(_PAUSE)

    async def _request(
        self, method: str, target: str, headers: Mapping[str, str], body: Body, patient: bool
    ) -> ClientResponse:
        while True:
            while not self.up:
                if not patient:
                    raise self._absence()
                await self._back.wait()
            try:
                response = await self._link.request(
                    self.url, method, target, {**headers, NODE_HEADER: self.tag}, body
                )
            except NOT_CONNECTED as error:
                self.failed(describe(error))
                continue
            # The caller's own token was good, so a refusal of ours is not for it to see.
            refused = response.status == 401 and "WWW-Authenticate" in response.headers
            if PORT_HEADER in response.headers or (response.status != MISDIRECTED and not refused):
                return response
            response.close()
            self.failed("its admin token differs" if refused else "another host has its address")
            raise self._absence()

    def _absence(self) -> SandboxdError:
        cause = f"host {self.name} has been out of reach for {format_duration(self.down_for)}"
        if self.state == "lost":
            return NodeLost(f"{cause} ({self.problem})", "run the rollout again, in a new sandbox")
        return DaemonUnavailable(f"{cause} ({self.problem})", "see `sandboxctl status --fleet`")
