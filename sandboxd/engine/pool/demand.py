"""The pools that are no template's own: blanks, promoted images, and templates at another size.

Each begins at its first use, grows with its bursts, shrinks when they stop, and ends when it has been idle.
"""

import asyncio
import math
import time
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field

from sandboxd.backends.base import Image, Site
from sandboxd.engine.pool.pool import Pool
from sandboxd.model.status import PoolStatus

# Creates this close together count as one burst.
_BURST = 2.0
_HALVE_EVERY = 60.0
_IDLE = 900.0
_MOST_BLANKS = 16


@dataclass
class _Demand:
    image: Image
    burst: float = 0.0
    peak: float = 0.0
    used_at: float = field(default_factory=time.monotonic)


class DemandPools:
    def __init__(self, site: Site, pool: Pool) -> None:
        #: The name of a pool that stays, however idle.
        self.standing: str | None = None
        self._site, self._pool = site, pool
        #: By pool, in order of last use.
        self._demands: OrderedDict[str, _Demand] = OrderedDict()
        self._timer: asyncio.TimerHandle | None = None

    def use(self, image: Image, count: int) -> None:
        known = self._demands.get(image.pool)
        demand = known if known and known.image == image else _Demand(image)
        now = time.monotonic()
        demand.burst = demand.burst * math.exp((demand.used_at - now) / _BURST) + count
        demand.used_at, self._demands[image.pool] = now, demand
        self._demands.move_to_end(image.pool)
        if demand is not known or demand.burst >= demand.peak + 1:
            demand.peak = demand.burst
            self._pool.stock(image, demand.peak)
        if demand is not known:
            self._drop_surplus()
            self._timer = self._timer or asyncio.get_running_loop().call_later(_HALVE_EVERY, self._shrink)

    def images(self) -> list[Image]:
        """The one used longest ago first."""
        return [demand.image for demand in self._demands.values()]

    def has(self, name: str) -> bool:
        return name in self._demands

    def drop(self, which: Callable[[Image], bool]) -> None:
        for image in filter(which, self.images()):
            del self._demands[image.pool]
            self._pool.drop(image.pool)

    def restock(self, *, anew: bool) -> None:
        """After a change of the config. `anew` also replaces the clones."""
        self._drop_surplus()
        for name, demand in self._demands.items():
            if anew:
                self._pool.drop(name)
            self._pool.stock(demand.image, demand.peak)

    def describe(self) -> list[PoolStatus]:
        return [
            PoolStatus(
                template=image.template if image.root else None,
                vcpus=image.recipe.vcpus,
                memory=image.recipe.memory,
                disk=image.recipe.disk,
                pooled=self._pool.pooled(image.pool),
                pool_target=self._pool.target(image.pool),
            )
            for image in self.images()
        ]

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()

    def _drop_surplus(self) -> None:
        latest = self.images()[::-1]
        blanks = [image for image in latest if not image.root and image.pool != self.standing]
        others = [image for image in latest if image.root]
        surplus = blanks[_MOST_BLANKS:] + others[self._site.config.pool.templates :]
        self.drop(surplus.__contains__)

    def _shrink(self) -> None:
        cutoff = time.monotonic() - _IDLE
        self.drop(lambda image: self._demands[image.pool].used_at < cutoff and image.pool != self.standing)
        for demand in self._demands.values():
            demand.peak /= 2
        self.restock(anew=False)
        loop = asyncio.get_running_loop()
        self._timer = loop.call_later(_HALVE_EVERY, self._shrink) if self._demands else None
