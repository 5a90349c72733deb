"""`Sandboxes` in a worker, for the calls that its fronts serve. They pass the rest to the main process."""

import asyncio
import socket
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from sandboxd.config import Config
from sandboxd.engine.leasing import Leasing
from sandboxd.engine.one_shot import sandbox_for
from sandboxd.engine.supply import Elsewhere
from sandboxd.errors import DaemonUnavailable
from sandboxd.model.cases import CasesRequest, CasesResult
from sandboxd.model.command import ExecResult, RunRequest
from sandboxd.model.program import ProgramResult
from sandboxd.model.roster import MAIN
from sandboxd.model.sandbox import CreateRequest, SandboxInfo
from sandboxd.service import Sink, Submission
from sandboxd.workers.link import Link
from sandboxd.workers.messages import home_of, program_key
from sandboxd.workers.supply import RemoteSupply


class _InMain:
    """A coroutine method that the class lacks runs in the main process."""

    def __init__(self, main: Link, part: str) -> None:
        self._main, self._part = main, part

    def __getattr__(self, name: str) -> Any:
        return lambda *arguments, **named: self._main.call("ask", self._part + name, arguments, named)


class _Host(_InMain):
    def __init__(self, main: Link, leasing: Leasing) -> None:
        super().__init__(main, "host.")
        parts = leasing.machinery
        self.topology, self.latencies, self._site = parts.topology, parts.observer.latencies, parts.site
        self.can_snapshot = parts.backend.capabilities.snapshots
        self.has_network = parts.backend.capabilities.taps

    @property
    def config(self) -> Config:
        return self._site.config


class Worker(_InMain):
    def __init__(
        self, leasing: Leasing, supply: RemoteSupply, main: Link, sockets: Mapping[int, Path]
    ) -> None:
        """`sockets` are where the other workers take links."""
        super().__init__(main, "")
        self.host, self.templates = _Host(main, leasing), _InMain(main, "templates.")
        self.here, self.sandbox, self.stop = self, leasing.sandbox, leasing.stop
        self.export_paused = leasing.export_paused
        self._own, self._supply, self._sockets = leasing, supply, sockets
        self._roster = leasing.machinery.site.roster
        self._links: dict[int, asyncio.Task[Link]] = {}
        #: The idempotency keys of the creates that are under way.
        self._making: Counter[str] = Counter()
        leasing.leases.key_ended.add(self._forget_key)

    async def owner(self, sandbox_id: str) -> None:
        """A request about another process's sandbox, or another host's, has been passed on already."""

    async def create(self, request: CreateRequest, count: int, new_key: bool = False) -> list[SandboxInfo]:
        if request.checkpoint is not None:
            return list(await self._call(MAIN, "create", request, count))
        if (key := request.idempotency_key) is None:
            return await self._own.create(request, count)
        self._making[key] += 1
        try:
            return await self._own.create(request, count)
        except Elsewhere as there:
            number = there.number
        finally:
            if left := self._making.pop(key) - 1:
                self._making[key] = left
            self._forget_key(key)
        return list(await self._call(number, "create", request, count))

    async def destroy(self, sandbox_id: str) -> None:
        await self._at(self._roster.owner(sandbox_id), self._own.destroy, sandbox_id)

    async def run(self, request: RunRequest, new_key: bool = False, sink: Sink | None = None) -> ExecResult:
        (info,) = await self.create(sandbox_for(request, self.host.config), 1)
        if (number := self._roster.owner(info.id)) == self._roster.me:
            return await self._own.run_in(info.id, request, sink)
        result: ExecResult = await self._call(number, "run_in", info.id, request)
        return result

    async def run_cases(self, request: CasesRequest) -> CasesResult:
        if (number := home_of(self._roster, request.source().digest)) != self._roster.me:
            result: CasesResult = await self._call(number, "run_cases", request)
            return result
        await self._supply.look_up(request.language)
        return await self._own.run_cases(request)

    async def run_program(self, submission: Submission) -> ProgramResult:
        language = await self._supply.look_up(submission.program.language)
        number = home_of(self._roster, program_key(submission, language))
        here = self._own.programs.stopping  # which it says itself
        result: ProgramResult = await self._at(
            self._roster.me if here else number, self._own.run_program, submission
        )
        return result

    async def close(self) -> None:
        for opening in self._links.values():
            with suppress(DaemonUnavailable):
                await (await opening).close()

    def _forget_key(self, key: str) -> None:
        if key not in self._making and not self._own.leases.has_key(key):
            self._main.tell("forget_key", key)

    async def _at(self, number: int, method: Callable[..., Any], *arguments: object) -> Any:
        mine = number == self._roster.me
        return await (method(*arguments) if mine else self._call(number, method.__name__, *arguments))

    async def _call(self, number: int, name: str, *arguments: object) -> Any:
        if number == MAIN:
            return await self._main.call(name, *arguments)
        opening = self._links.get(number)
        if opening is None or (opening.done() and (opening.exception() or opening.result().closed.done())):
            opening = self._links[number] = asyncio.create_task(self._open(number))
        return await (await asyncio.shield(opening)).call(name, *arguments)

    async def _open(self, number: int) -> Link:
        sock = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        if sock.connect_ex(str(self._sockets[number])):
            sock.close()
            raise DaemonUnavailable(f"worker {number} is down")
        return await Link().open(sock)
