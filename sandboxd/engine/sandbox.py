"""One sandbox as the fronts see it, whether it runs, is paused or is gone."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterable, Awaitable, Callable, Mapping
from typing import TypeVar, TypeVarTuple, cast

from sandboxd.engine import tools
from sandboxd.engine.admission.memory_turns import Turn
from sandboxd.engine.commands.command import crashed_result
from sandboxd.engine.leases.files import GuestFiles
from sandboxd.engine.leases.lease import Lease
from sandboxd.engine.leases.table import Leases
from sandboxd.engine.snapshots.snapshots import Snapshots
from sandboxd.errors import SandboxCrashed
from sandboxd.host.threads import memory_use
from sandboxd.model.checkpoint import ForkRequest, ResumeRequest
from sandboxd.model.command import (
    CommandProgress,
    ExecRequest,
    ExecResult,
    Output,
    RunningCommand,
    StartRequest,
    TerminalSize,
)
from sandboxd.model.network import Network, NetworkLog
from sandboxd.model.sandbox import FileWritten, MemoryUse, SandboxInfo, Usage
from sandboxd.model.template import Recipe
from sandboxd.service import Sandbox, Sink, Stream

T = TypeVar("T")
A = TypeVarTuple("A")


class LocalSandbox:
    def __init__(self, sandbox_id: str, leases: Leases, snapshots: Snapshots) -> None:
        self.id = sandbox_id
        self._leases = leases
        self._snapshots = snapshots
        # Bound now, so that a reader from before a pause never takes the resumed sandbox's output.
        self._bound = leases.live.get(sandbox_id)

    @property
    def _lease(self) -> Lease:
        return self._bound or self._leases.find(self.id)

    @property
    def _called(self) -> Lease:
        (lease := self._lease).note_call()
        return lease

    @property
    def info(self) -> SandboxInfo:
        return self._leases.describe(self.id)

    @property
    def env(self) -> Mapping[str, str]:
        return self._lease.terms.env

    @property
    def recipe(self) -> Recipe:
        return self._lease.terms.recipe

    @property
    def files(self) -> GuestFiles:
        return GuestFiles(self._called.streams.start_tool)

    def state(self, make: Callable[[Sandbox, *A], T], *more: *A) -> T:
        kept = self._leases.find(self.id).front_state
        if make not in kept:
            kept[make] = make(LocalSandbox(self.id, self._leases, self._snapshots), *more)
        return cast(T, kept[make])

    def destroy(self) -> None:
        self._snapshots.destroy(self.id)

    def renew(self, ttl: float | None) -> None:
        self._leases.find(self.id).renew(ttl)

    async def set_network(self, network: Network) -> None:
        await self._lease.set_network(network)

    async def network_log(self) -> NetworkLog:
        return await self._lease.network_log()

    async def memory(self) -> MemoryUse:
        return await asyncio.to_thread(memory_use, self._lease.info.pid)

    async def usage(self) -> list[Usage]:
        return await self._lease.usage.sample()

    async def wake(self) -> None:
        await self._snapshots.wake(self.id)
        self._bound = self._leases.live.get(self.id)

    async def fork(self, request: ForkRequest) -> list[SandboxInfo]:
        return [lease.info for lease in await self._snapshots.fork(self.id, request)]

    async def pause(self, memory: bool = True, keep_for: float | None = None) -> SandboxInfo:
        return await self._snapshots.pause(self.id, memory, keep_for)

    async def resume(self, request: ResumeRequest) -> SandboxInfo:
        return await self._snapshots.resume(self.id, request)

    def read_file(self, path: str) -> AsyncGenerator[bytes, None]:
        return self._called.read_file(path)

    def changes(self) -> AsyncGenerator[bytes, None]:
        return self._called.changes()

    async def write_file(
        self, path: str, data: AsyncIterable[bytes], mode: int | None = None, user: str | None = None
    ) -> FileWritten:
        return await self._called.write_file(path, data, mode, user)

    async def connect(self, port: int) -> Stream:
        return await self._called.streams.connect(port)

    def read_archive(self, path: str, name: str) -> AsyncGenerator[bytes, None]:
        return tools.pack(self._called.commands, path, name)

    async def write_archive(
        self,
        folder: str,
        data: AsyncIterable[bytes],
        *,
        owner: str | None = None,
        make: bool = False,
        strict: bool = False,
    ) -> None:
        await tools.unpack(self._called.commands, folder, data, owner, make, strict)

    async def signal_all(self, number: int) -> None:
        await tools.signal_all(self._called.commands, number)

    async def run(self, request: ExecRequest, sink: Sink | None = None) -> ExecResult:
        return await _unless_crashed(lambda: self._run(request, sink), crashed_result())

    async def start(self, request: StartRequest) -> str:
        turn = await self._take_turn(lease := self._lease)
        if not turn:
            return await lease.commands.start(request)
        try:
            command_id = await lease.commands.start(request)
        except BaseException:
            self._leases.turns.leave(turn)
            raise
        lease.commands.at_end(command_id, lambda: self._leases.turns.leave(turn))
        return command_id

    async def wait(self, command_id: str, sink: Sink | None = None) -> ExecResult:
        return await _unless_crashed(lambda: self._lease.commands.wait(command_id, sink), crashed_result())

    async def output(self, command_id: str, stdout_offset: int, stderr_offset: int) -> Output:
        end = Output(stdout_offset=stdout_offset, stderr_offset=stderr_offset, result=crashed_result())
        return await _unless_crashed(
            lambda: self._lease.commands.output(command_id, stdout_offset, stderr_offset), end
        )

    async def progress(self, command_id: str) -> CommandProgress:
        return await _unless_crashed(lambda: self._lease.commands.progress(command_id), CommandProgress())

    async def write_stdin(self, command_id: str, data: bytes, close: bool) -> None:
        await self._called.commands.write_stdin(command_id, data, close)

    async def signal(self, command_id: str, number: int) -> None:
        await self._lease.commands.signal(command_id, number)

    async def resize(self, command_id: str, size: TerminalSize) -> None:
        await self._lease.commands.resize(command_id, size)

    async def kill(self, command_id: str) -> None:
        await self._lease.commands.kill(command_id)

    def running(self) -> list[RunningCommand]:
        return self._lease.commands.describe_running()

    def uncollected(self) -> dict[str, str]:
        return self._lease.commands.uncollected()

    async def _run(self, request: ExecRequest, sink: Sink | None) -> ExecResult:
        turn = await self._take_turn(lease := self._lease)
        try:
            return await lease.commands.run(request, sink)
        finally:
            if turn:
                self._leases.turns.leave(turn)

    async def _take_turn(self, lease: Lease) -> Turn | None:
        """A sandbox that is at work already goes on, since its commands may wait for each other."""
        turns, node, watch, turn = self._leases.turns, lease.info.node, lease.clone.watch, None
        # A call reads back only what it touches, so any later one may be the large wake.
        if turns.is_needed(node, lease.id, watch.on_disk()) and not lease.commands.timed():
            turn = await turns.enter(node, lease.id, watch.on_disk, self._leases.longest_wait)
            watch.waited_for_memory = turn.waited
        lease.note_call()
        return turn


async def _unless_crashed(call: Callable[[], Awaitable[T]], instead: T) -> T:
    """A crash is the code's own doing, so a call about a command answers it with a result."""
    try:
        return await call()
    except SandboxCrashed:
        return instead
