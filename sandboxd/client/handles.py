"""What each call on a sandbox, a group or a command does, written once for both clients."""

import math
import os
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, Generic, TypeVar, Unpack

from sandboxd.client import calls
from sandboxd.client.base import BaseClient
from sandboxd.client.blocking import Blocking, finish, iterate, shared
from sandboxd.client.calls import (
    SLOW,
    Call,
    CommandLine,
    ExecOptions,
    PathLike,
    Policy,
    StartOptions,
    encode,
    target,
)
from sandboxd.client.transport import Source
from sandboxd.errors import DaemonUnavailable, InvalidRequest, SandboxdError, SandboxNotFound
from sandboxd.model.checkpoint import CheckpointInfo, CheckpointRequest, Exported, ExportRequest
from sandboxd.model.command import (
    ExecResult,
    Output,
    RunningCommand,
    RunningCommands,
    SignalRequest,
    TerminalSize,
)
from sandboxd.model.network import NetworkLog
from sandboxd.model.ports import PortAccess
from sandboxd.model.sandbox import FileWritten, SandboxInfo

C = TypeVar("C")


class BaseSandbox(ABC, Generic[C]):
    def __init__(self, client: BaseClient[Any], info: SandboxInfo) -> None:
        self._client = client
        self._path = calls._sandbox(info.id)
        #: As of the create, or the last `renew` or `refresh`.
        self.info = info

    @property
    def id(self) -> str:
        return self.info.id

    @property
    def template(self) -> str:
        return self.info.template

    @property
    def labels(self) -> dict[str, str]:
        return self.info.labels

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.id} of {self.template!r}>"

    @abstractmethod
    def command(self, command_id: str) -> C:
        """The handle of a command that was started earlier, by any client."""

    @shared
    async def exec(self, command: CommandLine, **options: Unpack[ExecOptions]) -> ExecResult:
        """Run an argv, or a str through `sh -c`, to its end. Interrupting or cancelling the call kills it."""
        command_id = calls.new_id()
        return await self._launch(command_id, calls.execute(self.id, command_id, command, options))

    @shared
    async def start(self, command: CommandLine, **options: Unpack[StartOptions]) -> C:
        """Run a command in the background."""
        return await self._start(calls.new_id(), command, **options)

    async def _start(self, command_id: str, command: CommandLine, **options: Unpack[StartOptions]) -> C:
        started = await self._launch(command_id, calls.start(self.id, command, options, command_id))
        return self.command(started.id)

    async def _launch(self, command_id: str, call: Call[calls.T]) -> calls.T:
        return await self._client._call(call, undo=lambda: BaseCommand.kill(self.command(command_id)))

    @shared
    async def write(
        self, path: PathLike, data: bytes | str | Source, *, mode: int | None = None, user: str | None = None
    ) -> None:
        """Replace a file, making its folders. An open file or an iterable is streamed."""
        octal = None if mode is None else f"{mode:o}"
        where = target(f"{self._path}/files", path=os.fspath(path), mode=octal, user=user)
        if isinstance(data, bytes | bytearray | memoryview | str):
            await self._client._call(Call("PUT", where, FileWritten, calls.as_bytes(data), True, calls.BYTES))
        else:
            call = Call("PUT", where, FileWritten, None, False, calls.BYTES, overdue_after=SLOW)
            await self._client._call(call, data)

    @shared
    async def commands(self) -> list[RunningCommand]:
        """Those that still run, whoever started them. `command(id)` gives a handle."""
        return (await self._client._call(Call("GET", f"{self._path}/commands", RunningCommands))).commands

    @shared
    async def read(self, path: PathLike) -> bytes:
        return await self._client._call(calls.read(self.id, path))

    @shared
    async def url(self, port: int) -> str:
        """Of a server in the sandbox, for HTTP and WebSockets. It holds a token for the ports alone."""
        access = await self._client._call(Call("GET", f"{self._path}/access", PortAccess))
        endpoint = self._client._endpoint
        if not 0 < port < 65536:
            raise InvalidRequest(f"there is no port {port}", "use 1 to 65535")
        if endpoint.socket_path:
            raise InvalidRequest("a URL needs a client on the daemon's TCP port", "use `forward` instead")
        prefix = "" if access.domain else endpoint.prefix
        return f"{endpoint.scheme}://{port}-{self.id}.{access.suffix(endpoint.address)}{prefix}"

    @shared
    async def checkpoint(
        self, name: str, *, memory: bool = True, keep_for: float | None = None
    ) -> CheckpointInfo:
        """Store its state, for `create(checkpoint=name)`. It runs on. Without `memory`, only its files.

        The checkpoint is removed after `keep_for` seconds.
        """
        request = CheckpointRequest(
            name=name, memory=memory, keep_for=keep_for, idempotency_key=calls.new_id()
        )
        call = Call("POST", f"{self._path}/checkpoints", CheckpointInfo, encode(request), overdue_after=SLOW)
        return await self._client._call(call)

    @shared
    async def pause(self, *, memory: bool = True, keep_for: float | None = None) -> None:
        """Put it on disk and free its CPU and memory, until it is resumed or destroyed.

        Without `memory`, only its files are kept, and its processes end. After `keep_for` seconds it is
        destroyed.
        """
        where = target(f"{self._path}/pause", memory=None if memory else "false", keep_for=keep_for)
        call = Call("POST", where, SandboxInfo, b"", overdue_after=SLOW)
        self.info = await self._client._call(call)

    @shared
    async def export(self, reference: str, *, remove: bool = False) -> Exported:
        """Push a paused sandbox to a registry, for `import_saved`. With `remove`, it leaves its host."""
        request = ExportRequest(reference=reference, remove=remove)
        return await self._client._call(calls.export(self._path, request))

    @shared
    async def resume(
        self, *, ttl: float | None = None, timeout: float | None = None, network: Policy | None = None
    ) -> None:
        body = calls._fields({"ttl": ttl, "timeout": timeout, "network": network}, calls.CreateOptions)
        call = Call("POST", f"{self._path}/resume", SandboxInfo, encode(body), overdue_after=SLOW)
        self.info = await self._client._call(call)
        self._client._renewer.of(self.id).update(self.info)

    @shared
    async def set_network(self, network: Policy) -> None:
        """Change what it may reach. Connections that the new policy forbids stop at once."""
        self.info = await self._client._call(
            Call("PUT", f"{self._path}/network", SandboxInfo, encode({"network": network}))
        )

    @shared
    async def network_log(self) -> NetworkLog:
        """What it has tried to reach, allowed or not, since it was created, forked or resumed."""
        return await self._client._call(Call("GET", f"{self._path}/network/log", NetworkLog))

    @shared
    async def renew(self, ttl: float | None = None) -> None:
        self.info = await self._client._call(calls.renew(self.id, ttl))
        self._client._renewer.of(self.id).update(self.info)

    @shared
    async def refresh(self) -> SandboxInfo:
        self.info = await self._client._call(calls.get(self.id))
        return self.info

    @shared
    async def destroy(self) -> None:
        """End the sandbox. Doing so again is no error."""
        with suppress(SandboxNotFound):
            await BaseClient.destroy(self._client, self.id)


def enter_block(sandboxes: Sequence[BaseSandbox[Any]]) -> None:
    for sandbox in sandboxes:
        sandbox._client._renewer.of(sandbox.id).add(sandbox.info)


async def leave_block(sandboxes: Sequence[BaseSandbox[Any]], raised: type[BaseException] | None) -> None:
    for sandbox in sandboxes:
        sandbox._client._renewer.of(sandbox.id).remove(sandbox.id)
    if not sandboxes:
        return
    clean_up = partial(sandboxes[0]._client._transport.clean_up, partial(destroy_each, sandboxes))
    # A caller that is giving up, or has waited for the daemon in vain, is not kept waiting again.
    if raised and (not issubclass(raised, Exception) or issubclass(raised, TimeoutError | DaemonUnavailable)):
        await clean_up()
        return
    try:
        await destroy_each(sandboxes)
    except SandboxdError as error:
        if error.origin != "host":  # else the block's results stand, and the leases will expire
            raise
    except BaseException:
        await clean_up()
        raise


async def destroy_each(sandboxes: Sequence[BaseSandbox[Any]]) -> None:
    """One that fails spares no other, but a daemon that is gone is waited for only once."""
    failure = None
    for sandbox in sandboxes:
        try:
            await BaseSandbox.destroy(sandbox)
        except DaemonUnavailable:
            raise
        except SandboxdError as error:
            failure = failure or error
    if failure:
        raise failure


class BaseCommand:
    def __init__(self, client: BaseClient[Any], sandbox_id: str, command_id: str) -> None:
        self._client = client
        self.sandbox_id = sandbox_id
        self.id = command_id
        self._path = calls._command(sandbox_id, command_id)

    async def _output(self) -> AsyncGenerator[Output, None]:
        piece = Output()
        while piece.result is None:
            offsets = {"stdout_offset": piece.stdout_offset, "stderr_offset": piece.stderr_offset}
            piece = await self._client._call(Call("GET", target(f"{self._path}/output", **offsets), Output))
            yield piece

    @shared
    async def wait(self) -> ExecResult:
        return await self._client._call(Call("GET", self._path, ExecResult))

    @shared
    async def write_stdin(self, data: bytes | str = b"", *, close: bool = False) -> None:
        where = target(f"{self._path}/stdin", close="true" if close else None)
        # A command may leave its input unread for any time.
        call = Call(
            "POST", where, type(None), calls.as_bytes(data), False, calls.BYTES, overdue_after=math.inf
        )
        await self._client._call(call)

    @shared
    async def signal(self, number: int) -> None:
        """Signal its process group."""
        body = encode(SignalRequest(int(number)))
        call = Call("POST", f"{self._path}/signal", type(None), body, repeatable=False, overdue_after=SLOW)
        await self._client._call(call)

    @shared
    async def resize(self, rows: int, columns: int) -> None:
        """Resize its terminal."""
        await self._client._call(
            Call("POST", f"{self._path}/resize", type(None), encode(TerminalSize(rows, columns)))
        )

    @shared
    async def kill(self) -> None:
        """Kill its whole process tree."""
        await self._client._call(Call("POST", f"{self._path}/kill", type(None), b""))


class Command(BaseCommand, Blocking):
    """A command that runs in the background."""

    def output(self) -> Iterator[Output]:
        """Its output as it comes. The last piece carries the result."""
        return iterate(self._output())

    @contextmanager
    def _killed_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            finish(self._client._transport.clean_up(partial(BaseCommand.kill, self)))
            raise
