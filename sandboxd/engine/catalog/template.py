"""A template as the daemon holds it in memory."""

import asyncio
import copy
import math
import time
from contextlib import suppress
from dataclasses import dataclass, field

from sandboxd.backends.base import Image
from sandboxd.errors import HostError, HostOverloaded, SandboxdError, TemplateError
from sandboxd.model.template import Recipe, Source, State
from sandboxd.trace.stopwatch import Stopwatch

_FIRST_BACK_OFF = 10.0
LONGEST_BACK_OFF = 600.0
#: What a build's time goes to, by the first word of its step.
_PARTS = {"looking": "pull", "fetching": "pull", "converting": "convert", "waiting": "build/queue"}


@dataclass(eq=False)
class Template:
    """`image` is what serves. It stays the older recipe's while a newer one builds, or if that fails."""

    name: str
    source: Source
    recipe: Recipe
    image: Image | None = None
    is_draft: bool = False
    build: asyncio.Task[None] | None = None
    #: Its build is a prefetch that has not begun.
    queued: bool = False
    detail: str | None = None
    error: str | None = None
    cause: SandboxdError | None = None
    back_off: float = 0.0
    retry_at: float = 0.0
    _build_ended: tuple[asyncio.Task[None], asyncio.Event] | None = None
    #: What its builds spend their time on, for the creates that wait for them.
    stopwatch: Stopwatch = field(default_factory=lambda: Stopwatch("build"))

    @property
    def state(self) -> State:
        return "building" if self.build else "failed" if self.error else "ready" if self.image else "cold"

    @property
    def resident(self) -> bool:
        """Built when the daemon starts, always pooled, and never evicted."""
        recipe = self.image.recipe if self.image else self.recipe
        return self.source == "config" or bool(recipe.pool or recipe.reserve)

    async def wait_for_build(self, timeout: float) -> None:
        """Waiters share one callback. With one each, every time-out would search all the others'."""
        assert self.build
        if not self._build_ended or self._build_ended[0] is not self.build:
            ended = asyncio.Event()
            self._build_ended = self.build, ended
            self.build.add_done_callback(lambda _: ended.set())
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await self._build_ended[1].wait()
        await asyncio.sleep(0)  # a caller that loops must not spin on a build that has just ended

    def begin_step(self, step: str) -> None:
        self.detail = step
        part = _PARTS.get(step.partition(" ")[0], "build")
        # An upload is on this host already, so reading it waits for nothing but its conversion.
        local = self.recipe.rootfs or self.recipe.image_upload
        self.stopwatch.switch("convert" if part == "pull" and local else part)

    def fail(self, error: SandboxdError, *, for_good: bool) -> None:
        """A build that the host or the registry let down is tried again by the next create."""
        self.error, self.cause = str(error), copy.copy(error)  # without the traceback's frames
        self.back_off = min(2 * self.back_off or _FIRST_BACK_OFF, LONGEST_BACK_OFF)
        wait = math.inf if for_good else 0 if error.retryable and not self.image else self.back_off
        self.retry_at = time.monotonic() + wait

    def failure(self) -> SandboxdError:
        message = f"template {self.name!r} failed to build: {self.error}"
        if self.cause is None or not self.cause.retryable:
            return TemplateError(message)
        if isinstance(self.cause, TemplateError | HostError):
            return TemplateError(message, origin="host")
        return HostOverloaded(message)
