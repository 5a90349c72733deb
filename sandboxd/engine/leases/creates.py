"""The path of a create: template, admission, pool, lease."""

import asyncio
import hashlib
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, suppress
from dataclasses import dataclass
from functools import partial

import msgspec
from msgspec.structs import replace

from sandboxd.backends.base import Image, Site
from sandboxd.background import as_error
from sandboxd.engine.admission.ledger import Grant, Need
from sandboxd.engine.launches import check_sandbox_env
from sandboxd.engine.leases.lease import Lease
from sandboxd.engine.leases.table import Leases
from sandboxd.engine.networks import Networks
from sandboxd.engine.pool.clones import Clone, Clones
from sandboxd.engine.pool.pace import Pace
from sandboxd.engine.pool.pool import FAILURES_TO_GIVE_UP, Pool
from sandboxd.engine.records import Change, Leased
from sandboxd.engine.supply import Elsewhere, Supply, Wanted
from sandboxd.errors import Conflict, InvalidRequest, SandboxdError, SandboxNotFound
from sandboxd.model.reference import parse_reference
from sandboxd.model.sandbox import CreateRequest, SandboxInfo
from sandboxd.model.template import template_name
from sandboxd.trace.observer import Observer
from sandboxd.trace.stopwatch import Stopwatch

#: Begins the key of a saved sandbox's image, and the digest of a request for copies of one.
SAVED_KEY, COPY = "saved-", "copy-"


@dataclass(frozen=True)
class Captured:
    """What a saved sandbox passes on to its copies. `seconds` is how long it was stopped."""

    image: Image
    commands: list[Change]
    had_network: bool
    seconds: float
    disk_was_full: bool
    #: What each copy still needs once it has started.
    complete: Callable[[Clone], Awaitable[None]] | None = None


@dataclass(frozen=True)
class Origin:
    """A saved sandbox to start from. `start` is entered only once the host has room."""

    need: Need
    start: Callable[[], AbstractAsyncContextManager[Captured]]
    parent: str | None = None
    #: The paused sandbox whose id the new one takes.
    resumes: SandboxInfo | None = None


def _with_template_of_image(request: CreateRequest) -> CreateRequest:
    if request.image is None:
        name = template_name(request.template)
    elif request.template != "python":
        raise InvalidRequest("the create names an image beside a template or a checkpoint", "give one")
    else:
        name = str(parse_reference(request.image))
    return request if name == request.template else replace(request, template=name)


def digest_of(*asked: object) -> str:
    """Tells a resend from another use of its key. It is stored, so a request's parts keep their order."""
    return hashlib.sha256(msgspec.json.encode(asked, order="sorted")).hexdigest()


def key_is_taken(key: str | None) -> Conflict:
    return Conflict(f"idempotency key {key!r} belongs to a different request", "use a new key")


def _is_resend(earlier: Leased, digest: str) -> bool:
    # The first release's digest of a copy took in the state of its source, which may be gone.
    released_copy = earlier.image_key.startswith(SAVED_KEY) and not earlier.request_digest.startswith(COPY)
    return digest.startswith(COPY) if released_copy else digest == earlier.request_digest


@dataclass(eq=False)
class Creates:
    _site: Site
    _supply: Supply
    _pool: Pool
    _clones: Clones
    _networks: Networks
    _leases: Leases
    _observer: Observer
    _counters: Counter[str]

    def __post_init__(self) -> None:
        self._under_way: dict[str, asyncio.Event] = {}

    async def create(self, request: CreateRequest, count: int) -> list[Lease]:
        """From a template, all or none."""
        request = _with_template_of_image(request)
        if (key := request.idempotency_key) is None:
            return await self.make(request, count)
        asked = (request.template, None, request.labels, request.env, request.network, count)
        digest = digest_of(asked, request.size or None)
        return await self.once(key, digest, count, partial(self.make, request, count, None, digest))

    async def once(
        self, key: str | None, digest: str, count: int, make: Callable[[], Awaitable[list[Lease]]]
    ) -> list[Lease]:
        """A request with the key of an earlier one gets the earlier one's sandboxes, in place of `make`'s."""
        if key is None:
            return await make()
        while key in self._under_way:
            await self._under_way[key].wait()
        earlier = self._leases.made_with(key)
        if earlier and not _is_resend(earlier[0].terms, digest):
            raise key_is_taken(key)
        if any(lease.terms.partial for lease in earlier):  # the daemon died before it could answer
            for lease in earlier:
                self._leases.destroy(lease.id)
        elif len(earlier) == count:
            return earlier
        elif earlier:
            raise Conflict(f"some sandboxes of idempotency key {key!r} have ended", "use a new key")
        self._under_way[key] = asyncio.Event()
        try:
            return await make()
        finally:
            self._under_way.pop(key).set()

    async def make(
        self, request: CreateRequest, count: int, origin: Origin | None = None, digest: str = ""
    ) -> list[Lease]:
        """All or none, whatever the request's key has made before."""
        check_sandbox_env(request.env)
        config, waits = self._site.config, Stopwatch("admission" if origin else "template")
        timeout = config.timeouts.create if request.timeout is None else request.timeout
        try:
            self._networks.check(request.network)
            if origin:
                return await self._from_saved(request, count, digest, origin, timeout, waits)
            return await self._from_template(request, count, digest, timeout, waits)
        except Elsewhere:
            raise
        except Exception as failure:
            error = as_error(failure)
            self._counters["create_failures"] += 1
            self._observer.create_failed(request.template, request.labels, waits.read(), error)
            raise error from None

    async def _from_template(
        self, request: CreateRequest, count: int, digest: str, timeout: float, waits: Stopwatch
    ) -> list[Lease]:
        began, left = time.monotonic(), timeout
        while True:
            wanted = Wanted(request.template, request.size, count, left, request.idempotency_key)
            async with self._supply.room(wanted, waits) as (image, grants):
                losses = self._clones.losses(image)
                try:
                    return await self._fill(request, digest, image, grants, waits)
                except SandboxdError:
                    # An image that was damaged meanwhile is built again.
                    left = timeout - (time.monotonic() - began)
                    if self._clones.losses(image) == losses or left <= 0:
                        raise
            waits.switch("template")

    async def _from_saved(
        self,
        request: CreateRequest,
        count: int,
        digest: str,
        origin: Origin,
        timeout: float,
        waits: Stopwatch,
    ) -> list[Lease]:
        unused = await self._supply.admit(origin.need, count, timeout)
        waits.switch("capture" if origin.parent and not origin.resumes else "pool/saved")
        try:
            async with origin.start() as saved:
                grants, unused = unused, []
                return await self._fill(request, digest, saved.image, grants, waits, origin, saved)
        finally:
            for grant in unused:
                self._supply.release(grant)

    async def _restore_as(self, sandbox_id: str, image: Image, node: int) -> Clone:
        """With as many tries as the pool makes."""
        for _ in range(FAILURES_TO_GIVE_UP - 1):
            with suppress(SandboxdError, OSError):
                return await self._clones.make(image, node, Pace(awaited=True), sandbox_id)
        return await self._clones.make(image, node, Pace(awaited=True), sandbox_id)

    async def _fill(
        self,
        request: CreateRequest,
        digest: str,
        image: Image,
        grants: list[Grant],
        waits: Stopwatch,
        origin: Origin | None = None,
        saved: Captured | None = None,
    ) -> list[Lease]:
        claims: dict[int, tuple[Clone, bool]] = {}
        leases: list[Lease] = []
        resumes = origin.resumes if origin else None
        forks = bool(origin and origin.parent and not resumes)

        async def claim(index: int) -> None:
            node = grants[index].node
            if resumes:
                claims[index] = await self._restore_as(resumes.id, image.blank or image, node), False
                if image.blank:
                    await self._clones.mount(claims[index][0], image)
            else:
                claims[index] = await self._pool.claim(image, node)
            if saved and saved.complete:
                await saved.complete(claims[index][0])
            if request.network != "none" or (saved and saved.had_network):
                clone = claims[index][0]
                if len(claims) == len(grants):
                    waits.switch("network")
                await self._networks.connect(
                    clone.slot, clone.machine.link, request.network, lambda: clone.discarded, used=bool(saved)
                )

        try:
            # One member may die while another is being restored.
            while missing := [i for i in range(len(grants)) if i not in claims or claims[i][0].discarded]:
                waits.switch("pool/fork" if forks else "pool/saved" if saved else "pool")
                if len(missing) == 1:
                    await claim(missing[0])
                    continue
                try:
                    async with asyncio.TaskGroup() as group:
                        for index in missing:
                            group.create_task(claim(index))
                except ExceptionGroup as errors:
                    raise errors.exceptions[0] from None
            waited = waits.read()
            if saved and forks:
                # The rest of that wait was for the parent's earlier forks, and for the disk.
                waited["pool/fork"] += max(0.0, waited["capture"] - saved.seconds)
                waited["capture"] = saved.seconds
            open_lease = partial(
                self._leases.open,
                parent=origin.parent if origin else None,
                created_at=resumes.created_at if resumes else None,
                digest=digest,
                unfinished=bool(saved) or len(grants) > 1,
                disk_was_full=bool(saved and saved.disk_was_full),
            )
            for index, grant in enumerate(grants):
                leases.append(
                    open_lease(request, claims[index][0], grant, claims[index][1], waited, member=index)
                )
            for lease in leases if saved or len(leases) > 1 else ():
                lease.terms.partial = False
                lease.commands.recover(saved.commands if saved else ())
                lease.save()
        except BaseException:
            for grant in grants[len(leases) :]:
                self._supply.release(grant)
            for lease in leases:
                lease.end(SandboxNotFound("its create failed"), "destroyed")
            for clone, _ in claims.values():
                self._clones.discard(clone)
            raise
        return leases
