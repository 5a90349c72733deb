"""What an analysis finds. `labsweep analyze --json` prints these."""

from collections.abc import Mapping
from typing import Literal

from msgspec import Struct

from sandboxd.model.sandbox import MemoryUse
from sandboxd.model.status import Setting
from sandboxd.sweep.plan import Plan, Training, is_governed
from sandboxd.sweep.run_folder import Ceiling, Provenance


class Cell(Struct, kw_only=True):
    """One config at one density. Intervals are of 95%, and an end is null where nothing bounds it."""

    density: int
    samples: int
    p50_ms: float
    p50_interval_ms: tuple[float, float | None]
    p99_ms: float
    p99_interval_ms: tuple[float, float | None]
    mean_ms: float
    group_ms: float
    rollouts_per_hour: float
    errors: int
    timeouts: int
    retries: int
    changed_verdicts: int
    few_samples: bool
    generator_bound: bool
    step_seconds: float
    amplification: float
    steps_per_hour: float
    hosts: int
    host_seconds_per_step: float
    cost_per_step: float | None
    tail_causes_ms: dict[str, float]
    idle_memory: MemoryUse | None
    working_memory: MemoryUse | None
    #: Where the daemon chose the density: its mean limit. `density` is then the load that was offered.
    limit: int | None = None


class ConfigFindings(Struct, kw_only=True):
    """`threshold_ms` is the p99 that marks the cliff. `settings` make this config, where they are known."""

    cliff_density: int | None
    #: From here p99 is over the threshold, though perhaps by chance.
    rising_density: int | None
    recommended_density: int | None
    reason: str
    binds: Literal["cpu", "memory"] | None
    binds_reason: str
    threshold_ms: float
    ceiling: Ceiling | None
    settings: dict[str, Setting]
    cells: list[Cell]

    @property
    def governed(self) -> bool:
        return is_governed(self.settings)

    def recommended(self) -> Cell | None:
        return next((cell for cell in self.cells if cell.density == self.recommended_density), None)


def best_config(configs: Mapping[str, ConfigFindings]) -> str | None:
    """The least cost per step, or without prices the least host time."""
    cells = {name: cell for name, config in configs.items() if (cell := config.recommended())}
    return min(
        cells, key=lambda name: cells[name].cost_per_step or cells[name].host_seconds_per_step, default=None
    )


class Findings(Struct, kw_only=True):
    """`plan` and `provenance` are null for a bare CSV."""

    version: int = 1
    source: str
    recommended_config: str | None
    caveats: list[str]
    configs: dict[str, ConfigFindings]
    training: Training
    plan: Plan | None
    provenance: Provenance | None
