"""What this host and its peers have room for, in the terms of placement."""

from contextlib import suppress

from msgspec import structs

from sandboxd.engine.admission.ledger import Ledger, Need
from sandboxd.engine.catalog.template import Template
from sandboxd.engine.engine import Engine
from sandboxd.errors import SandboxdError
from sandboxd.fleet.peer import Peer
from sandboxd.fleet.peers import Peers
from sandboxd.fleet.placement import Candidate, Wish
from sandboxd.fleet.stores import Stores
from sandboxd.fleet.wire import Space, Stock
from sandboxd.model.template import Recipe

_USUAL = Recipe()


class Load:
    def __init__(self, engine: Engine, peers: Peers, stores: Stores) -> None:
        #: Until it has caught up with the fleet's recipes.
        self.starting = True
        self._engine = engine
        self._peers = peers
        self._stores = stores

    @property
    def accepting(self) -> bool:
        return not (self.starting or self._engine.programs.stopping or self._engine.admission.draining)

    @property
    def capacity(self) -> int:
        return self._engine.admission.ledger.capacity.density

    def need(self, wish: Wish) -> Need:
        recipe = _USUAL
        with suppress(SandboxdError):  # the host that gets the create says what is wrong
            recipe = self._engine.catalog.recipe(wish.template)
        return Need.of(wish.template, structs.replace(recipe, **dict(wish.size)) if wish.size else recipe)

    def space(self) -> Space:
        ledger = self._engine.admission.ledger
        return Space(free=ledger.left(), empty=Ledger(ledger.capacity).left())

    def stock(self, name: str, need: Need | None = None) -> Stock:
        engine, admission = self._engine, self._engine.admission
        template = engine.catalog.templates.get(name)
        need = need or Need.of(name, template.recipe if template else _USUAL)
        pool = engine.catalog.pool_of(template) if template else name
        first_in_line = not admission.queued or admission.ledger.within_reserve(need, 1)
        return Stock(
            room=admission.ledger.room(need)[0] if first_in_line else 0,
            ceiling=admission.ledger.ceiling(need)[0],
            warm=engine.pool.pooled(pool),
            holds=bool(template and self._holds(template)),
            unfit=bool(
                template and ((template.resident and not template.image) or engine.pool.trouble(pool))
            ),
        )

    def stocks(self) -> dict[str, Stock]:
        active = self._engine.catalog.active(self._engine.admission.ledger.templates())
        return {template.name: self.stock(template.name) for template in active if self._holds(template)}

    def candidates(self, wish: Wish) -> list[Candidate]:
        """The hosts that take new work. One of the first release would refuse a create that names a size."""
        need = self.need(wish)
        found = [
            self._of_peer(peer, wish, need)
            for peer in self._peers.up()
            if peer.report.accepting and (peer.report.space or not wish.size)
        ]
        if self.accepting:
            stock, queued = self.stock(wish.template, need), self._engine.admission.queued
            builds = self._engine.catalog.builds()
            found.append(self._candidate(self._peers.name, wish, self.capacity, stock, queued, builds))
        return found

    def _holds(self, template: Template) -> bool:
        """Only while it is in use. The idle ones in the cache may be thousands, and a search finds them."""
        return bool(
            template.name in self._engine.catalog.pooled.templates
            or (template.build and not template.queued)
            or template.source == "config"
            or (template.image and self._engine.admission.ledger.leased(template=template.name))
        )

    def _of_peer(self, peer: Peer, wish: Wish, need: Need) -> Candidate:
        """Its report, less what is on its way there."""
        report, offered = peer.report, +peer.offered
        stock = report.templates.get(wish.template, report.other)
        if report.space and (wish.size or stock is report.other):
            room = 0 if report.queued else report.space.free.room(need)
            stock = structs.replace(stock, room=room, ceiling=report.space.empty.room(need))
        queued = max(report.queued, offered.total() - stock.room)
        stock = structs.replace(
            stock,
            room=max(0, stock.room - offered.total()),
            warm=max(0, stock.warm - offered[wish.template]),
            holds=stock.holds or wish.template in offered,
        )
        builds = report.builds + sum(name not in report.templates for name in offered)
        return self._candidate(peer.name, wish, report.capacity, stock, queued, builds)

    def _candidate(
        self, name: str, wish: Wish, capacity: int, stock: Stock, queued: int, builds: int
    ) -> Candidate:
        stored = self._stores.found(wish.template).get(name)
        return Candidate(
            name=name,
            capacity=capacity,
            room=stock.room,
            ceiling=stock.ceiling,
            queued=queued,
            warm=0 if wish.size else stock.warm,
            holds=stock.holds or bool(stored and stored.built),
            layers=stored.share if stored else 0.0,
            builds=builds,
            unfit=stock.unfit,
        )
