"""The daemon's other processes, as the main one sees them. A small host has none."""

from collections.abc import Collection
from dataclasses import dataclass

from sandboxd.model.diagnosis import SandboxActivity


@dataclass(frozen=True)
class Figures:
    """One process's part of `status`. The tables are by NUMA node."""

    leased: int
    parked: int
    backlog: int
    backlog_seconds: float
    slots: dict[int, int]
    gated: dict[int, int]
    #: Its own resident bytes.
    memory: int


class Others:
    def figures(self) -> Collection[Figures]:
        return ()

    async def catch_up(self) -> None:
        """Have their latest figures, counters, history and recordings."""

    async def activity(self, seconds: float) -> list[SandboxActivity]:
        return []
