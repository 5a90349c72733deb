"""Who is in the fleet. Each daemon asks every address for its report, over and over."""

import asyncio
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from sandboxd.background import Background, Listeners
from sandboxd.client.calls import Call
from sandboxd.config import Config
from sandboxd.errors import NodeLost, SandboxdError
from sandboxd.fleet.discovery import urls_in_dns
from sandboxd.fleet.link import BROKEN, SILENCE, Link, describe
from sandboxd.fleet.peer import Peer
from sandboxd.fleet.wire import PATH, Report
from sandboxd.host import journal
from sandboxd.model.fleet import Member
from sandboxd.model.ids import node_tag, tag_of
from sandboxd.recent import Recent

_REPORT = Call("GET", f"{PATH}/report", Report)
_POLL_EVERY = 0.5
# In a large fleet the polls slow down, to keep to this.
_POLLS_A_SECOND = 50
_LOOK_UP_EVERY = 2.0
_STEP = 0.1
# Of a lost host that DNS no longer lists.
_REMEMBERED_FOR = 3600.0
_MOST_STRANGERS = 1024
_MOST_MOVED = 65536


@dataclass(eq=False)
class _Address:
    url: str
    tried: asyncio.Event = field(default_factory=asyncio.Event)
    #: Whether a known host, or this one, has answered here.
    known: bool = False
    problem: str | None = None


class Peers:
    def __init__(self, config: Config, link: Link, instance: str) -> None:
        self.name = config.fleet.name
        self.tag = node_tag(self.name)
        self.url: str | None = None
        self.dns_problem: str | None = None
        self.reported: Listeners[Peer] = Listeners()
        #: For sandboxes that have moved, the tag of the host that was last heard to have each.
        self.adopters: Recent[str, str] = Recent(_MOST_MOVED)
        self._config = config
        self._link = link
        self._instance = instance
        self._by_tag: dict[str, Peer] = {}
        self._addresses: dict[str, _Address] = {}
        self._polls: dict[str, asyncio.Task[None]] = {}
        #: When each tag of no known host was first asked for.
        self._strangers: dict[str, float] = {}
        self._work = Background()

    def __iter__(self) -> Iterator[Peer]:
        return iter(list(self._by_tag.values()))

    def up(self) -> list[Peer]:
        return [peer for peer in self._by_tag.values() if peer.up]

    def named(self, name: str) -> Peer | None:
        return self._by_tag.get(node_tag(name))

    def tag_for(self, sandbox_id: str) -> str | None:
        """Of the host that has the sandbox, or had it last and so knows what became of it."""
        claims = (it.tag for it in self if sandbox_id in it.report.adopted and it.state != "lost")
        return next(claims, None) or self.adopters.get(sandbox_id) or tag_of(sandbox_id)

    async def until_heard(self) -> None:
        """Long enough for each host that is up to have read this one's report again."""
        await asyncio.sleep(2 * self._poll_period())

    async def start(self) -> None:
        """Returns once each address has been tried."""
        self._work.start(self._watch())
        self._follow(set())
        if self._config.fleet.dns:
            await self._look_up()
            self._work.start(self._keep_looking_up())
        for address in list(self._addresses.values()):
            await address.tried.wait()

    async def close(self) -> None:
        await self._work.cancel()

    async def find(self, tag: str) -> Peer:
        """It waits for a host that may be new, or that has been restarting since this daemon started."""
        while (peer := self._by_tag.get(tag)) is None:
            since = self._strangers.setdefault(tag, time.monotonic())
            if len(self._strangers) > _MOST_STRANGERS:
                del self._strangers[next(iter(self._strangers))]
            complete = not self._config.fleet.dns and all(it.known for it in self._addresses.values())
            if complete or time.monotonic() - since >= self._config.fleet.lost_after:
                raise NodeLost(
                    f"no host within reach of {self.name} has the ids that begin with sb-{tag}",
                    "run the rollout again, in a new sandbox",
                )
            await asyncio.sleep(_STEP)
        return peer

    def unknown(self) -> list[Member]:
        found = [(it.url, it.problem) for it in self._addresses.values() if not it.known]
        found += [(self._config.fleet.dns or "", self.dns_problem)] if self.dns_problem else []
        return [Member(name=None, url=url, state="unknown", problem=problem) for url, problem in found]

    async def _keep_looking_up(self) -> None:
        while True:
            await asyncio.sleep(_LOOK_UP_EVERY)
            await self._look_up()

    async def _look_up(self) -> None:
        try:
            self._follow(await urls_in_dns(self._config))
            self.dns_problem = None
        except OSError as error:  # the last answer stands: the fleet should outlive its name server
            if not self.dns_problem:
                journal.log("warning", "fleet_dns", f"cannot resolve {self._config.fleet.dns}: {error}")
            self.dns_problem = f"cannot resolve it: {error.strerror or error}"

    def _follow(self, in_dns: set[str]) -> None:
        urls = in_dns.union(self._config.fleet.peers)
        for url in self._addresses.keys() - urls:
            gone = self._addresses.pop(url)
            self._polls.pop(url).cancel()
            gone.tried.set()
            self._fail(gone, "DNS no longer lists it")
        for url in urls - self._addresses.keys():
            self._addresses[url] = address = _Address(url)
            self._polls[url] = self._work.start(self._poll(address))

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(_POLL_EVERY)
            for peer in self:
                if not peer.up:
                    peer.end_hopeless_calls()
                    forgotten = peer.down_for > self._config.fleet.lost_after + _REMEMBERED_FOR
                    if forgotten and peer.url not in self._addresses:
                        del self._by_tag[peer.tag]

    async def _poll(self, address: _Address) -> None:
        while True:
            began = time.monotonic()
            try:
                async with (
                    asyncio.timeout(SILENCE),
                    await self._link.request(address.url, _REPORT.method, _REPORT.target, {}) as response,
                ):
                    report = _REPORT.decode(response.status, await response.read())
            except BROKEN as error:
                self._fail(address, describe(error), began)
            except SandboxdError as error:
                hints = {401: "its admin token differs", 403: "its admin token differs"}
                self._fail(address, (hints | {404: "it has no [fleet]"}).get(error.status, error.message))
            else:
                self._take(address, report)
            address.tried.set()
            await asyncio.sleep(self._poll_period())

    def _poll_period(self) -> float:
        return max(_POLL_EVERY, len(self._addresses) / _POLLS_A_SECOND)

    def _fail(self, address: _Address, problem: str, since: float | None = None) -> None:
        address.problem = problem
        for peer in self._by_tag.values():
            if peer.url == address.url:
                peer.failed(problem, since)

    def _take(self, address: _Address, report: Report) -> None:
        tag = node_tag(report.name)
        peer = self._by_tag.get(tag)
        for other in self._by_tag.values():
            if other.url == address.url and other is not peer:
                other.failed(f"host {report.name} has its address")
        elsewhere = peer and peer.up and peer.url != address.url
        if report.instance == self._instance:
            self.url = address.url
        elif tag == self.tag or (peer and elsewhere and peer.report.instance != report.instance):
            address.known = False
            address.problem = f"its name, {report.name}, is taken; give each host its own fleet.node"
            return
        elif not elsewhere:  # else it is one daemon with two addresses
            if peer is None:
                peer = Peer(self._link, address.url, report, self._config.fleet.lost_after)
                self._by_tag[tag] = peer
                journal.log("info", "peer_up", f"host {peer.name} is at {peer.url}")
            peer.answered(address.url, report)
            for sandbox_id in report.adopted:
                self.adopters.put(sandbox_id, tag)
            self.reported.notify(peer)
        address.known, address.problem = True, None
