"""What a process's leases need from the whole host: images, room, and turns to run."""

from contextlib import AbstractAsyncContextManager
from typing import NamedTuple, Protocol

from sandboxd.backends.base import Image
from sandboxd.config.languages import Language
from sandboxd.engine.admission.ledger import Grant, Need
from sandboxd.model.program import Source
from sandboxd.model.sandbox import Size
from sandboxd.model.template import Recipe
from sandboxd.trace.stopwatch import Stopwatch


class Wanted(NamedTuple):
    """A create from a template."""

    template: str
    size: Size
    sandboxes: int
    timeout: float
    key: str | None


Room = tuple[Image, list[Grant]]


class Elsewhere(Exception):
    """Another of the daemon's processes has the create's idempotency key."""

    def __init__(self, number: int) -> None:
        self.number = number


class Supply(Protocol):
    """The main process has it at hand, and a worker asks the main process."""

    def room(self, wanted: Wanted, waits: Stopwatch) -> AbstractAsyncContextManager[Room]:
        """The image stays in the cache until the block ends. Each grant stays until it is released."""

    async def admit(self, need: Need, count: int, timeout: float) -> list[Grant]: ...
    def enter(self, grant: Grant) -> None:
        """For a sandbox that is running already."""

    def release(self, grant: Grant) -> None: ...
    def discount(self, node: int, unused: int) -> None:
        """The memory that this process's idle sandboxes on a NUMA node have, and do not use."""

    def set_short(self, nodes: frozenset[int]) -> None:
        """These NUMA nodes are short of memory, and must admit nothing."""

    def leased_on(self, node: int) -> int: ...
    async def image(self, template: str, size: Size, waits: Stopwatch) -> Image: ...
    def blank(self, sized: Recipe) -> AbstractAsyncContextManager[Image]: ...
    def choose(self, source: Source) -> tuple[Language, int | None]:
        """A program's language, and its sandbox's memory. Raises for a source that can never run."""

    def turn(self, key: str, arrived: float, timeout: float) -> AbstractAsyncContextManager[None]: ...
