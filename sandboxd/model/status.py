"""The daemon's state, and the settings that an operator's tool may override for a while."""

from typing import Annotated, Self

from msgspec import Meta, Struct

from sandboxd.errors import Origin, SandboxdError, error_from_code
from sandboxd.model.template import Recipe, TemplateInfo
from sandboxd.model.text import Name, sendable

Setting = bool | int | float | str


class HostInfo(Struct, kw_only=True):
    """Where a figure was measured. `virtualisation` is `metal`, `virtual` or `emulated`."""

    hostname: str
    kernel: str
    cpu_model: str
    cpus: int
    memory: int
    virtualisation: str


class NodeLimit(Struct, kw_only=True):
    """A NUMA node under `density = "auto"`. `slowdown` is its commands' recent p99, and `target` the aim.

    `reason` says why the limit last changed, at `changed_at`. `changes` count since the daemon started.
    """

    limit: int
    floor: int
    ceiling: int
    target: float
    slowdown: float | None
    reason: str
    changed_at: float
    changes: int


class NodeStatus(Struct, kw_only=True):
    id: int
    cpus: str
    leased: int
    pooled: int
    slots: int
    auto: NodeLimit | None = None
    #: Commands that wait at the gate.
    gated: int = 0


class PoolStatus(Struct, kw_only=True):
    """A pool that follows demand. Without a `template`, its clones are blank and can take any image."""

    template: str | None
    vcpus: int
    memory: int
    disk: int
    pooled: int
    pool_target: int


class ProbeStatus(Struct, kw_only=True):
    """`state` is `on`, `starting`, `off` or `failed`; `reason` says why it is not on."""

    state: str
    reason: str | None = None


class Status(Struct, kw_only=True):
    """`density` is the most sandboxes leased at once. `unenforced` names what this host cannot hold to.

    `settings` has the present value of each key that an override may set, by its dotted config name.
    `counters` count since the daemon started.
    """

    version: str
    backend: str
    backend_version: str
    unenforced: list[str]
    host: HostInfo
    started_at: float
    placement: str
    density: int
    leased: int
    #: Of those, the ones whose memory is on disk.
    parked: int = 0
    #: The NUMA nodes on which creates and commands wait for free memory.
    short_of_memory: list[int] = []
    queued: int
    #: Programs of `/run_code` and `run_cases` that wait for their turn, and the longest of those waits.
    backlog: int = 0
    backlog_seconds: float = 0.0
    nodes: list[NodeStatus]
    #: The templates that are pooled, leased or building. /v1/templates has all.
    templates: list[TemplateInfo]
    pools: list[PoolStatus] = []
    #: Bytes of built templates, and their budget.
    cache_used: int = 0
    cache_size: int = 0
    probes: ProbeStatus
    counters: dict[str, int]
    settings: dict[str, Setting | None]
    overridden_by: str | None = None
    config_error: str | None = None
    draining: bool = False
    #: The processes that serve requests.
    workers: int = 1


class OverrideRequest(Struct, kw_only=True, forbid_unknown_fields=True):
    """Lay `settings` (dotted config keys) over the config for `ttl` seconds. Send it again as a heartbeat.

    One `owner` holds overrides at a time. A new one is refused while leases live, unless `force` is set.
    """

    owner: Annotated[str, Meta(min_length=1, max_length=128)]
    settings: Annotated[dict[Name, Setting], Meta(max_length=1024)]
    ttl: Annotated[float, Meta(gt=0, le=3600)] = 30.0
    force: bool = False


class ErrorBody(Struct, kw_only=True):
    """An error on the wire. `origin` says whose doing it was; the first release sends none."""

    code: str
    message: str
    hint: str | None = None
    retryable: bool = False
    origin: Origin | None = None

    @classmethod
    def of(cls, error: SandboxdError) -> Self:
        return cls(
            code=error.code,
            message=sendable(error.message),
            hint=error.hint and sendable(error.hint),
            retryable=error.retryable,
            origin=error.origin,
        )

    def to_error(self) -> SandboxdError:
        # A daemon that sends no origin also says of some faults of its host that they are not retryable.
        retryable = self.retryable if self.origin else self.retryable or None
        return error_from_code(self.code, self.message, self.hint, origin=self.origin, retryable=retryable)


class BuildEvent(Struct, kw_only=True, omit_defaults=True):
    """One line of the reply to a Dockerfile's build."""

    log: str = ""
    recipe: Recipe | None = None
    error: ErrorBody | None = None
