"""The path of a create: template, admission, pool, lease."""

import asyncio
import hashlib
import time
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from functools import partial

import msgspec
from msgspec.structs import replace

from sandboxd.backends.base import Image, Site
from sandboxd.background import as_error
from sandboxd.engine.admission.ledger import Grant, Need
from sandboxd.engine.admission.queue import Admission
from sandboxd.engine.catalog.catalog import Catalog
from sandboxd.engine.launches import check_sandbox_env
from sandboxd.engine.leases.lease import Lease
from sandboxd.engine.leases.table import Leases
from sandboxd.engine.networks import Networks
from sandboxd.engine.pool.clones import Clone, Clones
from sandboxd.engine.pool.pace import Pace
from sandboxd.engine.pool.pool import Pool
from sandboxd.engine.records import Change
from sandboxd.errors import Conflict, InvalidRequest, SandboxNotFound
from sandboxd.model.reference import parse_reference
from sandboxd.model.sandbox import CreateRequest, SandboxInfo
from sandboxd.model.template import template_name
from sandboxd.trace.observer import Observer


@dataclass(frozen=True)
class Captured:
    """What a saved sandbox passes on to its copies. `seconds` is how long it stood still."""

    image: Image
    commands: list[Change]
    had_network: bool
    seconds: float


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
    elif request.checkpoint or request.template != "python":
        raise InvalidRequest("the create names an image beside a template or a checkpoint", "give one")
    else:
        name = str(parse_reference(request.image))
    return request if name == request.template else replace(request, template=name)


def _digest(request: CreateRequest, count: int, origin: Origin | None) -> str:
    if request.idempotency_key is None:
        return ""
    asked = (request.template, request.checkpoint, request.labels, request.env, request.network, count)
    return hashlib.sha256(msgspec.json.encode((asked, origin and origin.parent), order="sorted")).hexdigest()


@dataclass(eq=False)
class Creates:
    _site: Site
    _catalog: Catalog
    _admission: Admission
    _pool: Pool
    _clones: Clones
    _networks: Networks
    _leases: Leases
    _observer: Observer
    _counters: Counter[str]

    def __post_init__(self) -> None:
        self._under_way: dict[str, asyncio.Event] = {}

    async def create(self, request: CreateRequest, count: int, origin: Origin | None = None) -> list[Lease]:
        """All or none. A request with the key of an earlier one gets the earlier one's sandboxes."""
        request = _with_template_of_image(request)
        check_sandbox_env(request.env)
        if (key := request.idempotency_key) is None:
            return await self._create(request, count, origin)
        while key in self._under_way:
            await self._under_way[key].wait()
        earlier = self._leases.made_with(key)
        if earlier and earlier[0].terms.request_digest != _digest(request, count, origin):
            raise Conflict(f"idempotency key {key!r} belongs to a different request", "use a new key")
        if len(earlier) == count:
            return earlier
        if not all(lease.terms.partial for lease in earlier):
            raise Conflict(f"some sandboxes of idempotency key {key!r} have ended", "use a new key")
        for lease in earlier:  # what is left of a group that the caller never got
            self._leases.destroy(lease.id)
        self._under_way[key] = asyncio.Event()
        try:
            return await self._create(request, count, origin)
        finally:
            self._under_way.pop(key).set()

    async def _create(self, request: CreateRequest, count: int, origin: Origin | None) -> list[Lease]:
        config, began = self._site.config, time.monotonic()
        timeout = config.timeouts.create if request.timeout is None else request.timeout
        try:
            self._networks.check(request.network)
            if origin:
                return await self._continue(request, count, origin, timeout)
            with self._catalog.holding(request.template):
                image = await self._catalog.image(request.template, timeout)
                left = max(0.0, timeout - (time.monotonic() - began))
                need = Need.of(image.template, image.recipe)
                grants = await self._admission.admit(need, count, left, config.limits.queue)
                return await self._fill(request, self._newest(image, need), grants, time.monotonic() - began)
        except Exception as failure:
            error = as_error(failure)
            self._counters["create_failures"] += 1
            self._observer.create_failed(request.template, request.labels, time.monotonic() - began, error)
            raise error from None

    async def _continue(
        self, request: CreateRequest, count: int, origin: Origin, timeout: float
    ) -> list[Lease]:
        began = time.monotonic()
        unused = await self._admission.admit(origin.need, count, timeout, self._site.config.limits.queue)
        queued = time.monotonic() - began
        try:
            async with origin.start() as saved:
                grants, unused = unused, []
                return await self._fill(request, saved.image, grants, queued, origin, saved)
        finally:
            for grant in unused:
                self._admission.release(grant)

    def _newest(self, image: Image, need: Need) -> Image:
        """The template may have been rebuilt while the caller stood in line."""
        template = self._catalog.templates.get(image.template)
        newest = template.image if template else None
        return newest if newest and Need.of(newest.template, newest.recipe) == need else image

    async def _fill(
        self,
        request: CreateRequest,
        image: Image,
        grants: list[Grant],
        queued: float,
        origin: Origin | None = None,
        saved: Captured | None = None,
    ) -> list[Lease]:
        admitted = time.monotonic()
        claims: dict[int, tuple[Clone, bool]] = {}
        leases: list[Lease] = []
        resumes = origin.resumes if origin else None

        async def claim(index: int) -> None:
            node = grants[index].node
            if resumes:
                clone = await self._clones.make(image, node, Pace(awaited=True), resumes.id)
                claims[index] = clone, False
            else:
                claims[index] = await self._pool.claim(image, node)
            if request.network != "none" or (saved and saved.had_network):
                clone = claims[index][0]
                await self._networks.connect(
                    clone.slot, clone.machine.link, request.network, lambda: clone.discarded, used=bool(saved)
                )

        try:
            # One member may die while another is being restored.
            while missing := [i for i in range(len(grants)) if i not in claims or claims[i][0].discarded]:
                if len(missing) == 1:
                    await claim(missing[0])
                    continue
                try:
                    async with asyncio.TaskGroup() as group:
                        for index in missing:
                            group.create_task(claim(index))
                except ExceptionGroup as errors:
                    raise errors.exceptions[0] from None
            waits = {"admission": queued, "pool": time.monotonic() - admitted}
            if saved and origin and origin.parent and not resumes:
                waits["capture"] = saved.seconds
            open_lease = partial(
                self._leases.open,
                parent=origin.parent if origin else None,
                created_at=resumes.created_at if resumes else None,
                digest=_digest(request, len(grants), origin),
                in_group=len(grants) > 1,
            )
            for index, grant in enumerate(grants):
                leases.append(open_lease(request, claims[index][0], grant, claims[index][1], waits))
            for lease in leases if saved or len(leases) > 1 else ():
                lease.terms.partial = False
                lease.commands.recover(saved.commands if saved else ())
                lease.save()
        except BaseException:
            for grant in grants[len(leases) :]:
                self._admission.release(grant)
            for lease in leases:
                lease.end(SandboxNotFound("its create failed"), "destroyed")
            for clone, _ in claims.values():
                self._clones.discard(clone)
            raise
        return leases
