"""Running totals of all operations, for metrics. Adding to them takes no lock and makes no object."""

from bisect import bisect_left
from collections import defaultdict

from sandboxd.model.diagnosis import Operation

#: Upper bounds in seconds, from metal's fastest to an emulator's slowest.
BOUNDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 120, 600)


class Distribution:
    def __init__(self) -> None:
        self.counts = [0] * (len(BOUNDS) + 1)
        self.seconds = 0.0

    def add(self, seconds: float) -> None:
        self.counts[bisect_left(BOUNDS, seconds)] += 1
        self.seconds += seconds


class Totals:
    """No key comes from a caller or a guest, so each table stays small."""

    def __init__(self) -> None:
        self.durations: dict[str, Distribution] = defaultdict(Distribution)
        self.stages: dict[str, Distribution] = defaultdict(Distribution)
        self.outcomes: dict[tuple[str, str], int] = defaultdict(int)
        #: Commands' seconds by NUMA node and part.
        self.parts: dict[int | None, dict[str, float]] = defaultdict(lambda: defaultdict(float))
        #: The seconds of creates and turns, by part.
        self.waits: dict[str, float] = defaultdict(float)

    def add(self, operation: Operation) -> None:
        self.durations[operation.category].add(operation.duration)
        self.outcomes[operation.category, operation.outcome] += 1
        for stage, seconds in operation.stages.items():
            self.stages[stage].add(seconds)
        parts = self.parts[operation.node] if operation.kind == "command" else self.waits
        for part, seconds in operation.parts.items():
            parts[part] += seconds
