"""A sandbox's life below the lease: started in a slot, used once, and thrown away."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from sandboxd.backends.base import Backend, Image, Machine, Site, Stages
from sandboxd.background import Background, Listeners
from sandboxd.engine.launches import run_step
from sandboxd.engine.pool.disk import Disk
from sandboxd.engine.pool.pace import Pace
from sandboxd.errors import SandboxCrashed, SandboxdError, SandboxLost
from sandboxd.host import journal
from sandboxd.host.cgroups import Limits
from sandboxd.host.launcher.client import Ending, Process
from sandboxd.host.placement import NodePlan
from sandboxd.host.slots import Slot
from sandboxd.model.ids import new_sandbox_id
from sandboxd.model.template import Recipe
from sandboxd.model.units import MIB, format_duration
from sandboxd.trace.observer import Observer, Watch

# The VMM's own memory, and the page tables behind the guest's.
_VMM_MEMORY = 64 * MIB
_PAGE_TABLE_SHARE = 32
# A restore that nobody awaits may give way to others for this share of its time-out, on top of it.
_SLOW_SHARE = 0.25
# A guest has no time service, and drifts from the host.
_CLOCK_TRUSTED_FOR = 60.0


@dataclass(eq=False)
class Clone:
    id: str
    image: Image
    slot: Slot
    machine: Machine
    watch: Watch
    stages: dict[str, float]
    #: When its agent last answered, on the monotonic clock.
    checked_at: float = field(default_factory=time.monotonic)
    prepared_at: float = float("-inf")
    #: Its owner's hook, called if it dies before it is discarded.
    on_death: Callable[["Clone", SandboxdError], None] | None = None
    discarded: bool = False
    #: Its template's `prefault` has yet to run.
    cold: bool = False


class Clones:
    def __init__(
        self, site: Site, backend: Backend, observer: Observer, disk: Disk, plans: Mapping[int, NodePlan]
    ) -> None:
        self.plans = plans
        #: How many sandboxes stand on each image.
        self.image_users: Counter[str] = Counter()
        self.image_unused: Listeners[[]] = Listeners()
        self._site = site
        self._disk = disk
        self._backend = backend
        self._observer = observer
        self._reaping = Background()
        self._dying: dict[str, asyncio.Task[None]] = {}

    def limits(self, recipe: Recipe, node: int) -> Limits:
        """The CPU quota comes with the lease, so that it does not slow the restore."""
        plan = self.plans[node]
        memory = recipe.memory + recipe.memory // _PAGE_TABLE_SHARE + _VMM_MEMORY
        return Limits(plan.cpus, plan.mems, memory, 100 * recipe.vcpus, 0.0, self._site.config.limits.pids)

    async def make(self, image: Image, node: int, pace: Pace, sandbox_id: str | None = None) -> Clone:
        """A clone that has answered."""
        self._disk.check()
        if sandbox_id in self._dying:
            await asyncio.wait([self._dying[sandbox_id]])
        sandbox_id, stages = sandbox_id or new_sandbox_id(self._site.config.fleet.tag), Stages()
        slot = await self._site.slots.acquire(node, self.limits(image.recipe, node))
        stages.lap("slot")
        self.image_users[image.key] += 1
        timeouts, clone = self._site.config.timeouts, None
        # A saved sandbox's disk may be large, and have to be copied.
        quick = self._backend.capabilities.snapshots and not image.captured
        setting, patience = ("restore", timeouts.restore) if quick else ("boot", timeouts.boot)
        try:
            try:
                async with _paced(pace, slot, patience):
                    machine = await self._backend.launch(image, slot, sandbox_id, stages)
                    clone = self._follow(image, slot, machine, stages.seconds)
                    await self._wake(clone, stages)
            except TimeoutError:
                raise SandboxLost(
                    f"a new sandbox did not answer within {format_duration(patience)}"
                    + await self._console_tail(sandbox_id),
                    f"on a slow host, raise timeouts.{setting}",
                ) from None
        except BaseException:
            if clone:
                self.discard(clone)
            else:
                self._start_reaping(sandbox_id, slot, image.key)
            raise
        spent = ", ".join(f"{name} {format_duration(seconds)}" for name, seconds in stages.seconds.items())
        journal.log(
            "info",
            "ready",
            f"started on node {node} in slot {slot.index}: {spent}",
            sandbox_id=sandbox_id,
            template=image.template,
            numa_node=node,
            slot=slot.index,
            vmm_pid=machine.process.pid,
        )
        return clone

    async def prefault(self, clone: Clone, pace: Pace) -> None:
        """Make its first command as quick as its second. A failure discards it."""
        recipe, began, patience = clone.image.recipe, time.monotonic(), self._site.config.timeouts.restore
        try:
            async with _paced(pace, clone.slot, patience):
                if recipe.prefault:
                    await run_step(clone.machine.link, recipe, "prefault", recipe.prefault)
        except BaseException as error:
            self.discard(clone)
            if isinstance(error, TimeoutError):
                raise SandboxLost(
                    f"the prefault command did not end within {format_duration(patience)}",
                    "shorten it, or raise timeouts.restore",
                ) from None
            raise
        clone.cold, clone.checked_at = False, time.monotonic()
        clone.stages["warm"] += clone.checked_at - began

    async def refresh(self, clone: Clone) -> None:
        """Prove that it lives, and set its clock, name and entropy unless that was done lately."""
        link, image = clone.machine.link, clone.image
        if time.monotonic() - clone.prepared_at < _CLOCK_TRUSTED_FOR:
            await link.ping()
        else:
            # A saved sandbox's files are its own business.
            await link.prepare(clone.id, "" if image.captured else image.recipe.workdir)
            clone.prepared_at = time.monotonic()
        clone.checked_at = time.monotonic()

    def adopt(self, process: Process, image: Image, index: int, node: int, stages: dict[str, float]) -> Clone:
        """Take over a leased sandbox from an earlier daemon."""
        slot = self._site.slots.reclaim(index, node)
        self.image_users[image.key] += 1
        return self._follow(image, slot, self._backend.attach(process), stages)

    def discard(self, clone: Clone, error: SandboxdError | None = None) -> None:
        """Returns at once. Calls that are under way in the sandbox raise `error`."""
        if not clone.discarded:
            clone.discarded = True
            clone.machine.link.close(error)
            clone.machine.process.kill()
            clone.watch.close()
            self._start_reaping(clone.id, clone.slot, clone.image.key)

    def exit_reason(self, ending: Ending) -> SandboxdError:
        if self._backend.crashed_itself(ending.console):
            return _crashed()
        return SandboxLost(f"the sandbox {ending}", "run the rollout again in a new one")

    async def explain_silence(self, clone: Clone, error: SandboxLost) -> SandboxdError:
        """A guest that has halted itself leaves its VMM running."""
        return _crashed() if self._backend.crashed_itself(await clone.machine.process.console()) else error

    async def remove(self, sandbox_id: str) -> None:
        await self._site.launcher.stop(sandbox_id)
        await self._backend.clean(sandbox_id)

    async def close(self) -> None:
        await self._reaping.finish()

    async def _wake(self, clone: Clone, stages: Stages) -> None:
        link, recipe = clone.machine.link, clone.image.recipe
        await self.refresh(clone)
        stages.lap("handshake")
        if recipe.warmup and not self._backend.capabilities.snapshots:
            await run_step(link, recipe, "warmup", recipe.warmup)
        stages.lap("warm")
        clone.cold, clone.checked_at = bool(recipe.prefault), time.monotonic()

    def _follow(self, image: Image, slot: Slot, machine: Machine, stages: dict[str, float]) -> Clone:
        watch = self._observer.watch(slot, machine.process.pid, machine.vcpu_threads)
        clone = Clone(machine.process.name, image, slot, machine, watch, stages)
        machine.process.ended.add_done_callback(lambda _: self._died(clone))
        return clone

    def _died(self, clone: Clone) -> None:
        if clone.discarded:
            return
        error = self.exit_reason(clone.machine.process.ended.result())
        if clone.on_death:
            clone.on_death(clone, error)
        self.discard(clone, error)

    def _start_reaping(self, sandbox_id: str, slot: Slot, image_key: str) -> None:
        task = self._dying[sandbox_id] = self._reaping.start(self._reap(sandbox_id, slot, image_key))
        task.add_done_callback(lambda _: self._dying.pop(sandbox_id))

    async def _reap(self, sandbox_id: str, slot: Slot, image_key: str) -> None:
        # A slot that could not be cleaned is never used again.
        await self.remove(sandbox_id)
        async with slot.wiring:
            self._site.slots.release(slot)
        self.image_users[image_key] -= 1
        if not self.image_users[image_key]:
            del self.image_users[image_key]
            self.image_unused.notify()

    async def _console_tail(self, sandbox_id: str) -> str:
        process = self._site.launcher.children.get(sandbox_id)
        lines = (await process.console()).strip().splitlines() if process else []
        return f" (its console ends: {lines[-1][-300:]})" if lines else ""


@asynccontextmanager
async def _paced(pace: Pace, slot: Slot, patience: float) -> AsyncIterator[None]:
    slow = 0.0 if pace.awaited else _SLOW_SHARE * patience
    async with asyncio.timeout(slow + patience):
        with pace.slowing(slot, slow):
            yield


def _crashed() -> SandboxCrashed:
    return SandboxCrashed("the sandbox's own code brought it down", "create a new one")
