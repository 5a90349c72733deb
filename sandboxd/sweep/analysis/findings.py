"""What an analysis finds. `labsweep analyze --json` prints these."""

from collections.abc import Mapping
from typing import Literal

from msgspec import Struct

from sandboxd.model.sandbox import MemoryUse
from sandboxd.model.status import Setting
from sandboxd.sweep.plan import Objective, Plan, Training, is_governed
from sandboxd.sweep.run_folder import Ceiling, Provenance

Interval = tuple[float, float]


class OnHosts(Struct, kw_only=True):
    """A step on this many hosts."""

    hosts: int
    step_seconds: float
    cost_per_step: float | None

    @property
    def outlay(self) -> float:
        """The cost of a step, or without prices its host-seconds."""
        return self.hosts * self.step_seconds if self.cost_per_step is None else self.cost_per_step


class Cell(OnHosts, kw_only=True):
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
    #: The few whose verdicts changed most often.
    changed_tasks: list[str] = []
    few_samples: bool
    generator_bound: bool
    #: A step's time and cost lie within this factor, either way.
    step_doubt: float | None
    step_seconds_by_repeat: list[float]
    amplification: float
    steps_per_hour: float
    host_seconds_per_step: float
    on_other_hosts: list[OnHosts]
    tail_causes_ms: dict[str, float]
    #: The share of all rollouts' time spent waiting for a CPU, where that was measured.
    cpu_wait: float | None
    idle_memory: MemoryUse | None
    #: The highest seen in any sandbox that was weighed.
    working_memory: MemoryUse | None
    #: Where the daemon chose the density: its mean limit. `density` is then the load that was offered.
    limit: int | None = None


class Saving(Struct, kw_only=True):
    """A share of what the `tail` choice takes. It is negative for a loss."""

    share: float
    interval: Interval | None


class Choice(Struct, kw_only=True):
    """The density that one objective picks. With `samples_needed`, it is not yet to be relied on."""

    objective: Objective
    density: int
    samples_needed: int
    cost_saving: Saving | None = None
    time_saving: Saving | None = None


class ConfigFindings(Struct, kw_only=True):
    """`threshold_ms` is the p99 that marks the cliff. `settings` make this config, where they are known."""

    cliff_density: int | None
    #: From here p99 is over the threshold, though perhaps by chance.
    rising_density: int | None
    recommended_density: int | None
    reason: str
    choices: list[Choice]
    #: Why the lowest density seems to be contended already, if it does.
    contended: str | None
    binds: Literal["cpu", "memory"] | None
    binds_reason: str
    threshold_ms: float
    ceiling: Ceiling | None
    settings: dict[str, Setting]
    cells: list[Cell]

    @property
    def governed(self) -> bool:
        return is_governed(self.settings)

    def at(self, density: int) -> Cell:
        return next(cell for cell in self.cells if cell.density == density)

    def choice(self, objective: Objective) -> Choice | None:
        return next((choice for choice in self.choices if choice.objective == objective), None)

    def recommended(self) -> Cell | None:
        return self.at(self.recommended_density) if self.recommended_density else None


def badness(cell: Cell, objective: Objective) -> tuple[float, float]:
    """What an objective makes least, and what breaks a tie."""
    outlay, seconds = (float(f"{value:.9g}") for value in (cell.outlay, cell.step_seconds))
    return (seconds, outlay) if objective == "time" else (outlay, seconds)


def best_config(configs: Mapping[str, ConfigFindings], objective: Objective) -> str | None:
    cells = {name: cell for name, config in configs.items() if (cell := config.recommended())}
    return min(cells, key=lambda name: badness(cells[name], objective), default=None)


class Findings(Struct, kw_only=True):
    """`plan` and `provenance` are null for a bare CSV."""

    version: int = 1
    source: str
    recommended_config: str | None
    caveats: list[str]
    configs: dict[str, ConfigFindings]
    training: Training
    #: What holds where no option is given: the run's own, or the defaults.
    saved_training: Training
    #: Whether `working_memory` is a peak.
    saw_peaks: bool
    plan: Plan | None
    provenance: Provenance | None
