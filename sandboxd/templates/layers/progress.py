"""Words how far an image's layers have got. The first word says what is being waited for."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from sandboxd.model.units import format_size
from sandboxd.templates.blobs import Blob

_NEW_SIZES_EVERY = 0.5


@dataclass
class Transfer:
    """How far a blob has been read. `on_end` is called once it all has."""

    on_end: Callable[[], None]
    done: int = 0
    awaits_source: bool = False


@dataclass
class Report:
    blobs: Sequence[Blob]
    is_stored: Callable[[str], bool]
    #: By a blob's name, whichever image it is being read for.
    transfers: Mapping[str, Transfer]
    progress: Callable[[str], None]
    _said: str = ""
    _said_at: float = 0

    def missing(self) -> list[Blob]:
        return [blob for blob in self.blobs if not self.is_stored(blob.name)]

    def update(self) -> None:
        if not (missing := self.missing()):
            return
        transfers = [self.transfers[blob.name] for blob in missing if blob.name in self.transfers]
        verb = "fetching" if not self._said or any(it.awaits_source for it in transfers) else "converting"
        done = format_size(sum(it.done for it in transfers))
        text = f"{verb} {len(missing)} of {len(self.blobs)} layers: {done}"
        if all(blob.size for blob in missing):
            text += f" of {format_size(sum(blob.size for blob in missing))}"
        due = not self._said.startswith(verb) or time.monotonic() - self._said_at > _NEW_SIZES_EVERY
        if due and text != self._said:
            self._said, self._said_at = text, time.monotonic()
            self.progress(text)
