"""Who holds each sandbox id and slot, from before its first file is made until its last is deleted."""

import asyncio
from collections import Counter
from dataclasses import dataclass

from sandboxd.backends.base import Backend, Site
from sandboxd.background import Background, Listeners, as_error
from sandboxd.errors import SandboxdError
from sandboxd.host import journal
from sandboxd.host.cgroups import Limits
from sandboxd.host.slots import Slot


@dataclass
class _Hold:
    slot: Slot
    image_keys: list[str]


class Reaper:
    """A process or a jail whose id is not in hand here is a leftover."""

    def __init__(self, site: Site, backend: Backend) -> None:
        #: How many sandboxes stand on each image.
        self.image_users: Counter[str] = Counter()
        self.image_unused: Listeners[[]] = Listeners()
        #: Told an image's key, and whether it has just got its first user or lost its last.
        self.use_changed: Listeners[[str, bool]] = Listeners()
        self._site, self._backend = site, backend
        self._in_hand: set[str] = set()
        #: One that is not in hand could not be cleaned. Its slot stays out of use until it has been.
        self._holds: dict[str, _Hold] = {}
        self._reaping: dict[str, asyncio.Task[SandboxdError | None]] = {}
        self._work = Background()

    async def hold(self, sandbox_id: str, image_key: str, node: int, limits: Limits) -> Slot:
        """A slot for a sandbox that is about to start. `reap` must follow."""
        # A resumed sandbox has its old id.
        while (reaping := self._reaping.get(sandbox_id)) or self._is_stuck(sandbox_id):
            await (asyncio.wait([reaping]) if reaping else self.clear(sandbox_id))
        self._in_hand.add(sandbox_id)
        try:
            slot = await self._site.slots.acquire(node, limits)
        except BaseException:
            self._in_hand.remove(sandbox_id)
            raise
        self.adopt(sandbox_id, image_key, slot)
        return slot

    def adopt(self, sandbox_id: str, image_key: str, slot: Slot) -> None:
        self._in_hand.add(sandbox_id)
        self._holds[sandbox_id] = _Hold(slot, [])
        self.use(sandbox_id, image_key)

    def use(self, sandbox_id: str, image_key: str) -> None:
        """The sandbox stands on this image too, until it is reaped."""
        self._holds[sandbox_id].image_keys.append(image_key)
        self.count_user(image_key, 1)

    def count_user(self, image_key: str, change: int) -> None:
        """A worker counts as one user of each image that its sandboxes stand on."""
        self.image_users[image_key] += change
        if not (users := self.image_users[image_key]):
            del self.image_users[image_key]
            self.use_changed.notify(image_key, False)
            self.image_unused.notify()
        elif users == change:
            self.use_changed.notify(image_key, True)

    def reap(self, sandbox_id: str) -> asyncio.Task[SandboxdError | None]:
        """Stop its process, delete its files and free its slot. The task gives what went wrong."""
        if sandbox_id not in self._reaping:
            self._in_hand.add(sandbox_id)
            self._reaping[sandbox_id] = self._work.start(self._reap(sandbox_id))
        return self._reaping[sandbox_id]

    async def leftovers(self) -> set[str]:
        # A listing takes time, in which a sandbox may come and go. One that is there after that has stayed.
        if stray := set(await asyncio.to_thread(self._backend.leftovers)) - self._in_hand:
            stray &= set(await asyncio.to_thread(self._backend.leftovers))
        stray.update(name for name in self._site.launcher.children if name.startswith("sb-"))
        return stray.union(self._holds) - self._in_hand

    async def clear(self, sandbox_id: str) -> None:
        """Reap a leftover, unless a resume has taken its id meanwhile."""
        if sandbox_id not in self._in_hand and (error := await asyncio.shield(self.reap(sandbox_id))):
            raise error

    async def close(self) -> None:
        await self._work.finish()

    def _is_stuck(self, sandbox_id: str) -> bool:
        return sandbox_id in self._holds and sandbox_id not in self._in_hand

    async def _reap(self, sandbox_id: str) -> SandboxdError | None:
        try:
            await self._site.launcher.stop(sandbox_id)
            await self._backend.clean(sandbox_id)
            if hold := self._holds.get(sandbox_id):
                async with hold.slot.wiring:
                    if hold.slot.leave_proxy:
                        await hold.slot.leave_proxy()
                    self._site.slots.release(hold.slot)
        except Exception as failure:
            error = as_error(failure)
            journal.log("debug", "not_reaped", f"left to the audit: {error}", sandbox_id=sandbox_id)
            return error
        finally:
            self._in_hand.remove(sandbox_id)
            del self._reaping[sandbox_id]
        if hold:
            del self._holds[sandbox_id]
            for key in hold.image_keys:
                self.count_user(key, -1)
        return None
