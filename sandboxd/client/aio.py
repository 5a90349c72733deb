"""The asyncio client. It has the shape of the blocking one, whose docstrings hold here too."""

import asyncio
import builtins
import time
from collections.abc import AsyncIterable, AsyncIterator, Coroutine, Generator, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, suppress
from functools import partial
from typing import Any, BinaryIO, Self, TypeVar, Unpack

from sandboxd.client import branching, calls, diagnosis, recording
from sandboxd.client import images as local_images
from sandboxd.client.aio_transport import AsyncTransport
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
from sandboxd.client.handles import CHUNK, Leased, renewal_delay
from sandboxd.client.sync import Client, Sandbox
from sandboxd.errors import (
    DaemonUnavailable,
    HostError,
    HostOverloaded,
    NodeLost,
    SandboxdError,
    SandboxNotFound,
    TemplateError,
)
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
Held = TypeVar("Held", bound=AbstractAsyncContextManager[Any])
Source = BinaryIO | Iterable[bytes] | AsyncIterable[bytes]


class Creating(Coroutine[Any, Any, Held]):
    """A create under way: `await` it, or use it in `async with`."""

    def __init__(self, coroutine: Coroutine[Any, Any, Held]) -> None:
        self._coroutine = coroutine

    def send(self, value: Any) -> Any:
        return self._coroutine.send(value)

    def throw(self, *arguments: Any) -> Any:
        return self._coroutine.throw(*arguments)

    def close(self) -> None:
        self._coroutine.close()

    def __await__(self) -> Generator[Any, None, Held]:
        return self._coroutine.__await__()

    async def __aenter__(self) -> Held:
        self._held = await self._coroutine
        await self._held.__aenter__()
        return self._held

    async def __aexit__(self, *exception: Any) -> None:
        await self._held.__aexit__(*exception)


class AsyncClient:
    def __init__(
        self,
        url: str | None = None,
        token: str | None = None,
        *,
        retry_for: float = 60.0,
        ca: PathLike | None = None,
        local: bool = False,
    ) -> None:
        self._transport = AsyncTransport(find_endpoint(url, token, ca, local), retry_for)
        # A forwarded port runs on threads.
        self._blocking = partial(Client, url, token, retry_for=retry_for, ca=ca, local=local)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._transport.close()

    async def _send(self, call: Call[T]) -> T:
        return await self._transport.send(call)

    def create(self, template: str = "python", **options: Unpack[CreateOptions]) -> "Creating[AsyncSandbox]":
        async def create() -> AsyncSandbox:
            return AsyncSandbox(self, await self._send(calls.create(template, options)))

        return Creating(create())

    def create_group(
        self, template: str, count: int, **options: Unpack[CreateOptions]
    ) -> "Creating[AsyncGroup]":
        async def create() -> AsyncGroup:
            reply = await self._send(calls.create_group(template, count, options))
            return AsyncGroup(AsyncSandbox(self, info) for info in reply.sandboxes)

        return Creating(create())

    async def run(self, command: CommandLine, **options: Unpack[RunOptions]) -> ExecResult:
        return await self._send(calls.run(command, options))

    async def get(self, sandbox_id: str) -> "AsyncSandbox":
        return AsyncSandbox(self, await self._send(calls.get(sandbox_id)))

    async def list(self, labels: Labels | None = None) -> "builtins.list[AsyncSandbox]":
        return [
            AsyncSandbox(self, info) for info in (await self._send(calls.list_sandboxes(labels))).sandboxes
        ]

    async def destroy(self, sandbox_id: str) -> None:
        await self._send(calls.destroy(sandbox_id))

    async def destroy_all(self, labels: Labels) -> builtins.list[str]:
        return (await self._send(calls.destroy_labelled(labels))).ids

    async def memory(self, sandbox_id: str) -> MemoryUse:
        return await self._send(calls.memory(sandbox_id))

    async def status(self) -> Status:
        return await self._send(calls.status())

    async def fleet_status(self) -> FleetStatus:
        return await self._send(calls.fleet_status())

    async def fleet_why(
        self, *, rollouts: bool = False, **select: Unpack[Select]
    ) -> builtins.list[NodeDiagnosis]:
        return (await self._send(diagnosis.fleet_why(rollouts, select))).nodes

    async def topology(self) -> Topology:
        return await self._send(calls.topology())

    async def why(self, *, rollouts: bool = False, **select: Unpack[Select]) -> Diagnosis:
        return await self._send(diagnosis.why(rollouts, select))

    async def operations(self, **select: Unpack[Select]) -> Operations:
        return await self._send(diagnosis.operations(select))

    async def activity(self, seconds: float = 1.0) -> Activity:
        return await self._send(diagnosis.activity(seconds))

    async def latencies(self, sandbox_id: str | None = None) -> builtins.list[Latency]:
        return (await self._send(diagnosis.latencies(sandbox_id))).latencies

    async def templates(self) -> builtins.list[TemplateInfo]:
        return (await self._send(calls.templates())).templates

    async def template(self, name: str) -> TemplateInfo:
        return await self._send(calls.template(name))

    async def wait_for_template(self, name: str, timeout: float = 3600.0) -> TemplateInfo:
        deadline = time.monotonic() + timeout
        while not calls.built(info := await self._send(calls.template(name, wait=min(timeout, 10)))):
            if (timeout := deadline - time.monotonic()) <= 0:
                raise TemplateError(f"template {name!r} is still building: {info.detail}", "wait longer")
        return info

    async def upload_root(self, archive: Source) -> str:
        return (await self._transport.send(calls.upload_root(), _chunks(archive))).digest

    async def build_template(self, name: str, recipe: Recipe, *, wait: bool = True) -> TemplateInfo:
        info = await self._send(calls.build_template(name, recipe))
        return await self.wait_for_template(name) if wait else info

    async def upload_image(self, source: PathLike) -> str:
        image = local_images.LocalImage.parse(source)
        return image.in_upload(await self.upload_root(image.chunks()))

    async def import_templates(self, recipes: Mapping[str, Recipe]) -> Imported:
        return local_images.total([await self._send(call) for call in local_images.import_templates(recipes)])

    async def prefetch(
        self, templates: Sequence[str] = (), *, images: Sequence[str] = (), wait: bool = False
    ) -> builtins.list[TemplateInfo]:
        infos = (await self._send(local_images.prefetch(templates, images))).templates
        for index, info in enumerate(infos):
            while wait and info.state == "building":
                infos[index] = info = await self._send(calls.template(info.name, wait=10))
        return infos

    async def remove_template(self, name: str) -> None:
        await self._send(calls.remove_template(name))

    async def checkpoints(self) -> builtins.list[CheckpointInfo]:
        return (await self._send(branching.checkpoints())).checkpoints

    async def remove_checkpoint(self, name: str) -> None:
        await self._send(branching.remove_checkpoint(name))

    async def override(
        self, owner: str, settings: Mapping[str, Setting], *, ttl: float = 30.0, force: bool = False
    ) -> Status:
        return await self._send(calls.override(owner, settings, ttl, force))

    async def clear_overrides(self, owner: str) -> Status:
        return await self._send(calls.clear_overrides(owner))

    async def drain(self, on: bool = True) -> Status:
        return await self._send(calls.drain(on))

    async def reload(self) -> Status:
        return await self._send(calls.reload())

    async def record(self, name: str, labels: Labels, *, received: int = 0, ttl: float = 30.0) -> Recorded:
        return await self._send(recording.record(name, labels, received, ttl))

    async def stop_recording(self, name: str) -> None:
        await self._send(recording.stop(name))


class AsyncSandbox(Leased):
    def __init__(self, client: AsyncClient, info: SandboxInfo) -> None:
        super().__init__(info)
        self._client = client
        self._renewing: asyncio.Task[None] | None = None

    async def __aenter__(self) -> Self:
        self._start_renewing()
        return self

    async def __aexit__(self, *_: object) -> None:
        # The block's results stand, and the lease will expire by itself.
        with suppress(DaemonUnavailable, NodeLost):
            await self.destroy()

    def _start_renewing(self) -> None:
        self._stop_renewing()
        self._renewing = asyncio.create_task(self._keep_renewing())

    def _stop_renewing(self) -> None:
        if self._renewing:
            self._renewing.cancel()
            self._renewing = None

    async def _keep_renewing(self) -> None:
        with suppress(SandboxdError):  # it has ended, and the owner's next call will say how
            while True:
                await asyncio.sleep(renewal_delay(self.info))
                with suppress(DaemonUnavailable, HostError, HostOverloaded):
                    self.info = await self._client._send(calls.renew(self.id, None))

    async def exec(self, command: CommandLine, **options: Unpack[ExecOptions]) -> ExecResult:
        command_id = calls.new_id()
        try:
            return await self._client._send(calls.execute(self.id, command_id, command, options))
        except asyncio.CancelledError:
            with suppress(SandboxdError):
                await self._client._send(calls.kill(self.id, command_id, repeatable=False))
            raise

    async def start(self, command: CommandLine, **options: Unpack[StartOptions]) -> "AsyncCommand":
        return self.command((await self._client._send(calls.start(self.id, command, options))).id)

    def command(self, command_id: str) -> "AsyncCommand":
        return AsyncCommand(self._client, self.id, command_id)

    async def write(
        self, path: PathLike, data: bytes | str | Source, *, mode: int | None = None, user: str | None = None
    ) -> None:
        if isinstance(data, bytes | bytearray | memoryview | str):
            await self._client._send(calls.write(self.id, path, calls.as_bytes(data), mode, user))
        else:
            await self._client._transport.send(calls.write(self.id, path, None, mode, user), _chunks(data))

    async def read(self, path: PathLike) -> bytes:
        return await self._client._send(calls.read(self.id, path))

    def read_chunks(self, path: PathLike) -> AsyncIterator[bytes]:
        return self._client._transport.receive(calls.read(self.id, path))

    def fork(self, count: int = 1, **options: Unpack[ForkOptions]) -> "Creating[AsyncGroup]":
        async def fork() -> AsyncGroup:
            reply = await self._client._send(branching.fork(self.id, count, options))
            return AsyncGroup(AsyncSandbox(self._client, info) for info in reply.sandboxes)

        return Creating(fork())

    async def checkpoint(self, name: str) -> CheckpointInfo:
        return await self._client._send(branching.checkpoint(self.id, name))

    async def pause(self) -> None:
        self.info = await self._client._send(branching.pause(self.id))

    async def resume(
        self, *, ttl: float | None = None, timeout: float | None = None, network: Policy | None = None
    ) -> None:
        self.info = await self._client._send(branching.resume(self.id, ttl, timeout, network))
        if self._renewing:
            self._start_renewing()

    async def set_network(self, network: Policy) -> None:
        self.info = await self._client._send(branching.set_network(self.id, network))

    def forward(self, port: int, *, local_port: int = 0, host: str = "127.0.0.1") -> Forward:
        twin = Sandbox(self._client._blocking(), self.info)
        return Forward(twin, port, local_port, host)

    async def renew(self, ttl: float | None = None) -> None:
        self.info = await self._client._send(calls.renew(self.id, ttl))
        if self._renewing:
            self._start_renewing()

    async def refresh(self) -> SandboxInfo:
        self.info = await self._client._send(calls.get(self.id))
        return self.info

    async def destroy(self) -> None:
        self._stop_renewing()
        with suppress(SandboxNotFound):
            await self._client.destroy(self.id)


class AsyncGroup(list[AsyncSandbox]):
    async def __aenter__(self) -> Self:
        self._held = [await sandbox.__aenter__() for sandbox in self]
        return self

    async def __aexit__(self, *_: object) -> None:
        for sandbox in self._held:
            sandbox._stop_renewing()
        # One wait for a daemon that is gone, not one for each member.
        with suppress(DaemonUnavailable, NodeLost):
            for sandbox in self._held:
                await sandbox.destroy()


class AsyncCommand:
    def __init__(self, client: AsyncClient, sandbox_id: str, command_id: str) -> None:
        self._client = client
        self.sandbox_id = sandbox_id
        self.id = command_id

    async def wait(self) -> ExecResult:
        return await self._client._send(calls.wait(self.sandbox_id, self.id))

    async def output(self) -> AsyncIterator[Output]:
        piece = Output()
        while piece.result is None:
            piece = await self._client._send(calls.output(self.sandbox_id, self.id, piece))
            yield piece

    async def write_stdin(self, data: bytes | str = b"", *, close: bool = False) -> None:
        await self._client._send(calls.write_stdin(self.sandbox_id, self.id, data, close))

    async def signal(self, number: int) -> None:
        await self._client._send(calls.send_signal(self.sandbox_id, self.id, number))

    async def resize(self, rows: int, columns: int) -> None:
        await self._client._send(calls.resize(self.sandbox_id, self.id, rows, columns))

    async def kill(self) -> None:
        await self._client._send(calls.kill(self.sandbox_id, self.id))


async def _chunks(source: Source) -> AsyncIterator[bytes]:
    if isinstance(source, AsyncIterable):
        async for chunk in source:
            yield calls.as_bytes(chunk)
    elif hasattr(source, "read"):
        while chunk := await asyncio.to_thread(source.read, CHUNK):
            yield calls.as_bytes(chunk)
    else:
        for chunk in source:
            yield calls.as_bytes(chunk)
