"""A layer as its source offers it, whether that is a registry, an upload or a set-up step."""

from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Blob:
    name: str
    """`sha256:<hex>` of the bytes as read, which the reader verifies, or any other stable name."""
    read: Callable[[], AsyncIterator[bytes]]
    """A tar: plain, gzip, zstd, xz or bzip2. Called only if the store lacks the layer."""
    diff_id: str = ""
    """What the image claims for the plain tar: checked on conversion, never trusted for a look-up."""
    size: int = 0
    """For progress, where known."""
    confirm: Callable[[], Awaitable[None]] | None = None
    """Awaited in place of `read` when the store has the layer: proves that this source has it too."""
    made_for: str = ""
    """The template whose set-up step gave it. Removing that template makes the step run again."""
