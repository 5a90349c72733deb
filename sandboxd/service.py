"""`Sandboxes`: all that a front may ask for. The engine serves it for one host, and the fleet for many."""

import hashlib
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    AsyncIterator,
    Awaitable,
    Callable,
    Mapping,
    Sequence,
)
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol, TypeVar, TypeVarTuple

import msgspec
from aiohttp import ClientResponse

from sandboxd.config import Config
from sandboxd.model.cases import CasesRequest, CasesResult
from sandboxd.model.checkpoint import (
    Arrived,
    CheckpointInfo,
    CheckpointRequest,
    Exported,
    ExportRequest,
    ForkRequest,
    ImportSavedRequest,
    ResumeRequest,
)
from sandboxd.model.command import (
    CommandProgress,
    ExecRequest,
    ExecResult,
    Output,
    RunningCommand,
    RunRequest,
    StartRequest,
    TerminalSize,
)
from sandboxd.model.diagnosis import Activity, Diagnosis, Latency, Operations, Selection
from sandboxd.model.files import Change, Entry
from sandboxd.model.fleet import FleetDiagnosis, FleetStatus
from sandboxd.model.image import BuildRequest, ContainerImage, ImageConfig
from sandboxd.model.network import Network, NetworkLog
from sandboxd.model.program import Program, ProgramResult, Source
from sandboxd.model.recording import Recorded, RecordRequest
from sandboxd.model.sandbox import CreateRequest, FileWritten, MemoryUse, SandboxInfo, Usage
from sandboxd.model.status import OverrideRequest, Status
from sandboxd.model.template import Imported, LoadedImage, Recipe, TemplateInfo
from sandboxd.model.topology import Topology
from sandboxd.streams import Stream as Stream

T = TypeVar("T")
A = TypeVarTuple("A")
Body = bytes | AsyncIterable[bytes] | None
#: Takes a command's "stdout" and then its "stderr", which leave the guest only as fast as it takes them.
#: A result whose output went to a sink has none. A call may also leave its sink unused.
Sink = Callable[[str, AsyncIterator[bytes]], Awaitable[None]]
#: Is told how a long call is getting on. The call goes no faster than this takes the text.
Progress = Callable[[str], Awaitable[None]]


@dataclass(frozen=True)
class Submission:
    """A program whose caller waits from `arrived` to `deadline`, on the event loop's clock."""

    program: Program
    labels: dict[str, str]
    arrived: float
    deadline: float

    @cached_property
    def source(self) -> Source:
        it = self.program
        return Source(
            it.language, it.code, it.files, it.compile_timeout or it.run_timeout, it.memory_limit or 0
        )

    @cached_property
    def key(self) -> str:
        """The same for each try of one request, on every host."""
        encode = msgspec.json.encode
        return hashlib.sha256(encode(self.labels) + encode(self.program)).hexdigest()


class OtherHost(Protocol):
    """Where a request must go whole, so that a front's own state stays beside the sandbox or the build."""

    def exchange(
        self, method: str, target: str, headers: Mapping[str, str], body: Body, *, patient: bool
    ) -> AbstractAsyncContextManager[ClientResponse]: ...


class Watch(Protocol):
    """Use either `next` or `so_far`."""

    async def next(self) -> Change:
        """Waits for one. It may be cancelled and called again."""

    async def so_far(self) -> list[Change]:
        """All that have happened since the last call."""

    def close(self) -> None: ...


class Files(Protocol):
    """Paths are absolute. These act as root, and `owner` gets the folders that they make."""

    async def stat(self, path: str) -> Entry: ...
    async def entries(self, path: str, depth: int) -> list[Entry]:
        """In order of name, each folder followed by its own. Links below `path` are not followed."""

    async def make_folder(self, path: str, owner: str) -> Entry:
        """Raises Conflict if the folder exists."""

    async def move(self, source: str, target: str, owner: str) -> Entry: ...
    async def remove(self, path: str) -> None:
        """With all below it. What does not exist is no error."""

    async def set_attributes(self, path: str, attributes: Mapping[str, str]) -> Entry: ...
    async def watch(self, path: str, recursive: bool) -> Watch: ...


class Sandbox(Protocol):
    """One sandbox of this host. A call raises why it is paused or gone, but a crash is a command's result."""

    id: str

    @property
    def info(self) -> SandboxInfo: ...
    @property
    def env(self) -> Mapping[str, str]: ...
    @property
    def recipe(self) -> Recipe: ...
    @property
    def files(self) -> Files: ...
    def state(self, make: Callable[["Sandbox", *A], T], *more: *A) -> T:
        """A front's own state, made at its first use and dropped when the sandbox ends or is paused."""

    def renew(self, ttl: float | None) -> None: ...
    async def set_network(self, network: Network) -> None: ...
    async def network_log(self) -> NetworkLog: ...
    async def memory(self) -> MemoryUse: ...
    async def usage(self) -> list[Usage]:
        """Takes a sample, and gives it after the earlier ones."""

    async def wake(self) -> None:
        """Before traffic to it: resumes it if it is paused and has `auto_resume`."""

    async def fork(self, request: ForkRequest) -> list[SandboxInfo]: ...
    async def pause(self, memory: bool = True, keep_for: float | None = None) -> SandboxInfo: ...
    async def resume(self, request: ResumeRequest) -> SandboxInfo: ...
    def read_file(self, path: str) -> AsyncGenerator[bytes, None]: ...
    def changes(self) -> AsyncGenerator[bytes, None]:
        """What it has changed in its files, as an uncompressed OCI layer. It raises rather than end short."""

    async def write_file(
        self, path: str, data: AsyncIterable[bytes], mode: int | None = None, user: str | None = None
    ) -> FileWritten: ...
    async def connect(self, port: int) -> Stream:
        """To a TCP port on the sandbox's loopback, under any network policy. Raises PortClosed."""

    def read_archive(self, path: str, name: str) -> AsyncGenerator[bytes, None]:
        """A tar of `path` and all below it, under `name`. It raises rather than end short."""

    async def write_archive(
        self,
        folder: str,
        data: AsyncIterable[bytes],
        *,
        owner: str | None = None,
        make: bool = False,
        strict: bool = False,
    ) -> None:
        """Unpack a tar, plain or compressed, with its own owners or for `owner`. `make` makes the folder.

        With `strict`, no folder replaces a file, nor a file a folder.
        """

    async def signal_all(self, number: int) -> None:
        """SIGKILL, SIGSTOP or SIGCONT, to every process."""

    async def run(self, request: ExecRequest, sink: Sink | None = None) -> ExecResult: ...
    async def start(self, request: StartRequest) -> str: ...
    async def wait(self, command_id: str, sink: Sink | None = None) -> ExecResult: ...
    async def output(self, command_id: str, stdout_offset: int, stderr_offset: int) -> Output: ...
    async def write_stdin(self, command_id: str, data: bytes, close: bool) -> None: ...
    async def signal(self, command_id: str, number: int) -> None: ...
    async def resize(self, command_id: str, size: TerminalSize) -> None: ...
    async def kill(self, command_id: str) -> None: ...
    async def progress(self, command_id: str) -> CommandProgress: ...
    def running(self) -> list[RunningCommand]: ...
    def uncollected(self) -> dict[str, str]:
        """The program of each command that still runs, or whose result nobody has had, by id."""


class Templates(Protocol):
    async def describe_all(self) -> list[TemplateInfo]: ...
    async def describe(self, name: str, wait: float = 0) -> TemplateInfo: ...
    async def find(self, name: str) -> TemplateInfo:
        """For the path of a create. Unlike `describe`, it waits for neither the cache nor lagging hosts."""

    async def names(self, prefix: str) -> set[str]: ...
    async def register(self, recipes: Mapping[str, Recipe]) -> Imported: ...
    async def prefetch(self, names: list[str]) -> list[TemplateInfo]: ...
    async def remove(self, name: str) -> None: ...
    async def upload(self, archive: AsyncIterable[bytes]) -> str: ...
    async def missing_uploads(self, digests: list[str]) -> list[str]:
        """The others count as just uploaded."""

    async def load_images(self, archive: AsyncIterable[bytes]) -> list[LoadedImage]:
        """Upload every image of an OCI or `docker save` archive. They share their blobs with all others."""

    async def build(self, name: str, recipe: Recipe) -> TemplateInfo: ...
    async def follow_build(self, name: str, on_step: Callable[[str], None]) -> str | None:
        """Wait for the build that has just been started, and give its error."""

    async def builder(self, name: str) -> OtherHost | None:
        """The host that takes this template's builds. None is this one."""


class Images(Protocol):
    """Container images, by a name, an id or the start of an id. A template's name is an image's too."""

    async def find(self, name: str) -> ContainerImage: ...
    async def describe_all(self) -> list[ContainerImage]: ...
    async def pull(self, name: str, progress: Progress) -> ContainerImage: ...
    async def load(self, archive: AsyncIterable[bytes]) -> list[str]:
        """Gives the images' names, or the id of one that has none."""

    async def build(
        self,
        request: BuildRequest,
        context: AsyncIterable[bytes],
        log: Progress,
        *,
        any_registry: bool = False,
    ) -> Recipe:
        """`context` is a tar archive. The recipe is not stored. `any_registry` is an admin's right."""

    async def commit(self, sandbox_id: str, config: ImageConfig, changes: Sequence[str]) -> Recipe:
        """The files of one of this host's sandboxes. `changes` are a Dockerfile's lines, for `config`."""

    async def add(self, recipe: Recipe, names: Sequence[str]) -> ContainerImage:
        """Keep what `build` or `commit` gave. Each name leaves the image that had it."""

    async def tag(self, name: str, new_name: str) -> None: ...
    async def remove(self, name: str, *, force: bool = False) -> list[str]:
        """Gives the names that went, and then the id if the image went with them."""


class Host(Protocol):
    """The daemon that a request has reached, for its operator."""

    topology: Topology
    can_snapshot: bool
    has_network: bool

    @property
    def config(self) -> Config: ...
    @property
    def draining(self) -> bool: ...
    async def catch_up(self) -> None:
        """Exchange news with the workers, which `status`, `record` and metrics otherwise lag behind."""

    def status(self) -> Status: ...
    def reload(self) -> None: ...
    def drain(self, on: bool) -> None: ...
    def override(self, request: OverrideRequest) -> None: ...
    def clear_overrides(self, owner: str) -> None: ...
    def record(self, name: str, request: RecordRequest) -> Recorded: ...
    def stop_recording(self, name: str) -> None: ...
    async def why(self, selection: Selection, rollouts: bool) -> Diagnosis: ...
    async def operations(self, selection: Selection) -> Operations: ...
    async def activity(self, seconds: float) -> Activity: ...
    def latencies(self, sandbox_id: str | None) -> list[Latency]: ...


class Sandboxes(Protocol):
    """`new_key` promises that no earlier request had this idempotency key."""

    @property
    def host(self) -> Host: ...
    @property
    def templates(self) -> Templates: ...
    @property
    def images(self) -> Images: ...
    @property
    def here(self) -> "Sandboxes":
        """This host alone, for a request that must not be passed on."""

    async def owner(self, sandbox_id: str) -> OtherHost | None:
        """The host that has the sandbox. None is this one."""

    async def tagged(self, tag: str) -> OtherHost | None:
        """The other host, if it is up, whose `fleet.tag` this is."""

    def sandbox(self, sandbox_id: str) -> Sandbox: ...
    async def create(
        self, request: CreateRequest, count: int, new_key: bool = False
    ) -> list[SandboxInfo]: ...
    async def describe_all(self, labels: Mapping[str, str]) -> list[SandboxInfo]: ...
    async def destroy(self, sandbox_id: str) -> None: ...
    async def destroy_labelled(self, labels: Mapping[str, str]) -> list[str]: ...
    async def checkpoint(self, sandbox_id: str, request: CheckpointRequest) -> CheckpointInfo: ...
    async def checkpoints(self) -> list[CheckpointInfo]: ...
    async def remove_checkpoint(self, name: str) -> None: ...
    async def export_checkpoint(self, name: str, request: ExportRequest) -> Exported: ...
    async def export_paused(self, sandbox_id: str, request: ExportRequest) -> Exported: ...
    async def import_saved(self, request: ImportSavedRequest) -> Arrived:
        """To the host that was asked."""

    def metrics(self) -> bytes:
        """Of the host that was asked, in Prometheus's text format."""

    async def fleet_status(self) -> FleetStatus: ...
    async def fleet_why(self, selection: Selection, rollouts: bool) -> FleetDiagnosis: ...
    async def run_cases(self, request: CasesRequest) -> CasesResult: ...
    async def run(
        self, request: RunRequest, new_key: bool = False, sink: Sink | None = None
    ) -> ExecResult: ...
    async def run_program(self, submission: Submission) -> ProgramResult:
        """With no result by the deadline this raises HostOverloaded, and the next try joins the same run."""

    async def stop(self) -> None:
        """The daemon is stopping: `run_program` raises DaemonUnavailable from here on."""
