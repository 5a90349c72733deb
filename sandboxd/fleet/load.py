"""What this host and its peers have room for, in the terms of placement."""

from sandboxd.engine.admission.ledger import Need
from sandboxd.engine.catalog.template import Template
from sandboxd.engine.engine import Engine
from sandboxd.fleet.peer import Peer
from sandboxd.fleet.peers import Peers
from sandboxd.fleet.placement import Candidate
from sandboxd.fleet.wire import Stock
from sandboxd.model.template import Recipe

_USUAL = Recipe()


class Load:
    def __init__(self, engine: Engine, peers: Peers) -> None:
        #: Until it has caught up with the fleet's recipes.
        self.starting = True
        self._engine = engine
        self._peers = peers

    @property
    def accepting(self) -> bool:
        return not (self.starting or self._engine.programs.stopping or self._engine.admission.draining)

    @property
    def capacity(self) -> int:
        return self._engine.admission.ledger.capacity.density

    def stock(self, name: str, recipe: Recipe | None = None) -> Stock:
        engine, admission = self._engine, self._engine.admission
        template = engine.catalog.templates.get(name)
        need = Need.of(name, recipe or (template.recipe if template else _USUAL))
        first_in_line = not admission.queued or admission.ledger.within_reserve(need, 1)
        return Stock(
            room=admission.ledger.room(need)[0] if first_in_line else 0,
            ceiling=admission.ledger.ceiling(need)[0],
            warm=sum(engine.pool.warm(name).values()),
            holds=bool(template and self._holds(template)),
            unfit=bool(
                template and ((template.resident and not template.image) or engine.pool.trouble(name))
            ),
        )

    def stocks(self) -> dict[str, Stock]:
        active = self._engine.catalog.active(self._engine.admission.ledger.templates())
        return {template.name: self.stock(template.name) for template in active if self._holds(template)}

    def candidates(self, template: str) -> list[Candidate]:
        """The hosts that take new work."""
        found = [_of_peer(peer, template) for peer in self._peers.up() if peer.report.accepting]
        if self.accepting:
            queued = self._engine.admission.queued
            found.append(_candidate(self._peers.name, self.capacity, self.stock(template), queued, 0, 0))
        return found

    def _holds(self, template: Template) -> bool:
        """Only while it is in use. The idle ones in the cache may be thousands, and hashing finds them."""
        return bool(
            template.name in self._engine.catalog.pooled.templates
            or (template.build and not template.queued)
            or template.source == "config"
            or (template.image and self._engine.admission.ledger.leased(template=template.name))
        )


def _of_peer(peer: Peer, template: str) -> Candidate:
    report = peer.report
    stock = report.templates.get(template, report.other)
    return _candidate(
        peer.name, report.capacity, stock, report.queued, peer.offered.total(), peer.offered[template]
    )


def _candidate(name: str, capacity: int, stock: Stock, queued: int, offered: int, same: int) -> Candidate:
    """`offered` are on their way there, and `same` of those are of this template."""
    return Candidate(
        name=name,
        capacity=capacity,
        room=max(0, stock.room - offered),
        ceiling=stock.ceiling,
        queued=max(queued, offered - stock.room),
        warm=max(0, stock.warm - same),
        holds=stock.holds,
        unfit=stock.unfit,
    )
