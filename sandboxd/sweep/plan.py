"""What a sweep is asked to do, as plain data."""

import itertools
import random
from collections.abc import Mapping, Sequence
from typing import Literal, get_args

from msgspec import Struct

from sandboxd.errors import InvalidRequest
from sandboxd.model.status import Setting
from sandboxd.model.text import suggest
from sandboxd.model.topology import Placement
from sandboxd.model.units import MIB, format_size

Mode = Literal["closed", "open", "barrier", "turn-barrier"]
Trainer = Literal["sync", "turn", "async"]
Objective = Literal["cost", "time", "tail"]

#: The names that AWS's density lab gives to placements.
LETTERS: dict[str, Placement] = {
    "A": "unpinned",
    "B": "core",
    "C": "siblings",
    "D": "pinned",
    "E": "two-per-core",
    "F": "pinned-core",
}
#: Each further axis, and the config key that it sets.
AXES = {
    "vcpus": "templates.{template}.vcpus",
    "memory": "templates.{template}.memory",
    "cpu_quota": "limits.cpu_quota",
    "pool": "templates.{template}.pool",
    "refill": "pool.refill_concurrency",
    "halt_poll_ns": "host.halt_poll_ns",
    "park_after": "leases.park_after",
}


class Training(Struct, frozen=True, kw_only=True):
    """The trainer. Prices are by the hour, for one host and for all GPUs.

    `turns` None is as measured, and `hosts` None is enough to start a whole step at once.
    """

    trainer: Trainer = "sync"
    batch_size: int = 32
    group_size: int = 8
    turns: int | None = None
    host_price: float = 0.0
    gpu_price: float = 0.0
    cliff_factor: float = 1.5
    margin: float = 0.2
    hosts: int | None = None
    objective: Objective | None = None

    @property
    def rollouts(self) -> int:
        return self.batch_size * self.group_size

    @property
    def waited_for(self) -> int:
        """The rollouts whose slowest ends a step."""
        return self.group_size if self.trainer == "async" else self.rollouts

    @property
    def priced(self) -> bool:
        return bool(self.host_price or self.gpu_price)

    @property
    def aim(self) -> Objective:
        """The objective that was asked for, or else the one that the prices imply."""
        return self.objective or ("cost" if self.priced else "tail")


class Workload(Struct, frozen=True, kw_only=True):
    """`kind` is a built-in workload, or `tasks` with the file's `path` and `digest`."""

    kind: str = "compute"
    path: str | None = None
    digest: str | None = None
    turns: int | None = None
    iterations: int = 200_000
    working_set: int = 16 * MIB
    think: float | None = None
    timeout: float = 60.0


class Variant(Struct, frozen=True):
    """One of the configs compared: a name, and the settings that make it."""

    name: str
    settings: dict[str, Setting]


def is_governed(settings: Mapping[str, Setting | None]) -> bool:
    """Whether the daemon picks the density. A cell's `density` is then the load that it is offered."""
    return settings.get("density") == "auto"


#: Variant, density and repeat.
PlannedCell = tuple[Variant, int, int]


class Plan(Struct, frozen=True, kw_only=True):
    """With `auto`, `densities` is the grid to search. `rate` is the open loop's, per unit of density."""

    template: str = "python"
    workload: Workload = Workload()
    variants: tuple[Variant, ...]
    densities: tuple[int, ...]
    auto: bool = False
    mode: Mode = "closed"
    rate: float | None = None
    samples: int = 150
    rounds: int = 3
    warmup: int = 1
    repeats: int = 3
    seed: int = 0
    #: Whether a search may go past the last of `densities`.
    open_ended: bool = False
    #: Whether a task that names a template runs in that one.
    own_templates: bool = False

    def rounds_at(self, density: int) -> int:
        return max(self.rounds, -(-self.samples // density))

    def rollouts_at(self, density: int) -> int:
        return (self.warmup + self.rounds_at(density)) * density

    def in_order(self, cells: Sequence[tuple[Variant, int]]) -> list[PlannedCell]:
        """Adds the repeats. Each has its own order, so that drift favours no cell."""
        order = random.Random(self.seed)
        return [(*cell, repeat) for repeat in range(self.repeats) for cell in order.sample(cells, len(cells))]


def placement_named(name: str) -> Placement:
    placements: tuple[Placement, ...] = get_args(Placement)
    if name.upper() in LETTERS:
        return LETTERS[name.upper()]
    for placement in placements:
        if placement == name.lower():
            return placement
    raise InvalidRequest(f"{name!r} is not a placement or a letter from A to F", suggest(name, placements))


def variants(
    configs: Sequence[str], axes: Mapping[str, Sequence[Setting]], template: str, usual: str = "shared"
) -> list[Variant]:
    """Every combination. A placement keeps the name that it was asked for by.

    `auto` has the first placement, or `usual` if it stands alone. It goes last: a search follows the others.
    """
    placements = [name for name in configs if name.lower() != "auto"]
    names = [*placements, "auto"] if len(placements) < len(configs) else placements
    made = {}
    for name, values in itertools.product(names, itertools.product(*axes.values())):
        settings: dict[str, Setting] = (
            {"placement": placement_named(placements[0] if placements else usual), "density": "auto"}
            if name == "auto"
            else {"placement": placement_named(name)}
        )
        words = [name.upper() if len(name) == 1 else name.lower()]
        for axis, value in zip(axes, values, strict=True):
            settings[AXES[axis].format(template=template)] = value
            shown = format_size(int(value)).replace(" ", "") if axis == "memory" else value
            words.append(f"{axis}={shown}")
        made[" ".join(words)] = settings
    return [Variant(name, settings) for name, settings in made.items()]
