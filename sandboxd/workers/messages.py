"""What the main process and a worker give each other, beyond the arguments of single calls."""

import zlib
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from sandboxd.config import Config
from sandboxd.config.languages import Language
from sandboxd.engine.commands.recorder import Progress
from sandboxd.engine.density.contention import Loss
from sandboxd.engine.others import Figures
from sandboxd.engine.pool.pool import Stock
from sandboxd.model.roster import Roster
from sandboxd.model.status import ProbeStatus
from sandboxd.model.topology import Topology
from sandboxd.service import Submission


@dataclass(frozen=True)
class Start:
    config: Config
    roster: Roster
    topology: Topology
    #: The holder's.
    cgroup: Path | None
    #: Inherited sockets, by name: "link" to the main process, "handover", and each that it listens on.
    descriptors: dict[str, int]


@dataclass(frozen=True)
class Orders:
    """What a worker is told each time that it is asked for a `Report`."""

    gather_losses: bool
    recording: tuple[str, Mapping[str, str]] | None
    probes: ProbeStatus


@dataclass(frozen=True)
class Report:
    figures: Figures
    stocks: dict[str, Stock]
    kept_programs: frozenset[str]
    # The rest is since its last report.
    counters: Counter[str]
    #: A MessagePack array of `Operation`.
    operations: bytes
    losses: dict[int, list[Loss]]
    recording: Progress | None


def home_of(roster: Roster, key: str) -> int:
    """The worker that runs the programs with this key, whichever one they reach."""
    return roster.active[zlib.crc32(key.encode()) % len(roster.active)]


def program_key(submission: Submission, language: Language) -> str:
    """A source's cases meet where it is compiled, and a request's next try finds the run that was kept."""
    return submission.source.digest if language.compile else submission.key
