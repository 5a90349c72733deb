"""A sandbox's life below the lease: started in a slot, used once, and thrown away."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from sandboxd.backends.base import Backend, Image, Machine, Site, Stages
from sandboxd.background import to_its_end
from sandboxd.engine.launches import run_step
from sandboxd.engine.pool.disk import Disk
from sandboxd.engine.pool.image_watch import ImageWatch
from sandboxd.engine.pool.pace import Pace
from sandboxd.engine.pool.reaper import Reaper
from sandboxd.errors import HostError, SandboxCrashed, SandboxdError, SandboxLost
from sandboxd.guestlink import AgentSilent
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
    #: When it was started or adopted, on the monotonic clock.
    since: float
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
        self,
        site: Site,
        backend: Backend,
        observer: Observer,
        disk: Disk,
        reaper: Reaper,
        watch: ImageWatch,
        plans: Mapping[int, NodePlan],
    ) -> None:
        self.plans = plans
        #: How often each folder has been found damaged.
        self._losses: Counter[Path] = Counter()
        self._site = site
        self._disk = disk
        self._backend = backend
        self._observer = observer
        self._reaper = reaper
        self._unusable = watch.unusable
        self._live: set[Clone] = set()

    def limits(self, recipe: Recipe, node: int) -> Limits:
        """The CPU quota comes with the lease, so that it does not slow the restore."""
        plan, memory = self.plans[node], _memory_limit(recipe)
        return Limits(plan.cpus, plan.mems, memory, 100 * recipe.vcpus, 0.0, self._site.config.limits.pids)

    def losses(self, image: Image) -> int:
        """Goes up whenever one of its folders is found damaged."""
        return sum(self._losses[folder] for folder in image.folders) if self._losses else 0

    async def make(self, image: Image, node: int, pace: Pace, sandbox_id: str | None = None) -> Clone:
        """A clone that has answered."""
        self._disk.check()
        self._check_folders(image)
        sandbox_id = sandbox_id or new_sandbox_id(self._site.config.fleet.tag, self._site.roster.me)
        stages = Stages()
        since, losses = time.monotonic(), self.losses(image)
        slot = await self._reaper.hold(sandbox_id, image.key, node, self.limits(image.recipe, node))
        stages.lap("slot")
        timeouts, clone = self._site.config.timeouts, None
        quick = self._backend.starts_quickly(image, node)
        setting, patience = ("restore", timeouts.restore) if quick else ("boot", timeouts.boot)
        try:
            try:
                async with _paced(pace, slot, patience):
                    machine = await self._backend.launch(image, slot, sandbox_id, stages)
                    clone = self._follow(image, slot, machine, stages.seconds, since)
                    if self.losses(image) != losses:
                        raise _damaged(max(image.folders, key=self._losses.__getitem__))
                    await self._wake(clone, stages)
            except TimeoutError:
                raise SandboxLost(
                    f"a new sandbox did not answer within {format_duration(patience)}"
                    + await self._console_tail(sandbox_id),
                    f"on a slow host, raise timeouts.{setting}",
                ) from None
        except BaseException as error:
            if clone:
                self.discard(clone)
            else:
                self._reaper.reap(sandbox_id)
            self._blame_host(error, since)
            raise
        if journal.keeps("debug"):
            spent = ", ".join(f"{name} {format_duration(it)}" for name, it in stages.seconds.items())
            message = f"started on node {node} in slot {slot.index}: {spent}"
            journal.log("debug", "ready", message, sandbox_id=sandbox_id, template=image.template)
        return clone

    async def mount(self, clone: Clone, image: Image) -> None:
        """Make a blank clone a sandbox of `image`. A failure discards it."""
        assert image.root
        began, patience = time.monotonic(), self._site.config.timeouts.restore
        try:
            self._reaper.use(clone.id, image.key)
            clone.image, clone.prepared_at = image, float("-inf")
            self._check_folders(image)
            async with asyncio.timeout(patience):
                await self._backend.insert_layers(clone.machine, image.root)
                await clone.machine.link.mount(image.root.sizes(), image.root.folders)
                await self.refresh(clone)
        except BaseException as error:
            self.discard(clone)
            if isinstance(error, TimeoutError):
                raise SandboxLost(
                    f"a new sandbox did not mount its image within {format_duration(patience)}",
                    "on a slow host, raise timeouts.restore",
                ) from None
            self._blame_host(error, clone.since)
            raise
        clone.stages["mount"] = time.monotonic() - began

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
            self._blame_host(error, clone.since)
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
        self._reaper.adopt(process.name, image.key, slot)
        if image.blank:
            self._reaper.use(process.name, image.blank.key)
        return self._follow(image, slot, self._backend.attach(process), stages, time.monotonic())

    def saw_full_disk(self, clone: Clone) -> bool:
        return self._disk.was_full(clone.since)

    def lose_image(self, folder: Path, rewritten: bool) -> None:
        """End the sandboxes that damage to an image reaches. A microVM has its own links to the files."""
        self._losses[folder] += 1
        if rewritten or not self._backend.capabilities.snapshots:
            for clone in [clone for clone in self._live if folder in clone.image.folders]:
                self._lose(clone, _damaged(folder))

    async def raise_memory_limit(self, clone: Clone) -> None:
        """For a capture, whose files pass through the page cache on the VMM's account."""
        await self._set_memory_limit(clone, 2 * clone.image.recipe.memory)

    async def restore_memory_limit(self, clone: Clone) -> None:
        with suppress(HostError):  # then it keeps more room than it needs, which harms no result
            await self._set_memory_limit(clone, 0)

    def discard(self, clone: Clone, error: SandboxdError | None = None) -> None:
        """Returns at once. Calls that are under way in the sandbox raise `error`."""
        if not clone.discarded:
            clone.discarded, clone.on_death = True, None
            clone.machine.link.close(error)
            clone.machine.process.kill()
            clone.watch.close()
            self._live.remove(clone)
            self._reaper.reap(clone.id)

    def exit_reason(self, ending: Ending) -> SandboxdError:
        if ending.code in self._backend.capabilities.crash_codes or self._backend.crashed_itself(
            ending.console
        ):
            return _crashed()
        return SandboxLost(f"the sandbox {ending}", "run the rollout again in a new one")

    async def explain_silence(self, clone: Clone, error: SandboxLost) -> SandboxdError:
        """A guest that has halted itself leaves its VMM running."""
        if self._backend.crashed_itself(await clone.machine.process.console()):
            return _crashed()
        if isinstance(error, AgentSilent) and clone.watch.used and await clone.watch.runs_freely():
            return SandboxLost(f"{error.message}, though the host let the sandbox run", origin="sandbox")
        return error

    async def _set_memory_limit(self, clone: Clone, extra: int) -> None:
        # The write waits while the kernel reclaims memory. The lock keeps the slot from its next sandbox.
        async with clone.slot.wiring:
            if clone.slot.cgroup and not clone.discarded and self._backend.capabilities.snapshots:
                limit = _memory_limit(clone.image.recipe) + extra
                await to_its_end(clone.slot.cgroup.write, "memory.max", str(limit))

    def _check_folders(self, image: Image) -> None:
        for folder in image.folders & self._unusable:
            raise _damaged(folder)

    def _blame_host(self, error: BaseException, since: float) -> None:
        """No caller's code has run in a sandbox that has yet to be leased."""
        if isinstance(error, SandboxdError) and error.origin != "host":
            self._disk.check_since(since)
            if error.origin == "sandbox":
                raise SandboxLost(f"a new sandbox failed to start: {error.message}") from None

    async def _wake(self, clone: Clone, stages: Stages) -> None:
        link, recipe = clone.machine.link, clone.image.recipe
        await self.refresh(clone)
        stages.lap("handshake")
        if recipe.warmup and not self._backend.capabilities.snapshots:
            await run_step(link, recipe, "warmup", recipe.warmup)
        stages.lap("warm")
        clone.cold, clone.checked_at = bool(recipe.prefault), time.monotonic()

    def _follow(
        self, image: Image, slot: Slot, machine: Machine, stages: dict[str, float], since: float
    ) -> Clone:
        watch = self._observer.watch(slot, machine.process.pid, machine.vcpu_threads)
        clone = Clone(machine.process.name, image, slot, machine, watch, stages, since)
        self._live.add(clone)
        machine.process.ended.add_done_callback(lambda _: self._died(clone))
        return clone

    def _died(self, clone: Clone) -> None:
        if not clone.discarded:
            self._lose(clone, self.exit_reason(clone.machine.process.ended.result()))

    def _lose(self, clone: Clone, error: SandboxdError) -> None:
        if clone.on_death:
            clone.on_death(clone, error)
        self.discard(clone, error)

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


def _memory_limit(recipe: Recipe) -> int:
    return recipe.memory + recipe.memory // _PAGE_TABLE_SHARE + _VMM_MEMORY


def _damaged(folder: Path) -> SandboxLost:
    return SandboxLost(
        f"the sandbox's files in {folder} were damaged or deleted on the host",
        "run the rollout again in a new sandbox",
    )


def _crashed() -> SandboxCrashed:
    return SandboxCrashed("the sandbox's own code brought it down", "create a new one")
