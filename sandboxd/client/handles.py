"""What each call on a sandbox, a group or a command does, written once for both clients."""

import os
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Iterator
from contextlib import suppress
from typing import Any, Generic, TypeVar, Unpack

from sandboxd.client import calls
from sandboxd.client.base import BaseClient
from sandboxd.client.blocking import Blocking, iterate, shared
from sandboxd.client.calls import (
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
from sandboxd.errors import DaemonUnavailable, NodeLost, SandboxdError, SandboxNotFound
from sandboxd.model.checkpoint import CheckpointInfo
from sandboxd.model.command import ExecResult, Output, SignalRequest, TerminalSize
from sandboxd.model.sandbox import FileWritten, SandboxInfo

C = TypeVar("C")


class BaseSandbox(ABC, Generic[C]):
    def __init__(self, client: BaseClient[Any], info: SandboxInfo) -> None:
        self._client = client
        self._call = client._call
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
        try:
            return await self._call(calls.execute(self.id, command_id, command, options))
        except self._client._transport.interruption:
            with suppress(SandboxdError):
                await self._call(calls.kill(self.id, command_id, repeatable=False))
            raise

    @shared
    async def start(self, command: CommandLine, **options: Unpack[StartOptions]) -> C:
        """Run a command in the background."""
        return self.command((await self._call(calls.start(self.id, command, options))).id)

    @shared
    async def write(
        self, path: PathLike, data: bytes | str | Source, *, mode: int | None = None, user: str | None = None
    ) -> None:
        """Replace a file, making its folders. An open file or an iterable is streamed."""
        octal = None if mode is None else f"{mode:o}"
        where = target(f"{self._path}/files", path=os.fspath(path), mode=octal, user=user)
        if isinstance(data, bytes | bytearray | memoryview | str):
            await self._call(Call("PUT", where, FileWritten, calls.as_bytes(data), True, calls.BYTES))
        else:
            await self._call(Call("PUT", where, FileWritten, None, False, calls.BYTES), data)

    @shared
    async def read(self, path: PathLike) -> bytes:
        return await self._call(calls.read(self.id, path))

    @shared
    async def checkpoint(self, name: str) -> CheckpointInfo:
        """Store its state, for `create(checkpoint=name)`. It runs on."""
        body = encode({"name": name, "idempotency_key": calls.new_id()})
        return await self._call(Call("POST", f"{self._path}/checkpoints", CheckpointInfo, body))

    @shared
    async def pause(self) -> None:
        """Put it on disk and free its CPU and memory, until it is resumed or destroyed."""
        self.info = await self._call(Call("POST", f"{self._path}/pause", SandboxInfo, b""))

    @shared
    async def resume(
        self, *, ttl: float | None = None, timeout: float | None = None, network: Policy | None = None
    ) -> None:
        body = calls._fields({"ttl": ttl, "timeout": timeout, "network": network}, calls.CreateOptions)
        self.info = await self._call(Call("POST", f"{self._path}/resume", SandboxInfo, encode(body)))
        self._client._renewer.of(self.id).update(self.info)

    @shared
    async def set_network(self, network: Policy) -> None:
        """Change what it may reach. Connections that the new policy forbids stop at once."""
        self.info = await self._call(
            Call("PUT", f"{self._path}/network", SandboxInfo, encode({"network": network}))
        )

    @shared
    async def renew(self, ttl: float | None = None) -> None:
        self.info = await self._call(calls.renew(self.id, ttl))
        self._client._renewer.of(self.id).update(self.info)

    @shared
    async def refresh(self) -> SandboxInfo:
        self.info = await self._call(calls.get(self.id))
        return self.info

    @shared
    async def destroy(self) -> None:
        """End the sandbox. Doing so again is no error."""
        with suppress(SandboxNotFound):
            await BaseClient.destroy(self._client, self.id)


def enter_block(*sandboxes: BaseSandbox[Any]) -> None:
    for sandbox in sandboxes:
        sandbox._client._renewer.of(sandbox.id).add(sandbox.info)


async def leave_block(*sandboxes: BaseSandbox[Any]) -> None:
    for sandbox in sandboxes:
        sandbox._client._renewer.of(sandbox.id).remove(sandbox.id)
    # The block's results stand, and the leases will expire. A daemon that is gone is waited for only once.
    with suppress(DaemonUnavailable, NodeLost):
        for sandbox in sandboxes:
            await BaseSandbox.destroy(sandbox)


class BaseCommand:
    def __init__(self, client: BaseClient[Any], sandbox_id: str, command_id: str) -> None:
        self._call = client._call
        self.sandbox_id = sandbox_id
        self.id = command_id
        self._path = calls._command(sandbox_id, command_id)

    async def _output(self) -> AsyncGenerator[Output, None]:
        piece = Output()
        while piece.result is None:
            offsets = {"stdout_offset": piece.stdout_offset, "stderr_offset": piece.stderr_offset}
            piece = await self._call(Call("GET", target(f"{self._path}/output", **offsets), Output))
            yield piece

    @shared
    async def wait(self) -> ExecResult:
        return await self._call(Call("GET", self._path, ExecResult))

    @shared
    async def write_stdin(self, data: bytes | str = b"", *, close: bool = False) -> None:
        where = target(f"{self._path}/stdin", close="true" if close else None)
        await self._call(Call("POST", where, type(None), calls.as_bytes(data), False, calls.BYTES))

    @shared
    async def signal(self, number: int) -> None:
        """Signal its process group."""
        body = encode(SignalRequest(int(number)))
        await self._call(Call("POST", f"{self._path}/signal", type(None), body, repeatable=False))

    @shared
    async def resize(self, rows: int, columns: int) -> None:
        """Resize its terminal."""
        await self._call(
            Call("POST", f"{self._path}/resize", type(None), encode(TerminalSize(rows, columns)))
        )

    @shared
    async def kill(self) -> None:
        """Kill its whole process tree."""
        await self._call(calls.kill(self.sandbox_id, self.id))


class Command(BaseCommand, Blocking):
    """A command that runs in the background."""

    def output(self) -> Iterator[Output]:
        """Its output as it comes. The last piece carries the result."""
        return iterate(self._output())
