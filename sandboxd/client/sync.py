"""The blocking client. Threads may share one."""

import builtins
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import BinaryIO, Self, TypeVar, Unpack

from sandboxd.client import branching, calls, diagnosis, recording
from sandboxd.client import images as local_images
from sandboxd.client.branching import ForkOptions
from sandboxd.client.calls import (
    Call,
    CommandLine,
    CreateOptions,
    ExecOptions,
    Labels,
    PathLike,
    Policy,
    RunOptions,
    StartOptions,
)
from sandboxd.client.diagnosis import Select
from sandboxd.client.endpoint import find_endpoint
from sandboxd.client.forward import Forward
from sandboxd.client.handles import CHUNK, Leased
from sandboxd.client.renewer import Renewer
from sandboxd.client.transport import Transport
from sandboxd.errors import DaemonUnavailable, NodeLost, SandboxdError, SandboxNotFound, TemplateError
from sandboxd.model.checkpoint import CheckpointInfo
from sandboxd.model.command import ExecResult, Output
from sandboxd.model.diagnosis import Activity, Diagnosis, Latency, Operations
from sandboxd.model.fleet import FleetStatus, NodeDiagnosis
from sandboxd.model.recording import Recorded
from sandboxd.model.sandbox import MemoryUse, SandboxInfo
from sandboxd.model.status import Setting, Status
from sandboxd.model.template import Imported, Recipe, TemplateInfo
from sandboxd.model.topology import Topology

T = TypeVar("T")


class Client:
    """Talks to `url`, else SANDBOXD_URL, else the local socket, with `token` or SANDBOXD_TOKEN.

    When the connection breaks, calls that are safe to repeat are sent again for `retry_for` seconds.
    `ca`, or SANDBOXD_CA, is a PEM file to trust for https. A `local` client leaves out the rest of a fleet.
    """

    def __init__(
        self,
        url: str | None = None,
        token: str | None = None,
        *,
        retry_for: float = 60.0,
        ca: PathLike | None = None,
        local: bool = False,
    ) -> None:
        self._transport = Transport(find_endpoint(url, token, ca, local), retry_for)
        self._renewer = Renewer(lambda sandbox_id: self._send(calls.renew(sandbox_id, None)))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Drop the connections. Sandboxes stay until they are destroyed or their leases expire."""
        self._renewer.close()
        self._transport.close()

    def _send(self, call: Call[T]) -> T:
        return self._transport.send(call)

    def create(self, template: str = "python", **options: Unpack[CreateOptions]) -> "Sandbox":
        """Lease a clean sandbox. A `with` block renews the lease, and destroys the sandbox at its end."""
        return Sandbox(self, self._send(calls.create(template, options)))

    def create_group(self, template: str, count: int, **options: Unpack[CreateOptions]) -> "Group":
        """Lease `count` sandboxes, all or none."""
        reply = self._send(calls.create_group(template, count, options))
        return Group(Sandbox(self, info) for info in reply.sandboxes)

    def run(self, command: CommandLine, **options: Unpack[RunOptions]) -> ExecResult:
        """Create, exec and destroy in one request. The sandbox has no network."""
        return self._send(calls.run(command, options))

    def get(self, sandbox_id: str) -> "Sandbox":
        return Sandbox(self, self._send(calls.get(sandbox_id)))

    def list(self, labels: Labels | None = None) -> "builtins.list[Sandbox]":
        """The leased sandboxes that have all of `labels`."""
        return [Sandbox(self, info) for info in self._send(calls.list_sandboxes(labels)).sandboxes]

    def destroy(self, sandbox_id: str) -> None:
        """Destroy by id, whatever state the sandbox is in."""
        self._renewer.remove(sandbox_id)
        self._send(calls.destroy(sandbox_id))

    def destroy_all(self, labels: Labels) -> builtins.list[str]:
        """Destroy the sandboxes that have all of `labels`, of which there must be one. Returns their ids."""
        return self._send(calls.destroy_labelled(labels)).ids

    def memory(self, sandbox_id: str) -> MemoryUse:
        return self._send(calls.memory(sandbox_id))

    def status(self) -> Status:
        return self._send(calls.status())

    def fleet_status(self) -> FleetStatus:
        """Each node's state and status. `status` is of the one that answers."""
        return self._send(calls.fleet_status())

    def fleet_why(self, *, rollouts: bool = False, **select: Unpack[Select]) -> builtins.list[NodeDiagnosis]:
        """`why`, of each node."""
        return self._send(diagnosis.fleet_why(rollouts, select)).nodes

    def topology(self) -> Topology:
        return self._send(calls.topology())

    def why(self, *, rollouts: bool = False, **select: Unpack[Select]) -> Diagnosis:
        """Explain the slowest of the selected operations, or of whole rollouts."""
        return self._send(diagnosis.why(rollouts, select))

    def operations(self, **select: Unpack[Select]) -> Operations:
        return self._send(diagnosis.operations(select))

    def activity(self, seconds: float = 1.0) -> Activity:
        """How each leased sandbox spends the next `seconds`."""
        return self._send(diagnosis.activity(seconds))

    def latencies(self, sandbox_id: str | None = None) -> builtins.list[Latency]:
        return self._send(diagnosis.latencies(sandbox_id)).latencies

    def templates(self) -> builtins.list[TemplateInfo]:
        return self._send(calls.templates()).templates

    def template(self, name: str) -> TemplateInfo:
        return self._send(calls.template(name))

    def wait_for_template(self, name: str, timeout: float = 3600.0) -> TemplateInfo:
        """Wait until its build has ended. Raises TemplateError if that failed."""
        deadline = time.monotonic() + timeout
        while not calls.built(info := self._send(calls.template(name, wait=min(timeout, 10)))):
            if (timeout := deadline - time.monotonic()) <= 0:
                raise TemplateError(f"template {name!r} is still building: {info.detail}", "wait longer")
        return info

    def upload_root(self, archive: BinaryIO | Iterable[bytes]) -> str:
        """Store a tar archive of root files. Returns the digest for a recipe's `rootfs`."""
        return self._transport.send(calls.upload_root(), _chunks(archive)).digest

    def build_template(self, name: str, recipe: Recipe, *, wait: bool = True) -> TemplateInfo:
        """Make or replace a template. An older one of that name serves until the new one is ready."""
        info = self._send(calls.build_template(name, recipe))
        return self.wait_for_template(name) if wait else info

    def upload_image(self, source: PathLike) -> str:
        """Store an OCI layout, or an OCI or `docker save` archive. Returns a recipe's `image`."""
        image = local_images.LocalImage.parse(source)
        return image.in_upload(self.upload_root(image.chunks()))

    def import_templates(self, recipes: Mapping[str, Recipe]) -> Imported:
        """Register templates by name, each to be built at its first use. Safe to repeat."""
        return local_images.total([self._send(call) for call in local_images.import_templates(recipes)])

    def prefetch(
        self, templates: Sequence[str] = (), *, images: Sequence[str] = (), wait: bool = False
    ) -> builtins.list[TemplateInfo]:
        """Have these built ahead of their use. One that fails raises nothing: its `state` tells."""
        infos = (self._send(local_images.prefetch(templates, images))).templates
        for index, info in enumerate(infos):
            while wait and info.state == "building":
                infos[index] = info = self._send(calls.template(info.name, wait=10))
        return infos

    def remove_template(self, name: str) -> None:
        self._send(calls.remove_template(name))

    def checkpoints(self) -> builtins.list[CheckpointInfo]:
        return (self._send(branching.checkpoints())).checkpoints

    def remove_checkpoint(self, name: str) -> None:
        self._send(branching.remove_checkpoint(name))

    def override(
        self, owner: str, settings: Mapping[str, Setting], *, ttl: float = 30.0, force: bool = False
    ) -> Status:
        """Lay dotted config keys over the daemon's config for `ttl` seconds. Repeat it as a heartbeat."""
        return self._send(calls.override(owner, settings, ttl, force))

    def clear_overrides(self, owner: str) -> Status:
        return self._send(calls.clear_overrides(owner))

    def drain(self, on: bool = True) -> Status:
        """Have the daemon refuse new sandboxes, or admit them again. It does not wait."""
        return self._send(calls.drain(on))

    def reload(self) -> Status:
        """Have the daemon read its config files again. A bad one raises ConfigError and changes nothing."""
        return self._send(calls.reload())

    def record(self, name: str, labels: Labels, *, received: int = 0, ttl: float = 30.0) -> Recorded:
        """Record sandboxes created with `labels`, and return the episodes after the first `received`."""
        return self._send(recording.record(name, labels, received, ttl))

    def stop_recording(self, name: str) -> None:
        self._send(recording.stop(name))


class Sandbox(Leased):
    """A leased sandbox. Relative paths start at the template's workdir."""

    def __init__(self, client: Client, info: SandboxInfo) -> None:
        super().__init__(info)
        self._client = client

    def __enter__(self) -> Self:
        self._client._renewer.add(self.info)
        return self

    def __exit__(self, *_: object) -> None:
        # The block's results stand, and the lease will expire by itself.
        with suppress(DaemonUnavailable, NodeLost):
            self.destroy()

    def exec(self, command: CommandLine, **options: Unpack[ExecOptions]) -> ExecResult:
        """Run an argv, or a str through `sh -c`, to its end. Interrupting the call kills the command."""
        command_id = calls.new_id()
        call = calls.execute(self.id, command_id, command, options)
        try:
            return self._client._send(call)
        except KeyboardInterrupt:
            with suppress(SandboxdError):
                self._client._send(calls.kill(self.id, command_id, repeatable=False))
            raise

    def start(self, command: CommandLine, **options: Unpack[StartOptions]) -> "Command":
        """Run a command in the background."""
        return self.command(self._client._send(calls.start(self.id, command, options)).id)

    def command(self, command_id: str) -> "Command":
        """The handle of a command that was started earlier, by any client."""
        return Command(self._client, self.id, command_id)

    def write(
        self,
        path: PathLike,
        data: bytes | str | BinaryIO | Iterable[bytes],
        *,
        mode: int | None = None,
        user: str | None = None,
    ) -> None:
        """Replace a file, making its folders. An open file or an iterable is streamed."""
        if isinstance(data, bytes | bytearray | memoryview | str):
            self._client._send(calls.write(self.id, path, calls.as_bytes(data), mode, user))
        else:
            self._client._transport.send(calls.write(self.id, path, None, mode, user), _chunks(data))

    def read(self, path: PathLike) -> bytes:
        return self._client._send(calls.read(self.id, path))

    def read_chunks(self, path: PathLike) -> Iterator[bytes]:
        """Stream a file of any size."""
        return self._client._transport.receive(calls.read(self.id, path))

    def fork(self, count: int = 1, **options: Unpack[ForkOptions]) -> "Group":
        """Lease `count` copies, all or none, that go on from this one's memory, processes and disk."""
        reply = self._client._send(branching.fork(self.id, count, options))
        return Group(Sandbox(self._client, info) for info in reply.sandboxes)

    def checkpoint(self, name: str) -> CheckpointInfo:
        """Store its state, for `create(checkpoint=name)`. It runs on."""
        return self._client._send(branching.checkpoint(self.id, name))

    def pause(self) -> None:
        """Put it on disk and free its CPU and memory, until it is resumed or destroyed."""
        self.info = self._client._send(branching.pause(self.id))

    def resume(
        self, *, ttl: float | None = None, timeout: float | None = None, network: Policy | None = None
    ) -> None:
        self.info = self._client._send(branching.resume(self.id, ttl, timeout, network))
        self._client._renewer.update(self.info)

    def set_network(self, network: Policy) -> None:
        """Change what it may reach. Connections that the new policy forbids stop at once."""
        self.info = self._client._send(branching.set_network(self.id, network))

    def forward(self, port: int, *, local_port: int = 0, host: str = "127.0.0.1") -> Forward:
        """Lead a local TCP port, by default any free one, to `port` in the sandbox. Close it after use."""
        return Forward(self, port, local_port, host)

    def renew(self, ttl: float | None = None) -> None:
        self.info = self._client._send(calls.renew(self.id, ttl))
        self._client._renewer.update(self.info)

    def refresh(self) -> SandboxInfo:
        self.info = self._client._send(calls.get(self.id))
        return self.info

    def destroy(self) -> None:
        """End the sandbox. Doing so again is no error."""
        with suppress(SandboxNotFound):
            self._client.destroy(self.id)


class Group(list[Sandbox]):
    """Sandboxes that were admitted together. A `with` block renews and then destroys them all."""

    def __enter__(self) -> Self:
        self._held = [sandbox.__enter__() for sandbox in self]
        return self

    def __exit__(self, *_: object) -> None:
        for sandbox in self._held:
            sandbox._client._renewer.remove(sandbox.id)
        # One wait for a daemon that is gone, not one for each member.
        with suppress(DaemonUnavailable, NodeLost):
            for sandbox in self._held:
                sandbox.destroy()


class Command:
    """A command that runs in the background."""

    def __init__(self, client: Client, sandbox_id: str, command_id: str) -> None:
        self._client = client
        self.sandbox_id = sandbox_id
        self.id = command_id

    def wait(self) -> ExecResult:
        return self._client._send(calls.wait(self.sandbox_id, self.id))

    def output(self) -> Iterator[Output]:
        """Its output as it comes. The last piece carries the result."""
        piece = Output()
        while piece.result is None:
            piece = self._client._send(calls.output(self.sandbox_id, self.id, piece))
            yield piece

    def write_stdin(self, data: bytes | str = b"", *, close: bool = False) -> None:
        self._client._send(calls.write_stdin(self.sandbox_id, self.id, data, close))

    def signal(self, number: int) -> None:
        """Signal its process group."""
        self._client._send(calls.send_signal(self.sandbox_id, self.id, number))

    def resize(self, rows: int, columns: int) -> None:
        """Resize its terminal."""
        self._client._send(calls.resize(self.sandbox_id, self.id, rows, columns))

    def kill(self) -> None:
        """Kill its whole process tree."""
        self._client._send(calls.kill(self.sandbox_id, self.id))


def _chunks(source: BinaryIO | Iterable[bytes]) -> Iterator[bytes]:
    if hasattr(source, "read"):
        while chunk := source.read(CHUNK):
            yield calls.as_bytes(chunk)
    else:
        yield from map(calls.as_bytes, source)
