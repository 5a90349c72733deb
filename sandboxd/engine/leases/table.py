"""All leased sandboxes, and what became of those that ended lately."""

import asyncio
import math
import time
from collections import Counter
from collections.abc import Iterable, Mapping
from functools import partial

import msgspec

from sandboxd.backends.base import Backend, Site
from sandboxd.background import Background, Listeners
from sandboxd.engine import records
from sandboxd.engine.admission.ledger import Grant, Need
from sandboxd.engine.admission.memory_turns import MemoryTurns
from sandboxd.engine.commands.recorder import Recorder
from sandboxd.engine.commands.table import Commands
from sandboxd.engine.density.contention import Contention
from sandboxd.engine.density.gate import Gate
from sandboxd.engine.leases.exits import DESTROYED, ExitReasons
from sandboxd.engine.leases.labels import LabelIndex
from sandboxd.engine.leases.lease import Lease
from sandboxd.engine.networks import Networks
from sandboxd.engine.pool.clones import Clone, Clones
from sandboxd.engine.pool.disk import Disk
from sandboxd.engine.supply import Supply
from sandboxd.errors import SandboxdError, SandboxLost, SandboxNotFound, SandboxPaused
from sandboxd.host import journal
from sandboxd.host.threads import pin
from sandboxd.model.sandbox import CreateRequest, SandboxInfo
from sandboxd.model.units import format_duration
from sandboxd.trace.accounting import by_cause


def _paused(sandbox_id: str) -> SandboxPaused:
    return SandboxPaused(f"sandbox {sandbox_id} is paused", "resume it")


def _as_paused(info: SandboxInfo) -> SandboxInfo:
    return msgspec.structs.replace(info, state="paused", pid=0, cgroup=None)


def grant_of(terms: records.Leased) -> Grant:
    return Grant(Need.of(terms.info.template, terms.recipe), terms.info.node, terms.seats)


class Leases:
    def __init__(
        self,
        site: Site,
        backend: Backend,
        clones: Clones,
        supply: Supply,
        networks: Networks,
        disk: Disk,
        gate: Gate,
        contention: Contention,
        recorder: Recorder,
        work: Background,
        counters: Counter[str],
        paused: Iterable[SandboxInfo],
        unreadable: Mapping[str, SandboxdError],
    ) -> None:
        self.live: dict[str, Lease] = {}
        self.paused: dict[str, SandboxInfo] = {}
        #: Paused sandboxes whose saved state cannot be read, and why.
        self.unreadable = unreadable
        #: A lease has run out whose sandbox is to be paused.
        self.overdue: Listeners[[Lease]] = Listeners()
        #: The last lease that was made with this idempotency key has ended.
        self.key_ended: Listeners[[str]] = Listeners()
        #: A lease is about to give its room back.
        self.ending: Listeners[[Lease]] = Listeners()
        self.turns = MemoryTurns()
        self._live_labels, self._paused_labels = LabelIndex(), LabelIndex()
        for info in paused:
            self.add_paused(info)
        self.folder = site.roster.own(records.records_folder(site.config.runtime_dir))
        self.folder.mkdir(mode=0o700, exist_ok=True)
        self._site, self._clones, self._supply = site, clones, supply
        self._recorder, self._counters, self._disk = recorder, counters, disk
        self._by_key: dict[str, dict[str, Lease]] = {}
        self._exits = ExitReasons(self.folder)
        self._renewable = asyncio.Event()
        self._new_lease = partial(
            Lease,
            backend=backend,
            networks=networks,
            disk=disk,
            work=work,
            agent=site.config.agent,
            renewable=self._renewable,
            make_commands=partial(Commands, site, work, counters, gate, contention),
            explain_silence=clones.explain_silence,
            on_overdue=self.overdue.notify,
            on_end=self._retire,
        )
        disk.filled.add(self._mark_full_disk)

    @property
    def longest_wait(self) -> float:
        """Of a command, for its turn at memory."""
        return self._site.config.commands.max_host_delay

    def open_for_renewal(self) -> None:
        """Until the API listens, nothing expires."""
        self._renewable.set()
        for lease in self.live.values():
            lease.grace()

    def find(self, sandbox_id: str) -> Lease:
        if lease := self.live.get(sandbox_id):
            return lease
        if sandbox_id in self.paused:
            raise _paused(sandbox_id)
        if reason := self.unreadable.get(sandbox_id) or self._exits.get(sandbox_id):
            raise reason.about(sandbox_id)
        raise SandboxNotFound(
            f"sandbox {sandbox_id!r} is gone, or never existed", "`sandboxctl ls` lists the live ones"
        )

    def describe(self, sandbox_id: str) -> SandboxInfo:
        """Running or paused."""
        return self.paused.get(sandbox_id) or self.find(sandbox_id).info

    def describe_all(self, labels: Mapping[str, str]) -> list[SandboxInfo]:
        if labels:
            return self._live_labels.find(labels) + self._paused_labels.find(labels)
        return [*(lease.info for lease in self.live.values()), *self.paused.values()]

    def pause(self, lease: Lease, saved: SandboxInfo) -> None:
        self.add_paused(saved)
        lease.end(_paused(lease.id))

    def forget_paused(self, sandbox_id: str) -> None:
        self._paused_labels.remove(self.paused.pop(sandbox_id))

    def made_with(self, idempotency_key: str) -> list[Lease]:
        return sorted(self._by_key.get(idempotency_key, {}).values(), key=lambda lease: lease.terms.member)

    def has_key(self, idempotency_key: str) -> bool:
        return idempotency_key in self._by_key

    def destroy(self, sandbox_id: str) -> None:
        """For a sandbox that is not paused."""
        if sandbox_id in self.live or not self._exits.get(sandbox_id):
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
        member: int,
        unfinished: bool,
        disk_was_full: bool,
    ) -> Lease:
        """Once this returns, the lease owns the clone and the grant."""
        config, recipe, slot = self._site.config, clone.image.recipe, clone.slot
        if slot.cgroup:
            slot.cgroup.set_quota(config.limits.cpu_quota)
        plan = self._clones.plans.get(grant.node)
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
            disk=recipe.disk,
            node=grant.node,
            slot=slot.index,
            pid=clone.machine.process.pid,
            uid=slot.uid,
            cgroup=str(slot.cgroup.path) if slot.cgroup else None,
            pool_hit=hit,
            stages=by_cause(waits) | clone.stages,
            network=request.network,
            parent=parent,
            on_expiry=request.on_expiry,
            auto_resume=request.auto_resume,
        )
        terms = records.Leased(
            version=records.VERSION,
            info=info,
            expires=time.monotonic() + ttl,
            env=request.env,
            recipe=recipe,
            image_key=clone.image.key,
            blank_key=clone.image.blank.key if clone.image.blank else None,
            seats=grant.seats,
            idempotency_key=request.idempotency_key,
            request_digest=digest,
            partial=unfinished,
            group=request.group,
            member=member,
            disk_was_full=disk_was_full or self._clones.saw_full_disk(clone),
        )
        record = records.Record(f"{self.folder}/{clone.id}")
        record.write(terms)
        clone.watch.leased(info)
        clone.watch.created(waits)
        self._counters["creates"] += 1
        self._counters["pool_hits" if hit else "pool_misses"] += 1
        source = "from the pool" if hit else "restored on demand"
        journal.log(
            "info",
            "leased",
            f"leased for {format_duration(ttl)}, {source}, in {format_duration(sum(waits.values()))}",
            sandbox_id=clone.id,
            template=info.template,
            labels=info.labels,
            numa_node=info.node,
            slot=info.slot,
            vmm_pid=info.pid,
        )
        return self.add(terms, record, clone)

    def add(self, terms: records.Leased, record: records.Record, clone: Clone) -> Lease:
        transcript = self._recorder.transcript(terms.info, terms.env)
        self.live[clone.id] = lease = self._new_lease(terms, record, clone, transcript)
        if terms.idempotency_key:
            self._by_key.setdefault(terms.idempotency_key, {})[lease.id] = lease
        self._live_labels.add(lease.info)
        return lease

    def record_missed_exit(self, terms: records.Leased, reason: SandboxdError) -> None:
        """Of a sandbox that ended while no daemon ran."""
        self._disk.look()
        if reason.origin == "sandbox" and (terms.disk_was_full or self._disk.was_full(math.inf)):
            self.record_exit(terms.info.id, self._disk.failed_writes(), "lost", terms.info.labels)
        else:
            self.record_exit(terms.info.id, reason, labels=terms.info.labels)

    def record_exit(
        self,
        sandbox_id: str,
        reason: SandboxdError,
        event: str | None = None,
        labels: Mapping[str, str] | None = None,
    ) -> None:
        event = event or reason.code.removeprefix("sandbox_")
        if not isinstance(reason, SandboxPaused) and sandbox_id not in self.paused:
            self._exits.add(sandbox_id, reason)
        self._counters[event] += 1
        level = "warning" if isinstance(reason, SandboxLost) else "info"
        journal.log(level, event, reason.message, sandbox_id=sandbox_id, labels=labels)

    def add_paused(self, info: SandboxInfo) -> None:
        self.paused[info.id] = _as_paused(info)
        self._paused_labels.add(self.paused[info.id])

    def _mark_full_disk(self) -> None:
        for lease in self.live.values():
            lease.mark_full_disk()

    def _retire(self, lease: Lease, reason: SandboxdError, event: str | None) -> None:
        del self.live[lease.id]
        self.ending.notify(lease)
        self._live_labels.remove(lease.info)
        if key := lease.terms.idempotency_key:
            del self._by_key[key][lease.id]
            if not self._by_key[key]:
                del self._by_key[key]
                self.key_ended.notify(key)
        self._clones.discard(lease.clone, reason)
        self._supply.release(grant_of(lease.terms))
        self.record_exit(lease.id, reason, event, lease.info.labels)
