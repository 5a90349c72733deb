"""Where time went: past operations, their diagnosis, and live figures."""

from typing import Literal

from msgspec import Struct

#: Who is responsible for a stretch of time.
Side = Literal["host", "workload", "unknown"]
#: The `program` of a wait in the backlog of `/run_code`. Released clients know no third `kind`.
TURN = "turn"


class Operation(Struct, kw_only=True, omit_defaults=True, gc=False):
    """A create or a command, as the history keeps it. A program's wait for its turn is a create of `TURN`.

    `parts` splits `duration` more finely than `timing` does: a key is a cause, or `cause/detail`.
    `process` is the host process that held its CPU most, and `exit_reason` its costliest kind of exit.
    `process_pid` and `process_owner` are set if that process still ran when the command ended.
    `outcome` is empty, `timed_out`, `crashed`, or `failed` where the caller got no result.
    """

    kind: Literal["create", "command"]
    sandbox: str
    template: str
    start: float
    duration: float
    parts: dict[str, float]
    node: int | None = None
    labels: dict[str, str] = {}
    program: str = ""
    #: Set for a sandbox's first command, which touches more new memory; most of all after a pool miss.
    first_after: Literal["", "hit", "miss"] = ""
    stages: dict[str, float] = {}
    process: str = ""
    process_pid: int = 0
    process_owner: str = ""
    exit_reason: str = ""
    outcome: str = ""
    partial: bool = False
    overlapped: bool = False

    @property
    def category(self) -> str:
        """`create`, `command` or `turn`."""
        return TURN if self.kind == "create" and self.program == TURN else self.kind


class Selection(Struct, kw_only=True):
    """The operations that ran between two moments, with all of `labels`, in `sandbox`.

    A negative moment is that many seconds ago, by the daemon's clock.
    """

    since: float | None = None
    until: float | None = None
    labels: dict[str, str] = {}
    sandbox: str | None = None


class Operations(Struct, kw_only=True):
    """Where too many operations match, `operations` has those of one sandbox in every `sampled`."""

    operations: list[Operation]
    sampled: int = 1


class Cause(Struct, kw_only=True):
    """A cause's mean seconds in the slowest operations and in typical ones. `share` is of all the excess."""

    cause: str
    side: Side
    slow: float
    typical: float
    excess: float
    share: float
    culprit: str
    advice: str


class Example(Struct, kw_only=True):
    sandbox: str
    what: str
    start: float
    duration: float
    cause: str


class Diagnosis(Struct, kw_only=True):
    """Why the slowest operations or rollouts were slow. `causes` are ranked by excess.

    `verdict` is the side of the first cause, or `none` where nothing stands out. `baseline` says where
    the typical ones came from: the `selection` itself, or `others` of the hour before and meanwhile.
    The `slow` ones exceed what is typical of their like most, so they need not be the longest of all.
    """

    verdict: Side | Literal["none"]
    summary: str
    unit: Literal["operation", "rollout"]
    count: int = 0
    since: float | None = None
    until: float | None = None
    p50: float | None = None
    p99: float | None = None
    slow_count: int = 0
    slow: float | None = None
    slow_are_longest: bool = False
    typical: float | None = None
    baseline: Literal["selection", "others"] = "selection"
    causes: list[Cause] = []
    slowest: list[Example] = []
    notes: list[str] = []


class SandboxActivity(Struct, kw_only=True):
    """`shares` maps each measured cause to its share of the interval. `culprit` held its CPU most."""

    id: str
    template: str
    node: int
    labels: dict[str, str]
    commands: int
    shares: dict[str, float]
    culprit: str | None = None


class Activity(Struct, kw_only=True):
    seconds: float
    sandboxes: list[SandboxActivity]


class Histogram(Struct, kw_only=True):
    """Bucket N counts from 2**N microseconds. The first starts at 0, and the last has no end."""

    counts: list[int]
    seconds: float


class Latency(Struct, kw_only=True):
    """Running totals of a NUMA node or a sandbox. An exit's latency leaves out halts and run-queue waits."""

    node: int
    sandbox: str | None = None
    run_queue: Histogram
    exits: dict[str, Histogram]


class Latencies(Struct):
    latencies: list[Latency]
