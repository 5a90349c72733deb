"""The asyncio client. Most methods are in `base` and `handles`."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine, Generator
from contextlib import AbstractAsyncContextManager
from os import fspath
from threading import Event
from typing import Any, Self, TypeVar, Unpack

from sandboxd.client import calls
from sandboxd.client.aio_transport import AsyncTransport
from sandboxd.client.base import BaseClient
from sandboxd.client.blocking import Awaiting
from sandboxd.client.copying.copy_in import copy_in
from sandboxd.client.copying.copy_out import copy_out
from sandboxd.client.copying.guest_files import LeftOut
from sandboxd.client.forward import Forward
from sandboxd.client.handles import BaseCommand, BaseSandbox, destroy_each, enter_block, leave_block
from sandboxd.client.shell import AsyncShell, ShellOptions
from sandboxd.client.sync import Client, Sandbox
from sandboxd.model.command import Output
from sandboxd.model.sandbox import SandboxInfo, SandboxList

Held = TypeVar("Held", bound=AbstractAsyncContextManager[Any])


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


class AsyncClient(BaseClient["AsyncSandbox"], Awaiting):
    """`Client`, with `await`, `async with` and `async for`."""

    _transport_type = AsyncTransport

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def create(
        self, template: str = "python", **options: Unpack[calls.CreateOptions]
    ) -> "Creating[AsyncSandbox]":
        """Lease a clean sandbox. `async with` renews the lease, and destroys the sandbox at its end."""

        async def create() -> AsyncSandbox:
            return (await self._lease(calls.create(template, options)))[0]

        return Creating(create())

    def create_group(
        self, template: str, count: int, **options: Unpack[calls.CreateOptions]
    ) -> "Creating[AsyncGroup]":
        """Lease `count` sandboxes, all or none."""
        return Creating(_group(self, lambda: calls.create_group(template, count, options)))

    def _sandbox(self, info: SandboxInfo) -> "AsyncSandbox":
        return AsyncSandbox(self, info)


class AsyncCommand(BaseCommand, Awaiting):
    """A command that runs in the background."""

    def output(self) -> AsyncIterator[Output]:
        """Its output as it comes. The last piece carries the result."""
        return self._output()


class AsyncSandbox(BaseSandbox[AsyncCommand], Awaiting):
    """A leased sandbox. Relative paths start at the template's workdir."""

    async def __aenter__(self) -> Self:
        enter_block([self])
        return self

    async def __aexit__(self, kind: type[BaseException] | None = None, *_: object) -> None:
        await leave_block([self], kind)

    def command(self, command_id: str) -> AsyncCommand:
        return AsyncCommand(self._client, self.id, command_id)

    def read_chunks(self, path: calls.PathLike) -> AsyncIterator[bytes]:
        """Stream a file of any size."""
        return self._client._transport.receive(calls.read(self.id, path))

    def changes(self) -> AsyncIterator[bytes]:
        """Stream what it has changed in its files, as the tar of an OCI layer."""
        return self._client._transport.receive(calls.changes(self.id))

    async def copy_in(
        self, source: calls.PathLike, target: calls.PathLike = ".", *, user: str | None = None
    ) -> LeftOut:
        """Copy a local directory or file in, as `sandboxctl cp` does. Returns what was left out, and why."""
        return await self._in_thread(
            lambda twin, stop: copy_in(fspath(source), twin, fspath(target), user, stop)
        )

    async def copy_out(self, source: calls.PathLike, target: calls.PathLike) -> LeftOut:
        """Copy a directory or file out, as `sandboxctl cp` does. Returns what was left out, and why."""
        return await self._in_thread(lambda twin, stop: copy_out(twin, fspath(source), fspath(target), stop))

    def fork(self, count: int = 1, **options: Unpack[calls.ForkOptions]) -> "Creating[AsyncGroup]":
        """Lease `count` copies, all or none, that go on from this one's memory, processes and disk."""
        return Creating(_group(self._client, lambda: calls.fork(self.id, count, options)))

    def shell(self, **options: Unpack[ShellOptions]) -> AsyncShell:
        """One shell whose directory, variables and jobs last from line to line. Its first line starts it."""
        return AsyncShell(self, options)

    def forward(self, port: int, *, local_port: int = 0, host: str = "127.0.0.1") -> Forward:
        """Lead a local TCP port to `port` in the sandbox, on a thread of its own. Close it after use."""
        return Forward(self._client._endpoint, self._path, port, local_port, host)

    def _blocking_twin(self) -> Sandbox:
        return Sandbox(Client(**self._client._arguments), self.info)

    async def _in_thread(self, copy: Callable[[Sandbox, Event], LeftOut]) -> LeftOut:
        stop = Event()
        try:
            return await asyncio.to_thread(copy, self._blocking_twin(), stop)
        finally:
            stop.set()


class AsyncGroup(list[AsyncSandbox]):
    """Sandboxes that were admitted together. An `async with` block renews and then destroys them all."""

    async def __aenter__(self) -> Self:
        self._held = list(self)
        enter_block(self)
        return self

    async def __aexit__(self, kind: type[BaseException] | None = None, *_: object) -> None:
        await leave_block(self._held, kind)

    async def destroy(self) -> None:
        """End every member. Doing so again is no error."""
        await destroy_each(self)


async def _group(client: BaseClient[AsyncSandbox], call: Callable[[], calls.Call[SandboxList]]) -> AsyncGroup:
    return AsyncGroup(await client._lease(call()))
