"""`Sandboxes` for a fleet: a call goes to the host that has the sandbox, or to all of them."""

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from typing import TypeVar

from msgspec.structs import asdict

from sandboxd.client import calls
from sandboxd.client.calls import Call
from sandboxd.engine.engine import Engine
from sandboxd.engine.images.library import ImageLibrary
from sandboxd.engine.metrics import exposition
from sandboxd.errors import CheckpointNotFound, Conflict, SandboxdError
from sandboxd.fleet.membership import Membership
from sandboxd.fleet.metrics import fleet_metrics
from sandboxd.fleet.peer import Peer
from sandboxd.fleet.templates import FleetTemplates
from sandboxd.model.cases import CasesRequest, CasesResult
from sandboxd.model.checkpoint import (
    Arrived,
    CheckpointInfo,
    CheckpointRequest,
    Exported,
    ExportRequest,
    ImportSavedRequest,
)
from sandboxd.model.command import ExecResult, RunRequest
from sandboxd.model.diagnosis import Diagnosis, Selection
from sandboxd.model.fleet import FleetDiagnosis, FleetStatus, Member, NodeDiagnosis
from sandboxd.model.program import ProgramResult
from sandboxd.model.sandbox import CreateRequest, SandboxInfo
from sandboxd.service import Sink, Submission

T = TypeVar("T")


class Fleet:
    def __init__(self, engine: Engine, member: Membership, *, alone: bool = False) -> None:
        """`alone`, it passes no call on, so that none goes in circles. Recipes and names stay the fleet's."""
        self.host, self.sandbox = engine.host, engine.sandbox
        self.templates = FleetTemplates(engine.templates, member, alone=alone)
        self.here: Fleet = self if alone else Fleet(engine, member, alone=True)
        self._engine, self._member, self._peers, self._alone = engine, member, member.peers, alone
        self.images = ImageLibrary(self, engine.drafts)

    async def owner(self, sandbox_id: str) -> Peer | None:
        leases = self._engine.leases
        # A sandbox may be from before this host had its present name.
        if self._alone or sandbox_id in leases.live or sandbox_id in leases.paused:
            return None
        await self._member.joined()
        tag = self._peers.tag_for(sandbox_id)
        return await self._peers.find(tag) if tag and tag != self._peers.tag else None

    async def tagged(self, tag: str) -> Peer | None:
        await self._member.joined()
        return None if self._alone else next((it for it in self._peers.up() if it.tag == tag), None)

    async def create(self, request: CreateRequest, count: int, new_key: bool = False) -> list[SandboxInfo]:
        if self._alone:
            return await self._engine.create(request, count)
        await self._member.joined()
        return await self._member.creates.create(request, count, new_key=new_key)

    async def describe_all(self, labels: Mapping[str, str]) -> list[SandboxInfo]:
        there = await self._ask_all(calls.list_sandboxes(labels))
        return await self._engine.describe_all(labels) + [info for part in there for info in part.sandboxes]

    async def destroy(self, sandbox_id: str) -> None:
        if peer := await self.owner(sandbox_id):
            await peer.send(calls.destroy(sandbox_id), patient=True)
        else:
            await self._engine.destroy(sandbox_id)

    async def destroy_labelled(self, labels: Mapping[str, str]) -> list[str]:
        here = await self._engine.destroy_labelled(labels)
        return here + [it for part in await self._ask_all(calls.destroy_labelled(labels)) for it in part.ids]

    async def checkpoint(self, sandbox_id: str, request: CheckpointRequest) -> CheckpointInfo:
        await self._check_others("checkpoint", request.name)
        return await self._engine.checkpoint(sandbox_id, request)

    async def checkpoints(self) -> list[CheckpointInfo]:
        there = await self._ask_all(calls.checkpoints())
        return await self._engine.checkpoints() + [info for part in there for info in part.checkpoints]

    async def remove_checkpoint(self, name: str) -> None:
        elsewhere = await self._ask_all(calls.remove_checkpoint(name))
        with suppress(*((CheckpointNotFound,) if elsewhere else ())):
            await self._engine.remove_checkpoint(name)

    async def export_checkpoint(self, name: str, request: ExportRequest) -> Exported:
        if not self._alone and (peer := await self._peer_with_checkpoint(name)):
            return await peer.send(calls.export_checkpoint(name, request), patient=True)
        return await self._engine.export_checkpoint(name, request)

    async def export_paused(self, sandbox_id: str, request: ExportRequest) -> Exported:
        return await self._engine.export_paused(sandbox_id, request)

    async def import_saved(self, request: ImportSavedRequest) -> Arrived:
        arrived = await self._engine.import_saved(request, self._check_others)
        if arrived.sandbox:
            await self._peers.until_heard()  # the caller's next request may come to any host
        return arrived

    def metrics(self) -> bytes:
        return self._engine.metrics() + exposition(fleet_metrics(self._peers))

    async def fleet_status(self) -> FleetStatus:
        await self._member.joined()
        await self.host.catch_up()
        peers = self._peers
        members = [
            Member(
                name=it.name,
                url=it.url,
                id_prefix=f"sb-{it.tag}",
                state=it.state,
                problem=problem,
                status=status,
            )
            for it, status, problem in await self._survey(calls.status())
        ]
        members.append(
            Member(
                name=peers.name,
                url=peers.url,
                id_prefix=f"sb-{peers.tag}",
                state="up",
                status=self.host.status(),
            )
        )
        return FleetStatus(
            node=peers.name, members=sorted(members, key=lambda it: it.name or "") + peers.unknown()
        )

    async def fleet_why(self, selection: Selection, rollouts: bool) -> FleetDiagnosis:
        await self._member.joined()
        query = asdict(selection) | {"labels": None, "rollouts": str(rollouts).lower()}
        call = Call("GET", calls.target("/v1/why", selection.labels, **query), Diagnosis)
        hosts = [NodeDiagnosis(node=self._peers.name, diagnosis=await self.host.why(selection, rollouts))]
        for peer, found, problem in await self._survey(call):
            hosts.append(NodeDiagnosis(node=peer.name, diagnosis=found, problem=problem))
        return FleetDiagnosis(sorted(hosts, key=lambda it: it.node))

    async def run(self, request: RunRequest, new_key: bool = False, sink: Sink | None = None) -> ExecResult:
        if self._alone:
            return await self._engine.run(request)
        await self._member.joined()
        return await self._member.creates.run(request, new_key=new_key)

    async def run_cases(self, request: CasesRequest) -> CasesResult:
        programs = self._member.programs
        return await (programs.run_cases_here(request) if self._alone else programs.run_cases(request))

    async def run_program(self, submission: Submission) -> ProgramResult:
        programs = self._member.programs
        return await (programs.run_here(submission) if self._alone else programs.run(submission))

    async def stop(self) -> None:
        self._member.programs.stop()
        await self._engine.stop()

    async def _check_others(self, kind: str, name: str) -> None:
        """Names and ids are the fleet's."""
        if kind == "paused":
            if await self._member.ask_all(calls.get(name)):
                raise Conflict(
                    f"another host has sandbox {name}", "destroy it first, or export with `remove`"
                )
        elif peer := await self._peer_with_checkpoint(name):
            raise Conflict(
                f"checkpoint {name!r} exists, on host {peer.name}", "remove it, or choose another name"
            )

    async def _peer_with_checkpoint(self, name: str) -> Peer | None:
        await self._member.joined()
        holder = await self._member.creates.host_with_checkpoint(name)
        return self._peers.named(holder) if holder else None

    async def _ask_all(self, call: Call[T]) -> list[T]:
        return [] if self._alone else await self._member.ask_all(call)

    async def _survey(self, call: Call[T]) -> list[tuple[Peer, T | None, str | None]]:
        """Each peer, with its answer or else its problem."""

        async def ask(peer: Peer) -> tuple[Peer, T | None, str | None]:
            try:
                return peer, await peer.send(call), None
            except SandboxdError as error:
                return peer, None, peer.problem or error.message

        return await asyncio.gather(*map(ask, self._peers))
