"""Every config key, with its reader and default. `sandboxd.toml` says what each one does."""

import socket
from dataclasses import dataclass, field
from ipaddress import IPv4Address, IPv4Network
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from sandboxd.config import values as v
from sandboxd.config.languages import read_languages
from sandboxd.errors import Forbidden
from sandboxd.model.command import MAX_OUTPUT_LIMIT
from sandboxd.model.ids import node_tag
from sandboxd.model.network import Destination, Network
from sandboxd.model.reference import Reference
from sandboxd.model.template import MAX_VCPUS, MIN_DISK, MIN_MEMORY, Recipe
from sandboxd.model.topology import Placement
from sandboxd.model.units import GIB, KIB, MIB, TIB, parse_size

Duration = Annotated[float, v.duration]
AbsolutePath = Annotated[Path, v.path]
# The hostname is read once, since sandbox ids depend on it.
_HOST_NAME = socket.gethostname()


@dataclass(frozen=True)
class Tokens:
    admin: Annotated[str | None, v.token] = field(default=None, repr=False)
    #: Accepted as `admin` is, and never sent.
    other_admin: Annotated[str | None, v.token] = field(default=None, repr=False)
    sandboxes: Annotated[str | None, v.token] = field(default=None, repr=False)
    run_code: Annotated[str | None, v.token] = field(default=None, repr=False)
    docker: Annotated[str | None, v.path_token] = field(default=None, repr=False)


@dataclass(frozen=True)
class Api:
    #: None is `sandboxd.sock` in the runtime directory.
    socket: Annotated[Path | None, v.path] = None
    listen: Annotated[tuple[str, int] | None, v.address] = None
    tls_cert: Annotated[Path | None, v.path] = None
    tls_key: Annotated[Path | None, v.path] = None
    tls_ca: Annotated[Path | None, v.path] = None
    domain: Annotated[str | None, v.domain] = None
    tokens: Tokens = Tokens()


@dataclass(frozen=True)
class Fleet:
    #: This host's name in the fleet. None is its hostname.
    node: Annotated[str | None, v.host_name] = None
    peers: Annotated[tuple[str, ...], v.urls] = ()
    dns: Annotated[str | None, v.host_name] = None
    lost_after: Duration = 60.0

    @property
    def enabled(self) -> bool:
        return bool(self.peers or self.dns)

    @property
    def name(self) -> str:
        return self.node or _HOST_NAME

    @property
    def tag(self) -> str | None:
        return node_tag(self.name) if self.enabled else None


@dataclass(frozen=True)
class Host:
    reserved_cpus: Annotated[frozenset[int] | None, v.cpus_or_auto] = None
    memory_overcommit: Annotated[float | None, v.number(0.01, 100)] = None
    cpu_overcommit: Annotated[float | None, v.number(0.01, 10_000)] = None
    disk_overcommit: Annotated[float, v.number(0.001, 10_000)] = 50.0
    first_uid: Annotated[int, v.whole(1000, 2_000_000_000)] = 1_900_000_000
    halt_poll_ns: Annotated[int | None, v.whole(0, 10_000_000)] = None
    track_dirty_pages: Annotated[bool, v.flag] = True


@dataclass(frozen=True)
class AutoDensity:
    slowdown: Annotated[float, v.number(1.05, 100)] = 2.0
    start: Annotated[int | None, v.whole(1, 100_000)] = None
    floor: Annotated[int | None, v.whole(1, 100_000)] = None
    ceiling: Annotated[int | None, v.whole(1, 100_000)] = None


@dataclass(frozen=True)
class Gate:
    enabled: Annotated[bool, v.flag] = False
    per_cpu: Annotated[float, v.number(0.01, 1000)] = 1.0
    max_wait: Duration = 2.0


@dataclass(frozen=True)
class Pool:
    size: Annotated[int | None, v.whole(0, 4096)] = None
    refill_concurrency: Annotated[int | None, v.whole(1, 1024)] = None
    templates: Annotated[int, v.whole(0, 4096)] = 8


@dataclass(frozen=True)
class Images:
    cache_size: Annotated[int | None, v.size(MIB, 1024 * TIB)] = None
    keep_free: Annotated[int, v.size(0, 1024 * TIB)] = 512 * MIB
    build_concurrency: Annotated[int, v.whole(1, 256)] = 4
    promote_after: Annotated[int, v.whole(0, 1_000_000)] = 64
    auth_file: Annotated[Path | None, v.path] = None
    registries: Annotated[tuple[str, ...], v.registries] = ()
    vcpus: Annotated[int, v.whole(1, MAX_VCPUS)] = 1
    memory: Annotated[int, v.whole_mib(MIN_MEMORY, 8 * TIB)] = GIB
    disk: Annotated[int, v.whole_mib(MIN_DISK, 8 * TIB)] = 8 * GIB

    def sized(self, image: str) -> Recipe:
        return Recipe(image=image, vcpus=self.vcpus, memory=self.memory, disk=self.disk, pool=0)

    def recipe_for(self, reference: Reference) -> Recipe:
        """For an image that no admin has registered."""
        if not reference.is_under(self.registries):
            raise Forbidden(
                f"this host does not take {reference} without a template",
                f"have an admin register it, or add {reference.registry!r} to images.registries",
            )
        return self.sized(str(reference))


@dataclass(frozen=True)
class Limits:
    cpu_quota: Annotated[float, v.cpu_quota] = 0.0
    pids: Annotated[int, v.whole(64, 4_000_000)] = 1024
    disk_bandwidth: Annotated[int, v.size(KIB, TIB)] = 512 * MIB
    disk_iops: Annotated[int, v.whole(10, 100_000_000)] = 20_000
    network_bandwidth: Annotated[int, v.size(KIB, TIB)] = 128 * MIB
    queue: Annotated[int, v.whole(0, 1_000_000)] = 16_384
    connections: Annotated[int, v.whole(8, 1_000_000)] = 65_536
    commands: Annotated[int, v.whole(1, 4096)] = 256
    request_memory: Annotated[int, v.size(MIB, TIB)] = GIB
    output_memory: Annotated[int, v.size(MIB, TIB)] = 256 * MIB


@dataclass(frozen=True)
class Leases:
    ttl: Duration = 300.0
    reclaim_after: Duration = 10.0
    park_after: Annotated[float | None, v.duration_or_never] = 30.0
    park_space: Annotated[int | None, v.size(0, 1024 * TIB)] = None


@dataclass(frozen=True)
class Networking:
    enabled: Annotated[bool, v.flag] = True
    open: Annotated[tuple[Destination, ...], v.destinations] = ()
    dns: Annotated[tuple[IPv4Address, ...], v.resolvers] = ()
    subnet: Annotated[IPv4Network, v.subnet] = IPv4Network("198.18.0.0/15")  # noqa: RUF009


@dataclass(frozen=True)
class Commands:
    timeout: Duration = 600.0
    max_host_delay: Duration = 300.0
    max_output: Annotated[int, v.size(KIB, MAX_OUTPUT_LIMIT)] = 4 * MIB


@dataclass(frozen=True)
class Timeouts:
    create: Duration = 300.0
    pull: Duration = 1800.0
    setup: Duration = 3600.0
    boot: Duration = 120.0
    restore: Duration = 15.0
    guest: Duration = 30.0


@dataclass(frozen=True)
class Firecracker:
    binary: Annotated[str, v.text] = "firecracker"
    jailer: Annotated[str, v.text] = "jailer"
    extra_boot_args: Annotated[str, v.text] = ""
    share_binary: Annotated[bool, v.flag] = True


@dataclass(frozen=True)
class Trace:
    probes: Annotated[bool, v.flag] = True
    history_size: Annotated[int, v.size(MIB, TIB)] = 512 * MIB
    slow: Duration = 1.0


@dataclass(frozen=True)
class RunCode:
    concurrency: Annotated[int | None, v.whole(1, 100_000)] = None
    max_memory: Annotated[int, v.size(MIB, TIB)] = 4 * GIB
    compile_cache: Annotated[int, v.size(0, TIB)] = 256 * MIB
    #: Changes to the built-in languages.
    languages: Annotated[dict[str, dict[str, Any]], read_languages] = field(default_factory=dict)


@dataclass(frozen=True)
class E2b:
    internet: Annotated[bool, v.flag] = True


@dataclass(frozen=True)
class Docker:
    enabled: Annotated[bool, v.flag] = True
    #: None is `docker.sock` in the runtime directory.
    socket: Annotated[Path | None, v.path] = None
    network: Annotated[Network, v.policy] = "internet"
    max_life: Duration = 86400.0
    log_size: Annotated[int, v.size(MIB, TIB)] = 32 * MIB


@dataclass(frozen=True)
class Config:
    backend: Annotated[str, v.one_of("firecracker", "bubblewrap")] = "firecracker"
    density: Annotated[int | Literal["auto"] | None, v.density] = None
    placement: Annotated[Placement, v.one_of(*get_args(Placement))] = "shared"
    workers: Annotated[int | Literal["auto"], v.workers] = "auto"
    store: AbsolutePath = Path("/var/lib/sandboxd")
    runtime_dir: AbsolutePath = Path("/run/sandboxd")
    kernel: AbsolutePath = Path("/usr/share/sandboxd/kernel")
    agent: AbsolutePath = Path("/usr/lib/sandboxd/sandboxd-agent")
    log_level: Annotated[str, v.one_of("debug", "info", "warning", "error")] = "info"
    api: Api = Api()
    fleet: Fleet = Fleet()
    host: Host = Host()
    auto_density: AutoDensity = AutoDensity()
    gate: Gate = Gate()
    pool: Pool = Pool()
    images: Images = Images()
    limits: Limits = Limits()
    leases: Leases = Leases()
    network: Networking = Networking()
    commands: Commands = Commands()
    timeouts: Timeouts = Timeouts()
    firecracker: Firecracker = Firecracker()
    trace: Trace = Trace()
    run_code: RunCode = field(default_factory=RunCode)
    e2b: E2b = E2b()
    docker: Docker = Docker()
    templates: dict[str, Recipe] = field(default_factory=dict)
    #: The merged TOML that this was read from, for overrides to be laid over.
    source: dict[str, Any] = field(default_factory=dict, repr=False, compare=False)

    @property
    def socket(self) -> Path:
        return self.api.socket or self.runtime_dir / "sandboxd.sock"

    @property
    def docker_socket(self) -> Path:
        return self.docker.socket or self.runtime_dir / "docker.sock"


RECIPE_KEYS: dict[str, v.Reader] = {
    "rootfs": lambda value: str(v.path(value)),
    "image": v.image,
    "vcpus": v.whole(1, MAX_VCPUS),
    "memory": parse_size,
    "disk": parse_size,
    "setup": v.steps,
    "setup_network": v.policy,
    "warmup": v.command,
    "prefault": v.command,
    "env": v.environment,
    "workdir": v.text,
    "user": v.text,
    "pool": v.whole(0, 4096),
    "reserve": v.number(0, 1),
    "enabled": v.flag,
}

#: Keys that a reload cannot change, since live sandboxes or open sockets depend on them.
NEEDS_RESTART = (
    "backend",
    "workers",
    "store",
    "runtime_dir",
    "kernel",
    "agent",
    "api.socket",
    "api.listen",
    "api.tls_cert",
    "api.tls_key",
    "api.tls_ca",
    "docker.enabled",
    "docker.socket",
    "fleet",
    "host.reserved_cpus",
    "host.first_uid",
    "images.build_concurrency",
    "network.subnet",
    "firecracker",
)
