"""What each call of a client does, written once for `Client` and `AsyncClient`."""

import builtins
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Generic, TypeVar, Unpack

from sandboxd.client import calls, uploads
from sandboxd.client import images as local_images
from sandboxd.client.blocking import shared
from sandboxd.client.calls import Call, CommandLine, Labels, PathLike, RunOptions, Select, target
from sandboxd.client.cases import Case, CasesOptions, run_cases
from sandboxd.client.endpoint import find_endpoint
from sandboxd.client.renewer import Renewer
from sandboxd.client.sync_transport import BlockingTransport
from sandboxd.client.transport import Source, Transport
from sandboxd.errors import TemplateError
from sandboxd.model.cases import CasesResult
from sandboxd.model.checkpoint import (
    Arrived,
    CheckpointInfo,
    Exported,
    ExportRequest,
    ImportSavedRequest,
    SavedHere,
)
from sandboxd.model.command import ExecResult
from sandboxd.model.diagnosis import Activity, Diagnosis, Latencies, Latency, Operations
from sandboxd.model.fleet import FleetDiagnosis, FleetStatus, NodeDiagnosis
from sandboxd.model.recording import Recorded, RecordRequest
from sandboxd.model.sandbox import MemoryUse, SandboxInfo, SandboxList
from sandboxd.model.status import OverrideRequest, Setting, Status
from sandboxd.model.template import Imported, Recipe, TemplateInfo
from sandboxd.model.topology import Topology

S = TypeVar("S")


class BaseClient(ABC, Generic[S]):
    _transport_type: type[Transport]

    def __init__(
        self,
        url: str | None = None,
        token: str | None = None,
        *,
        retry_for: float = 60.0,
        ca: PathLike | None = None,
        local: bool = False,
    ) -> None:
        self._endpoint = endpoint = find_endpoint(url, token, ca, local)
        #: What makes the same client in a process with another environment.
        self._arguments: dict[str, Any] = {
            "url": endpoint.url,
            "token": token or os.environ.get("SANDBOXD_TOKEN"),
            "retry_for": retry_for,
            "ca": endpoint.ca,
            "local": local,
        }
        self._transport = self._transport_type(endpoint, retry_for)
        self._call = self._transport.send
        self._renewer = Renewer(BlockingTransport(endpoint, retry_for=0))

    def __getstate__(self) -> dict[str, Any]:
        """A copy makes its own connections, and renews only the leases of its own `with` blocks."""
        made_anew = ("_endpoint", "_transport", "_call", "_renewer")
        return {key: it for key, it in vars(self).items() if key not in made_anew}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        BaseClient.__init__(self, **self._arguments)

    async def _lease(self, call: Call[Any]) -> builtins.list[S]:
        """If the caller gives up, the daemon may have made sandboxes that nobody will hold."""

        async def destroy_made() -> None:
            for info in _leased(await self._call(calls.look_up(call))):
                await self._call(calls.destroy(info.id))

        return [self._sandbox(info) for info in _leased(await self._call(call, undo=destroy_made))]

    @abstractmethod
    def _sandbox(self, info: SandboxInfo) -> S: ...

    @shared
    async def close(self) -> None:
        """Drop the connections. Sandboxes stay until they are destroyed or their leases expire."""
        self._renewer.close()
        await self._transport.close()

    @shared
    async def run(self, command: CommandLine, **options: Unpack[RunOptions]) -> ExecResult:
        """Create, exec and destroy in one request. The sandbox has no network."""
        return await self._call(calls.run(command, options))

    @shared
    async def run_cases(
        self, code: str, cases: Iterable[Case | bytes | str], **options: Unpack[CasesOptions]
    ) -> CasesResult:
        """Compile once, and run each case, or bare input, in a clean sandbox without network."""
        return await self._call(run_cases(code, cases, options))

    @shared
    async def get(self, sandbox_id: str) -> S:
        return self._sandbox(await self._call(calls.get(sandbox_id)))

    @shared
    async def list(self, labels: Labels | None = None) -> builtins.list[S]:
        """The leased sandboxes that have all of `labels`."""
        reply = await self._call(calls.list_sandboxes(labels))
        return [self._sandbox(info) for info in reply.sandboxes]

    @shared
    async def destroy(self, sandbox_id: str) -> None:
        """Destroy by id, whatever state the sandbox is in."""
        self._renewer.of(sandbox_id).remove(sandbox_id)
        await self._call(calls.destroy(sandbox_id))

    @shared
    async def destroy_all(self, labels: Labels) -> builtins.list[str]:
        """Destroy the sandboxes that have all of `labels`, of which there must be one. Returns their ids."""
        return (await self._call(calls.destroy_labelled(labels))).ids

    @shared
    async def memory(self, sandbox_id: str) -> MemoryUse:
        return await self._call(Call("GET", f"{calls._sandbox(sandbox_id)}/memory", MemoryUse))

    @shared
    async def status(self) -> Status:
        return await self._call(calls.status())

    @shared
    async def fleet_status(self) -> FleetStatus:
        """Each host's state and status. `status` is of the one that answers."""
        return await self._call(Call("GET", "/v1/fleet/status", FleetStatus))

    @shared
    async def fleet_why(
        self, *, rollouts: bool = False, **select: Unpack[Select]
    ) -> builtins.list[NodeDiagnosis]:
        """`why`, of each host."""
        return (await self._call(_about("/v1/fleet/why", FleetDiagnosis, select, rollouts))).nodes

    @shared
    async def topology(self) -> Topology:
        return await self._call(Call("GET", "/v1/topology", Topology))

    @shared
    async def why(self, *, rollouts: bool = False, **select: Unpack[Select]) -> Diagnosis:
        """Explain the slowest of the selected operations, or of whole rollouts."""
        return await self._call(_about("/v1/why", Diagnosis, select, rollouts))

    @shared
    async def operations(self, **select: Unpack[Select]) -> Operations:
        return await self._call(_about("/v1/operations", Operations, select))

    @shared
    async def activity(self, seconds: float = 1.0) -> Activity:
        """How each leased sandbox spends the next `seconds`."""
        where = target("/v1/activity", seconds=seconds)
        return await self._call(Call("GET", where, Activity, overdue_after=seconds + calls.PROMPT))

    @shared
    async def latencies(self, sandbox_id: str | None = None) -> builtins.list[Latency]:
        return (await self._call(_about("/v1/latencies", Latencies, {"sandbox": sandbox_id}))).latencies

    @shared
    async def templates(self) -> builtins.list[TemplateInfo]:
        return (await self._call(calls.templates())).templates

    @shared
    async def template(self, name: str) -> TemplateInfo:
        return await self._call(calls.template(name))

    @shared
    async def wait_for_template(self, name: str, timeout: float = 3600.0) -> TemplateInfo:
        """Wait until its build has ended. Raises TemplateError if that failed."""
        deadline = time.monotonic() + timeout
        while not calls.built(info := await self._call(calls.template(name, wait=min(timeout, 10)))):
            if (timeout := deadline - time.monotonic()) <= 0:
                raise TemplateError(f"template {name!r} is still building: {info.detail}", "wait longer")
        return info

    @shared
    async def upload_root(self, archive: Source) -> str:
        """Store a tar archive of root files. Returns the digest for a recipe's `rootfs`."""
        return (await self._call(uploads.UPLOAD, archive)).digest

    @shared
    async def build_template(self, name: str, recipe: Recipe, *, wait: bool = True) -> TemplateInfo:
        """Make or replace a template. An older one of that name serves until the new one is ready."""
        info = await self._call(
            Call("PUT", f"/v1/templates/{calls._segment(name)}", TemplateInfo, calls.encode(recipe))
        )
        return await BaseClient.wait_for_template(self, name) if wait else info

    @shared
    async def upload_image(self, source: PathLike, *, progress: uploads.Progress | None = None) -> str:
        """Store an OCI layout, or an OCI or `docker save` archive. Returns a recipe's `image`.

        Only the layers that the host lacks are sent. `progress(sent, total)` may be called from a thread.
        """
        return await uploads.upload_image(self._transport, source, progress)

    @shared
    async def build_dockerfile(
        self,
        /,
        dockerfile: PathLike,
        context: PathLike | None = None,
        *,
        log: Callable[[str], object] = lambda _: None,
        **options: Any,
    ) -> Recipe:
        """Run its steps, and give a recipe for `build_template`. The context is by default its folder.

        The `options` are `target`, `arguments`, `network`, `no_cache`, `pull`, and the steps' sizes.
        """
        from sandboxd.client.dockerfile import build  # few programs need the reader

        return await build(self._transport, dockerfile, context, log, options)

    @shared
    async def import_templates(self, recipes: Mapping[str, Recipe]) -> Imported:
        """Register templates by name, each to be built at its first use. Safe to repeat."""
        batches = local_images.import_templates(recipes)
        return local_images.total([await self._call(call) for call in batches])

    @shared
    async def prefetch(
        self, templates: Sequence[str] = (), *, images: Sequence[str] = (), wait: bool = False
    ) -> builtins.list[TemplateInfo]:
        """Have these built ahead of their use. One that fails raises nothing: its `state` tells."""
        infos = (await self._call(local_images.prefetch(templates, images))).templates
        for index, info in enumerate(infos):
            while wait and info.state == "building":
                infos[index] = info = await self._call(calls.template(info.name, wait=10))
        return infos

    @shared
    async def remove_template(self, name: str) -> None:
        await self._call(calls.remove_template(name))

    @shared
    async def checkpoints(self) -> builtins.list[CheckpointInfo]:
        return (await self._call(calls.checkpoints())).checkpoints

    @shared
    async def remove_checkpoint(self, name: str) -> None:
        await self._call(calls.remove_checkpoint(name))

    @shared
    async def export_checkpoint(self, name: str, reference: str, *, remove: bool = False) -> Exported:
        """Push it to a registry, for `import_saved`. With `remove`, it leaves its host."""
        request = ExportRequest(reference=reference, remove=remove)
        return await self._call(calls.export_checkpoint(name, request))

    @shared
    async def import_saved(
        self, reference: str, *, name: str | None = None, keep_for: float | None = None
    ) -> Arrived:
        """Bring an exported checkpoint or paused sandbox to the host that this client talks to."""
        body = calls.encode(ImportSavedRequest(reference=reference, name=name, keep_for=keep_for))
        return await self._call(Call("POST", "/v1/admin/saved", Arrived, body, overdue_after=calls.SLOW))

    @shared
    async def saved_here(self) -> SavedHere:
        """The checkpoints and paused sandboxes of the host that this client talks to, even in a fleet."""
        return await self._call(Call("GET", "/v1/admin/saved", SavedHere))

    @shared
    async def override(
        self, owner: str, settings: Mapping[str, Setting], *, ttl: float = 30.0, force: bool = False
    ) -> Status:
        """Lay dotted config keys over the daemon's config for `ttl` seconds. Repeat it as a heartbeat."""
        body = OverrideRequest(owner=owner, settings=dict(settings), ttl=ttl, force=force)
        return await self._call(Call("PUT", "/v1/admin/overrides", Status, calls.encode(body)))

    @shared
    async def clear_overrides(self, owner: str) -> Status:
        return await self._call(Call("DELETE", target("/v1/admin/overrides", owner=owner), Status))

    @shared
    async def drain(self, on: bool = True) -> Status:
        """Have the daemon refuse new sandboxes, or admit them again. It does not wait."""
        return await self._call(Call("PUT" if on else "DELETE", "/v1/admin/drain", Status, b""))

    @shared
    async def reload(self) -> Status:
        """Have the daemon read its config files again. A bad one raises ConfigError and changes nothing."""
        return await self._call(Call("POST", "/v1/admin/reload", Status, b""))

    @shared
    async def record(self, name: str, labels: Labels, *, received: int = 0, ttl: float = 30.0) -> Recorded:
        """Record sandboxes created with `labels`, and return the episodes after the first `received`."""
        body = calls.encode(RecordRequest(labels=dict(labels), received=received, ttl=ttl))
        return await self._call(Call("PUT", _recording(name), Recorded, body))

    @shared
    async def stop_recording(self, name: str) -> None:
        await self._call(Call("DELETE", _recording(name), type(None)))


def _leased(reply: SandboxInfo | SandboxList) -> list[SandboxInfo]:
    return reply.sandboxes if isinstance(reply, SandboxList) else [reply]


def _about(path: str, reply: type[calls.T], select: Select, rollouts: bool = False) -> Call[calls.T]:
    query = {**select, "labels": None, "rollouts": "true" if rollouts else None}
    return Call("GET", target(path, select.get("labels"), **query), reply)


def _recording(name: str) -> str:
    return f"/v1/admin/recordings/{calls._segment(name)}"
