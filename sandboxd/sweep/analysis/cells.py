"""The figures of one config at one density."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sandboxd.errors import InvalidRequest
from sandboxd.sweep import columns
from sandboxd.sweep.analysis.cliff import Level
from sandboxd.sweep.analysis.samples import Rows
from sandboxd.sweep.analysis.statistics import Floats, Ints, mean_slowest, percentiles, rank, round_table

# The tail whose causes are shown. The slowest hundredth alone is too often a single rollout.
TAIL_PERCENT = 95


@dataclass
class Measured:
    """A cell's rows. Times come out in seconds."""

    density: int
    rows: Rows
    texts: Sequence[str]

    def _values(self, name: str) -> NDArray[Any]:
        """Zeros where the file has no such column."""
        return self.rows[name] if name in (self.rows.dtype.names or ()) else np.zeros(len(self.rows))

    def column(self, name: str) -> Ints:
        return self._values(name).astype(np.int64)

    def seconds(self, name: str) -> Floats:
        return self._values(name).astype(np.float64) / 1e6

    @cached_property
    def failed(self) -> Ints:
        """Indexes of the rollouts that the infrastructure failed."""
        verdicts = self.column("verdict")
        errors = [code for code in _distinct(verdicts) if self.texts[code].startswith(columns.ERROR)]
        return np.flatnonzero(np.isin(verdicts, errors))

    def durations(self) -> Floats:
        """A failure often comes quickly, and must not look fast: it ranks with the slowest."""
        durations = self.seconds("duration_us")
        durations[self.failed] = durations.max()
        return durations

    def mean_wall(self) -> float:
        return float(self.durations().mean() + self.seconds("think_us").mean())

    def tail_think(self) -> float:
        """The share of think time in the rollouts that end last."""
        think = self.seconds("think_us")
        if not think.any():
            return 0.0
        walls = self.durations() + think
        last = np.argsort(walls)[rank(len(walls), TAIL_PERCENT) - 1 :]
        return float(think[last].sum() / walls[last].sum())

    def numbering(self) -> tuple[Ints, Ints]:
        """Each row's round and repeat, from 0 without gaps."""
        repeats = _renumber(self.column("repeat"))
        rounds = self.column("round")
        return _renumber(repeats * (int(rounds.max()) + 1) + rounds), repeats

    def level(self) -> Level:
        return Level(
            self.density, len(self.rows), *percentiles(self.durations(), *self.numbering(), (50, 90, 99))
        )

    def by_round(self, group: int) -> tuple[float, Floats]:
        """The mean slowest of `group`, and wall times by round, rollout and turn."""
        durations = self.durations()
        table = round_table(durations, self.numbering()[0])
        return mean_slowest(durations[table], group), self._turns(durations + self.seconds("think_us"))[table]

    def _turns(self, walls: Floats) -> Floats:
        codes = self.column("turn_us")
        listed = np.flatnonzero(codes)
        texts = [self.texts[code] for code in codes[listed].tolist()]
        turns = np.zeros((len(walls), max((text.count("|") for text in texts), default=0) + 1))
        turns[:, 0] = walls
        for index, text in zip(listed.tolist(), texts, strict=True):
            parts = text.split("|")
            if not all(part.isdecimal() for part in parts):
                raise InvalidRequest(
                    f"turn_us holds {text[:40]!r} at density {self.density}",
                    "give microseconds, like 120|340",
                )
            turns[index, : len(parts)] = [float(part) / 1e6 for part in parts]
        turns[self.failed, 0] += np.maximum(0, walls[self.failed] - turns[self.failed].sum(axis=1))
        return turns

    def tail_causes(self) -> dict[str, float]:
        """Mean seconds by cause, among the slowest rollouts."""
        names = [cause for cause in columns.CAUSES if f"{cause}_us" in (self.rows.dtype.names or ())]
        if not names:
            return {}
        start = rank(len(self.rows), TAIL_PERCENT) - 1
        tail = self.rows[np.argpartition(self.rows["duration_us"], start)[start:]]
        means = {cause: float(tail[f"{cause}_us"].mean(dtype=np.float64)) / 1e6 for cause in names}
        return {cause: seconds for cause, seconds in means.items() if seconds}

    def cpu_wait(self) -> float | None:
        if not (waits := self.seconds("run_queue_us").sum()):
            return None
        return float(waits / max(self.seconds("duration_us").sum(), waits))

    def verdicts(self) -> Counter[tuple[str, str]]:
        """How often each task got each verdict."""
        pairs, counts = np.unique(self.column("task") << 32 | self.column("verdict"), return_counts=True)
        names = [(self.texts[pair >> 32], self.texts[pair & 0xFFFFFFFF]) for pair in pairs.tolist()]
        return Counter(dict(zip(names, counts.tolist(), strict=True)))


def _distinct(codes: Ints) -> list[int]:
    return [int(code) for code in np.flatnonzero(np.bincount(codes))]


def _renumber(ids: Ints) -> Ints:
    numbers: Ints
    if ids.max() < 4 * len(ids):  # no sort is needed
        numbers = (np.cumsum(np.bincount(ids) > 0) - 1)[ids]
    else:
        numbers = np.unique(ids, return_inverse=True)[1]
    return numbers
