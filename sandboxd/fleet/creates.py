"""The path of a create through the fleet: offers to one host after another, until one leases it."""

import asyncio
import secrets
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from msgspec import structs

from sandboxd.background import Background
from sandboxd.client.calls import Call, encode, new_id, target
from sandboxd.engine.engine import Engine
from sandboxd.engine.one_shot import sandbox_for
from sandboxd.errors import (
    Conflict,
    DaemonUnavailable,
    HostError,
    HostOverloaded,
    LimitExceeded,
    NodeLost,
    SandboxdError,
    SandboxLost,
    TemplateNotFound,
)
from sandboxd.fleet.load import Load
from sandboxd.fleet.offers import Offers, wish_of
from sandboxd.fleet.peer import Peer
from sandboxd.fleet.peers import Peers
from sandboxd.fleet.placement import PATIENCE, Candidate, Choice, Wish, choose
from sandboxd.fleet.stores import Stores
from sandboxd.fleet.wire import PATH, Answer, Holdings, Offer
from sandboxd.model.command import ExecResult, RunRequest
from sandboxd.model.sandbox import CreateRequest, SandboxInfo

# Each move loses its place in line, and stale reports can cause several at once. Later ones are spaced out.
_QUICK_MOVES, _BETWEEN_MOVES = 3, 5.0
# A fault may be the create's own, and must not be tried on the whole fleet.
_MOST_FAULTS = 3
_ABSENT = (DaemonUnavailable, NodeLost)
_UNABLE = (LimitExceeded, TemplateNotFound)
_FAULTS = (HostError, HostOverloaded, SandboxLost)


def _holder(found: Mapping[str, Holdings]) -> str | None:
    """The host that has the key's sandboxes, or else the checkpoint."""
    name = max(sorted(found), key=lambda name: (found[name].key, found[name].checkpoint))
    return name if found[name].key or found[name].checkpoint else None


def _worth_a_search(hosts: Sequence[Candidate], wish: Wish) -> bool:
    """Through whichever daemon, a group's members must choose among the same hosts."""
    if len(hosts) < 2 or all(host.holds for host in hosts):
        return False
    return wish.group is not None or not any(host.holds and host.room >= wish.count for host in hosts)


class Creates:
    def __init__(
        self, engine: Engine, peers: Peers, load: Load, stores: Stores, offers: Offers, work: Background
    ) -> None:
        self._engine = engine
        self._peers = peers
        self._load = load
        self._stores = stores
        self._offers = offers
        self._work = work

    async def create(self, request: CreateRequest, count: int, *, new_key: bool) -> list[SandboxInfo]:
        return (await self._lease(Offer(request=request, count=count, wait=True), new_key)).sandboxes

    async def run(self, run: RunRequest, *, new_key: bool) -> ExecResult:
        """If its host goes away, it runs again on another. It has no network, so that leaves no trace."""
        offer = Offer(request=sandbox_for(run, self._engine.host.config), count=1, wait=True, run=run)
        answer = await self._lease(offer, new_key)
        if answer.failure:
            raise answer.failure.to_error()
        assert answer.result
        return answer.result

    def holdings(self, key: str | None, checkpoint: str | None) -> Holdings:
        here = checkpoint is not None and self._engine.snapshots.has_checkpoint(checkpoint)
        return Holdings(key=self._offers.has_key(key), checkpoint=here)

    async def host_with_checkpoint(self, name: str) -> str | None:
        return _holder(await self._search(None, name))

    async def _lease(self, offer: Offer, new_key: bool) -> Answer:
        key, checkpoint = None if new_key else offer.request.idempotency_key, offer.request.checkpoint
        offer.request.idempotency_key = offer.request.idempotency_key or new_id()
        if key is None and checkpoint is None:
            return await self._place(offer, {})
        found = await self._search(key, checkpoint)
        if checkpoint is not None:
            return await self._offer(self._source(checkpoint, found), offer, patient=True)
        if holder := _holder(found):
            try:
                return await self._offer(holder, offer, patient=False)
            except _ABSENT:
                del found[holder]
        # An earlier try may be on any of these. A create's sandboxes may be in use, but never a run's.
        absent = [peer for peer in self._peers if peer.name not in found]
        for peer in absent if offer.run else ():
            self._work.start(self._withdraw(peer, key))
        return await self._place(offer, {peer.name: DaemonUnavailable("it is down") for peer in absent})

    def _source(self, checkpoint: str, found: Mapping[str, Holdings]) -> str:
        holders = sorted(name for name, it in found.items() if it.checkpoint)
        if len(holders) > 1:  # made at the same moment, or while one of them was lost
            raise Conflict(
                f"hosts {' and '.join(holders)} each have a checkpoint {checkpoint!r}",
                "remove it, and make it again",
            )
        holder = _holder(found)
        if not holder and (lost := [peer.name for peer in self._peers if peer.name not in found]):
            raise NodeLost(
                f"no host within reach has checkpoint {checkpoint!r}; it may be on {' or '.join(lost)}",
                "see `sandboxctl status --fleet`",
            )
        return holder or self._peers.name

    async def _search(self, key: str | None, checkpoint: str | None) -> dict[str, Holdings]:
        """By host, of those that answered. A checkpoint that none has waits for those that are down."""
        found = {self._peers.name: self.holdings(key, checkpoint)}
        call = Call("GET", target(f"{PATH}/holdings", key=key, checkpoint=checkpoint), Holdings)

        async def ask(peer: Peer, patient: bool) -> None:
            with suppress(*_ABSENT):
                found[peer.name] = await peer.send(call, patient=patient)

        if checkpoint or not _holder(found):
            await asyncio.gather(*(ask(peer, False) for peer in self._peers.up()))
        if checkpoint and not _holder(found):
            await asyncio.gather(*(ask(peer, True) for peer in self._peers if peer.name not in found))
        return found

    async def _place(self, first: Offer, failed: dict[str, SandboxdError]) -> Answer:
        request = first.request
        wish, seed, began = wish_of(request, first.count), secrets.token_hex(8), time.monotonic()
        timeout = self._engine.host.config.timeouts.create if request.timeout is None else request.timeout
        if _worth_a_search(self._load.candidates(wish), wish):
            await self._stores.search(wish.template, timeout / 4)
        full: set[str] = set()
        moves, instead = 0, None
        while True:
            waited = time.monotonic() - began
            left = max(0.0, timeout - waited)
            errors = [error for error in failed.values() if not isinstance(error, _ABSENT)]
            faults = [error for error in errors if isinstance(error, _FAULTS)]
            hosts = [
                replace(host, room=0) if host.name in full else host
                for host in self._load.candidates(wish)
                # With no time left for it, another build would only spread the image.
                if host.name not in failed and (left or not faults or host.holds)
            ]
            if len(faults) >= _MOST_FAULTS or (errors and not hosts):
                raise (faults or errors)[0]
            if timeout <= PATIENCE:
                waited = PATIENCE
            if not hosts:  # this host says why it takes nothing, or takes it after all
                choice = Choice(self._peers.name, wait=True)
            elif instead and any(host.name == instead for host in hosts):
                choice = Choice(instead, wait=False)
            else:
                choice = choose(hosts, wish, seed, waited)
            offer = structs.replace(
                first,
                request=structs.replace(request, timeout=left),
                wait=choice.wait,
                movable=moves < _QUICK_MOVES,
                movable_after=_BETWEEN_MOVES,
                waited=waited,
            )
            try:
                answer = await self._offer(choice.host, offer, patient=False)
            except (*_ABSENT, *_UNABLE, *_FAULTS) as error:
                if not hosts:
                    raise
                if isinstance(error, _ABSENT) and (peer := self._peers.named(choice.host)):
                    self._work.start(self._withdraw(peer, request.idempotency_key))
                failed[choice.host], instead = error, None
                continue
            if answer.sandboxes:
                return answer
            if instead := answer.instead:
                moves, full = moves + 1, set()
            full.add(choice.host)

    async def _withdraw(self, peer: Peer, key: str | None) -> None:
        """It may have leased the sandboxes before it went away, and nobody knows their ids."""
        with suppress(SandboxdError):
            await peer.send(Call("DELETE", target(f"{PATH}/offers", key=key), type(None)), patient=True)

    async def _offer(self, host: str, offer: Offer, *, patient: bool) -> Answer:
        if (peer := self._peers.named(host)) is None:
            return await self._offers.take(offer)
        template = wish_of(offer.request, offer.count).template
        call = Call("POST", f"{PATH}/offers", Answer, encode(offer))
        offered = peer.offered
        offered[template] += offer.count
        try:
            answer = await peer.send(call, patient=patient)
        finally:
            offered[template] -= offer.count
        peer.report.templates[template], peer.report.queued = answer.stock, answer.queued
        peer.report.space = answer.space
        return answer
