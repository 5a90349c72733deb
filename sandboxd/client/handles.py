"""What each call on a sandbox, a group or a command does, written once for both clients."""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Iterator
from contextlib import suppress
from typing import Any, Generic, TypeVar, Unpack

from sandboxd.client import branching, calls
from sandboxd.client.base import BaseClient
from sandboxd.client.blocking import Blocking, iterate, shared
from sandboxd.client.calls import CommandLine, ExecOptions, PathLike, Policy, StartOptions
from sandboxd.client.transport import Source
from sandboxd.errors import DaemonUnavailable, NodeLost, SandboxdError, SandboxNotFound
from sandboxd.model.checkpoint import CheckpointInfo
from sandboxd.model.command import ExecResult, Output
from sandboxd.model.sandbox import SandboxInfo

C = TypeVar("C")


class BaseSandbox(ABC, Generic[C]):
    def __init__(self, client: BaseClient[Any], info: SandboxInfo) -> None:
        self._client = client
        self._call = client._call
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
        if isinstance(data, bytes | bytearray | memoryview | str):
            await self._call(calls.write(self.id, path, calls.as_bytes(data), mode, user))
        else:
            await self._call(calls.write(self.id, path, None, mode, user), data)

    @shared
    async def read(self, path: PathLike) -> bytes:
        return await self._call(calls.read(self.id, path))

    @shared
    async def checkpoint(self, name: str) -> CheckpointInfo:
        """Store its state, for `create(checkpoint=name)`. It runs on."""
        return await self._call(branching.checkpoint(self.id, name))

    @shared
    async def pause(self) -> None:
        """Put it on disk and free its CPU and memory, until it is resumed or destroyed."""
        self.info = await self._call(branching.pause(self.id))

    @shared
    async def resume(
        self, *, ttl: float | None = None, timeout: float | None = None, network: Policy | None = None
    ) -> None:
        self.info = await self._call(branching.resume(self.id, ttl, timeout, network))
        self._client._renewer.of(self.id).update(self.info)

    @shared
    async def set_network(self, network: Policy) -> None:
        """Change what it may reach. Connections that the new policy forbids stop at once."""
        self.info = await self._call(branching.set_network(self.id, network))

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

    async def _output(self) -> AsyncGenerator[Output, None]:
        piece = Output()
        while piece.result is None:
            piece = await self._call(calls.output(self.sandbox_id, self.id, piece))
            yield piece

    @shared
    async def wait(self) -> ExecResult:
        return await self._call(calls.wait(self.sandbox_id, self.id))

    @shared
    async def write_stdin(self, data: bytes | str = b"", *, close: bool = False) -> None:
        await self._call(calls.write_stdin(self.sandbox_id, self.id, data, close))

    @shared
    async def signal(self, number: int) -> None:
        """Signal its process group."""
        await self._call(calls.send_signal(self.sandbox_id, self.id, number))

    @shared
    async def resize(self, rows: int, columns: int) -> None:
        """Resize its terminal."""
        await self._call(calls.resize(self.sandbox_id, self.id, rows, columns))

    @shared
    async def kill(self) -> None:
        """Kill its whole process tree."""
        await self._call(calls.kill(self.sandbox_id, self.id))


class Command(BaseCommand, Blocking):
    """A command that runs in the background."""

    def output(self) -> Iterator[Output]:
        """Its output as it comes. The last piece carries the result."""
        return iterate(self._output())
