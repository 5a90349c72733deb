"""Hold a daemon in the shape of one cell, through overrides that lapse if the sweep dies."""

import asyncio
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress

from sandboxd.client.aio import AsyncClient
from sandboxd.errors import Conflict, DaemonUnavailable, SandboxdError, TemplateError
from sandboxd.model.status import Setting
from sandboxd.model.template import MAX_BATCH, TemplateInfo
from sandboxd.sweep.run.load_modes import running
from sandboxd.sweep.run_folder import Provenance

_TTL = 60.0
_POLL = 0.25
# A pool that gains nothing for this long is as full as the host will let it be.
_POOL_PATIENCE = 20.0
_PARTING = 10.0


async def provenance(client: AsyncClient, template: str) -> Provenance:
    status, recipe = await client.status(), (await client.template(template)).recipe
    return Provenance(
        host=status.host,
        topology=await client.topology(),
        sandboxd=status.version,
        backend=status.backend,
        backend_version=status.backend_version,
        probes=status.probes.state,
        settings=status.settings,
        vcpus=recipe.vcpus,
        guest_memory=recipe.memory,
    )


class Control:
    def __init__(self, client: AsyncClient, run_id: str, *, force: bool) -> None:
        self.client = client
        self.labels = {"labsweep": run_id}
        self._owner = f"labsweep {run_id}"
        self._force = force
        self._settings: dict[str, Setting] | None = None
        self._started_at = 0.0
        self._sending = asyncio.Lock()

    async def refuse_if_busy(self) -> None:
        others = [box for box in await self.client.list() if not self.labels.items() <= box.labels.items()]
        if others and not self._force:
            raise Conflict(
                f"the daemon has live leases ({len(others)}), which a sweep would slow and be skewed by",
                "wait for them to end, or pass --force",
            )

    @asynccontextmanager
    async def held(self) -> AsyncIterator[None]:
        await self.client.destroy_all(self.labels)  # those of an interrupted attempt
        try:
            async with running() as group:
                heartbeat = group.create_task(self._keep_beating())
                yield
                heartbeat.cancel()
        finally:
            with suppress(SandboxdError, TimeoutError):  # both lapse by themselves
                async with asyncio.timeout(_PARTING):
                    await self.client.destroy_all(self.labels)
                    await self.client.clear_overrides(self._owner)

    async def shape(self, settings: dict[str, Setting], template: str) -> TemplateInfo:
        await self.refuse_if_busy()
        async with self._sending:
            status = await self.client.override(self._owner, settings, ttl=_TTL, force=self._force)
            self._settings, self._started_at = settings, status.started_at
        return await self.client.wait_for_template(template)

    async def build(self, names: Sequence[str]) -> list[TemplateInfo]:
        """Have templates and images ready, so that no cell pays for a build."""
        infos = []
        for start in range(0, len(names), MAX_BATCH):
            infos += await self.client.prefetch(names[start : start + MAX_BATCH], wait=True)
        for info in infos:
            if info.state == "failed":
                raise TemplateError(f"{info.name} could not be built: {info.error}", "mend or drop its tasks")
        return infos

    async def settle(self, template: str) -> None:
        """Each cell starts alike: no leases, and a full pool."""
        most, since = -1, time.monotonic()
        while time.monotonic() - since < _POOL_PATIENCE:
            await self.client.destroy_all(self.labels)
            info = await self.client.template(template)
            if info.pooled >= info.pool_target:
                return
            if info.pooled > most:
                most, since = info.pooled, time.monotonic()
            await asyncio.sleep(_POLL)

    async def confirm(self) -> None:
        """Renew the overrides. Raises if they may not have held since `shape`."""
        async with self._sending:
            if self._settings is None:
                return
            status = await self.client.override(self._owner, self._settings, ttl=_TTL, force=True)
        if status.started_at != self._started_at:
            raise DaemonUnavailable("sandboxd restarted in the middle of a cell")

    async def _keep_beating(self) -> None:
        while True:
            await asyncio.sleep(_TTL / 6)
            await self.confirm()
