"""`Sandboxes` in the main process of a daemon that has workers."""

import asyncio
import itertools
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

from sandboxd.engine.engine import Engine
from sandboxd.engine.leases.creates import key_is_taken
from sandboxd.engine.snapshots.artifacts import Kind
from sandboxd.engine.snapshots.transfers import CheckOthers, no_others
from sandboxd.errors import Conflict
from sandboxd.model.cases import CasesRequest, CasesResult
from sandboxd.model.checkpoint import Arrived, CheckpointInfo, CheckpointRequest, ImportSavedRequest
from sandboxd.model.command import ExecResult, RunRequest
from sandboxd.model.program import ProgramResult
from sandboxd.model.roster import MAIN, Roster
from sandboxd.model.sandbox import CONTAINER_LABEL, CreateRequest, SandboxInfo
from sandboxd.service import Sink, Submission
from sandboxd.workers.crew import Crew
from sandboxd.workers.messages import home_of, program_key
from sandboxd.workers.process import WorkerProcess


@dataclass(frozen=True)
class Supervisor(Engine):
    """Its own sandboxes are containers, builds' steps, checkpoints' copies, and inherited leases."""

    crew: Crew

    def __post_init__(self) -> None:
        self.transfers.arrived.add(self.answer_for)

    async def create(self, request: CreateRequest, count: int, new_key: bool = False) -> list[SandboxInfo]:
        if (number := self.crew.keys.owners.get(request.idempotency_key or "")) is not None:
            if request.checkpoint is not None:  # no worker makes those, so it would send this one back
                raise key_is_taken(request.idempotency_key)
            return await self._create_in(number, request, count)
        return await super().create(request, count)

    async def create_anywhere(self, request: CreateRequest, count: int) -> list[SandboxInfo]:
        key = request.idempotency_key or ""
        if request.checkpoint or CONTAINER_LABEL in request.labels or self.has_key(key) or not self._deals:
            return await self.create(request, count)
        turn = itertools.islice(self._turns, len(self._roster.active))
        up = next((it for it in turn if self.crew.workers[it].handover.open), self._roster.active[0])
        return await self._create_in(up, request, count)

    def has_key(self, key: str) -> bool:
        return key in self.crew.keys.owners or super().has_key(key)

    def kept_programs(self) -> Collection[str]:
        return set(super().kept_programs()).union(*(it.kept_programs for it in self.crew.reports()))

    async def describe_all(self, labels: Mapping[str, str]) -> list[SandboxInfo]:
        infos = await super().describe_all(labels) + await self.crew.call_all("describe_all", labels)
        return sorted(infos, key=lambda info: info.created_at)

    async def destroy(self, sandbox_id: str) -> None:
        worker = self._owner(sandbox_id)
        await (worker.call("destroy", sandbox_id) if worker else super().destroy(sandbox_id))

    async def destroy_labelled(self, labels: Mapping[str, str]) -> list[str]:
        return await super().destroy_labelled(labels) + await self.crew.call_all("destroy_labelled", labels)

    def destroy_keyed(self, key: str) -> None:
        super().destroy_keyed(key)
        if (number := self.crew.keys.owners.get(key)) is not None:
            self.crew.workers[number].tell("destroy_keyed", key)

    async def checkpoint(self, sandbox_id: str, request: CheckpointRequest) -> CheckpointInfo:
        if (worker := self._owner(sandbox_id)) is None:
            return await super().checkpoint(sandbox_id, request)
        try:
            info: CheckpointInfo = await worker.call("checkpoint", sandbox_id, request)
        finally:
            self.machinery.checkpoints.read(request.name)
        return info

    async def import_saved(
        self, request: ImportSavedRequest, check_others: CheckOthers = no_others
    ) -> Arrived:
        async def check(kind: Kind, name: str) -> None:
            if kind == "paused" and (worker := self._owner(name)) and await worker.call("has", name):
                raise Conflict(f"{name!r} exists already", "remove it first")
            await check_others(kind, name)

        arrived = await super().import_saved(request, check)
        if arrived.sandbox:
            await self.crew.catch_up()
        return arrived

    def answer_for(self, sandbox_id: str) -> None:
        if self._owner(sandbox_id):
            self._roster.inherited[sandbox_id] = MAIN
            self.crew.tell_all("leave_to_main", [sandbox_id])

    async def run_in(self, sandbox_id: str, request: RunRequest, sink: Sink | None = None) -> ExecResult:
        worker = self._owner(sandbox_id)
        result: ExecResult = await (
            worker.call("run_in", sandbox_id, request)
            if worker
            else super().run_in(sandbox_id, request, sink)
        )
        return result

    async def run_cases(self, request: CasesRequest) -> CasesResult:
        worker = self.crew.workers.get(home_of(self._roster, request.source().digest))
        result: CasesResult = await (
            worker.call("run_cases", request) if worker else super().run_cases(request)
        )
        return result

    async def run_program(self, submission: Submission) -> ProgramResult:
        if self.programs.stopping or not self._deals:
            return await super().run_program(submission)
        key = program_key(submission, self.supply.choose(submission.source)[0])
        result: ProgramResult = await self.crew.workers[home_of(self._roster, key)].call(
            "run_program", submission
        )
        return result

    @property
    def _roster(self) -> Roster:
        return self.machinery.site.roster

    @property
    def _deals(self) -> bool:
        return MAIN not in self._roster.active

    @cached_property
    def _turns(self) -> Iterator[int]:
        return itertools.cycle(self._roster.active)

    def _owner(self, sandbox_id: str) -> WorkerProcess | None:
        return self.crew.workers.get(self._roster.owner(sandbox_id))

    async def _create_in(self, number: int, request: CreateRequest, count: int) -> list[SandboxInfo]:
        callers, key = self.crew.keys.callers, request.idempotency_key
        callers[key] = asyncio.current_task()
        try:
            return list(await self.crew.workers[number].call("create", request, count))
        finally:
            callers.pop(key, None)
