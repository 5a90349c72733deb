"""All leased sandboxes, and what became of those that ended lately."""

import time
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path

import msgspec

from sandboxd.backends.base import Site
from sandboxd.background import Background
from sandboxd.engine import records
from sandboxd.engine.admission.ledger import Grant
from sandboxd.engine.admission.queue import Admission
from sandboxd.engine.commands.recorder import Recorder
from sandboxd.engine.density.contention import Contention
from sandboxd.engine.density.gate import Gate
from sandboxd.engine.leases.exits import DESTROYED, Fates
from sandboxd.engine.leases.lease import Lease
from sandboxd.engine.networks import Networks
from sandboxd.engine.pool.clones import Clone, Clones
from sandboxd.errors import SandboxdError, SandboxLost, SandboxNotFound, SandboxPaused
from sandboxd.host import journal
from sandboxd.host.threads import pin
from sandboxd.model.sandbox import CreateRequest, SandboxInfo
from sandboxd.model.units import format_duration


def records_folder(runtime_dir: Path) -> Path:
    return runtime_dir / "leases"


def drain_mark(runtime_dir: Path) -> Path:
    """Among the records, so that a drain ends with the holder."""
    return records_folder(runtime_dir) / ".draining"


def _paused(sandbox_id: str) -> SandboxPaused:
    return SandboxPaused(f"sandbox {sandbox_id} is paused", "resume it")


class Leases:
    def __init__(
        self, site: Site, clones: Clones, admission: Admission, networks: Networks, counters: Counter[str]
    ) -> None:
        self.site = site
        self.clones = clones
        self.counters = counters
        self.work = Background()
        self.recorder = Recorder()
        self.contention = Contention(admission.ledger)
        self.gate = Gate(counters)
        self.live: dict[str, Lease] = {}
        self.networks = networks
        self.paused: dict[str, SandboxInfo] = {}
        self.drop_paused: Callable[[str], None] = lambda _: None
        self.folder = records_folder(site.config.runtime_dir)
        self.folder.mkdir(mode=0o700, exist_ok=True)
        self._admission = admission
        self._by_key: dict[str, list[Lease]] = {}
        self._fates = Fates(self.folder / ".fates")
        #: Until the API listens, nothing expires.
        self.renewable = False

    def open_for_renewal(self) -> None:
        self.renewable = True
        for lease in self.live.values():
            lease.grace()

    def find(self, sandbox_id: str) -> Lease:
        if lease := self.live.get(sandbox_id):
            return lease
        if sandbox_id in self.paused:
            raise _paused(sandbox_id)
        if fate := self._fates.get(sandbox_id):
            raise type(fate)(f"{sandbox_id}: {fate.message}", fate.hint)
        raise SandboxNotFound(
            f"sandbox {sandbox_id!r} is gone, or never existed", "`sandboxctl ls` lists the live ones"
        )

    def describe(self, sandbox_id: str) -> SandboxInfo:
        """Running or paused."""
        return self.paused.get(sandbox_id) or self.find(sandbox_id).info

    def describe_all(self, labels: Mapping[str, str]) -> list[SandboxInfo]:
        infos = (*(lease.info for lease in self.live.values()), *self.paused.values())
        return [info for info in infos if labels.items() <= info.labels.items()]

    def pause(self, lease: Lease, info: SandboxInfo) -> None:
        self.paused[lease.id] = info
        lease.end(_paused(lease.id), "paused")

    def labelled(self, labels: Mapping[str, str]) -> list[Lease]:
        return [lease for lease in self.live.values() if labels.items() <= lease.info.labels.items()]

    def made_with(self, idempotency_key: str) -> list[Lease]:
        return list(self._by_key.get(idempotency_key, ()))

    def destroy(self, sandbox_id: str) -> None:
        if sandbox_id in self.paused:
            self.drop_paused(sandbox_id)
            self.mourn(sandbox_id, DESTROYED, "destroyed")
        elif not self._fates.get(sandbox_id):
            self.find(sandbox_id).end(DESTROYED, "destroyed")

    def open(
        self,
        request: CreateRequest,
        clone: Clone,
        grant: Grant,
        hit: bool,
        waits: dict[str, float],
        *,
        parent: str | None,
        created_at: float | None,
        digest: str,
        partial: bool,
    ) -> Lease:
        """Once this returns, the lease owns the clone and the grant."""
        config, recipe, slot = self.site.config, clone.image.recipe, clone.slot
        if slot.cgroup:
            slot.cgroup.set_quota(config.limits.cpu_quota)
        plan = self.clones.plans.get(grant.node)
        if seats := [seat for seat in (plan and plan.seats) or () if seat.index in grant.seats]:
            pin(clone.machine.process.pid, clone.machine.vcpu_threads, seats)
        now, ttl = time.time(), request.ttl or config.leases.ttl
        info = SandboxInfo(
            id=clone.id,
            template=clone.image.template,
            backend=config.backend,
            labels=request.labels,
            created_at=created_at or now,
            expires_at=now + ttl,
            ttl=ttl,
            vcpus=recipe.vcpus,
            memory=recipe.memory,
            node=grant.node,
            slot=slot.index,
            pid=clone.machine.process.pid,
            uid=slot.uid,
            cgroup=str(slot.cgroup.path) if slot.cgroup else None,
            pool_hit=hit,
            stages=waits | clone.stages,
            network=request.network,
            parent=parent,
        )
        terms = records.Leased(
            version=records.VERSION,
            info=info,
            expires=time.monotonic() + ttl,
            env=request.env,
            recipe=recipe,
            image_key=clone.image.key,
            seats=grant.seats,
            idempotency_key=request.idempotency_key,
            request_digest=digest,
            partial=partial,
            group=request.group,
        )
        record = records.Record(f"{self.folder}/{clone.id}")
        record.write(terms)
        clone.watch.leased(info)
        self.counters["creates"] += 1
        self.counters["pool_hits" if hit else "pool_misses"] += 1
        source = "from the pool" if hit else "restored on demand"
        journal.log(
            "info",
            "leased",
            f"leased for {format_duration(ttl)}, {source}, in {format_duration(sum(waits.values()))}",
            sandbox_id=clone.id,
            template=info.template,
            labels=msgspec.json.encode(info.labels).decode(),
        )
        return self.add(Lease(self, terms, record, clone, grant))

    def add(self, lease: Lease) -> Lease:
        self.live[lease.id] = lease
        if lease.idempotency_key:
            self._by_key.setdefault(lease.idempotency_key, []).append(lease)
        return lease

    def retire(self, lease: Lease, fate: SandboxdError, event: str) -> None:
        """The rest of `Lease.end`."""
        del self.live[lease.id]
        if key := lease.idempotency_key:
            self._by_key[key].remove(lease)
            if not self._by_key[key]:
                del self._by_key[key]
        self.clones.discard(lease.clone, fate)
        self._admission.release(lease.grant)
        self.mourn(lease.id, fate, event)

    def mourn(self, sandbox_id: str, fate: SandboxdError, event: str) -> None:
        if not isinstance(fate, SandboxPaused):
            self._fates.add(sandbox_id, fate)
        self.counters[event] += 1
        level = "warning" if isinstance(fate, SandboxLost) else "info"
        journal.log(level, event, fate.message, sandbox_id=sandbox_id)
