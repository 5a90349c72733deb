"""Words how far an image's layers have got. The first word says what is being waited for."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from sandboxd.model.units import format_size
from sandboxd.templates.blobs import Blob

_REPORT_EVERY = 1.0
# How many seconds of waiting for one side a transfer keeps in mind.
_MEMORY = 0.5


class Transfer:
    """How far a blob has been read. It waits for its source and for its converter by turns, many a second."""

    def __init__(self, on_end: Callable[[], None]) -> None:
        self.done = 0
        self._on_end, self._ended = on_end, False
        self._for_source, self._since, self._source_lead = True, time.monotonic(), 0.0

    @property
    def fetching(self) -> bool:
        """Whether it has lately waited mostly for its source."""
        self.waits(for_source=self._for_source)
        return not self._ended and self._source_lead >= 0

    def waits(self, *, for_source: bool) -> None:
        now = time.monotonic()
        lead = self._source_lead + (now - self._since) * (1 if self._for_source else -1)
        self._source_lead = max(-_MEMORY, min(_MEMORY, lead))
        self._for_source, self._since = for_source, now

    def end(self) -> None:
        self._ended = True
        self._on_end()


@dataclass
class Report:
    blobs: Sequence[Blob]
    is_stored: Callable[[str], bool]
    #: By a blob's name, whichever image it is being read for.
    transfers: Mapping[str, Transfer]
    progress: Callable[[str], None]
    _said: str = ""
    _said_at: float = -_REPORT_EVERY

    def missing(self) -> list[Blob]:
        return [blob for blob in self.blobs if not self.is_stored(blob.name)]

    def update(self) -> None:
        if not (missing := self.missing()):
            return
        transfers = [self.transfers[blob.name] for blob in missing if blob.name in self.transfers]
        verb = "fetching" if not self._said or any(it.fetching for it in transfers) else "converting"
        done = format_size(sum(it.done for it in transfers))
        text = f"{verb} {len(missing)} of {len(self.blobs)} layers: {done}"
        if all(blob.size for blob in missing):
            text += f" of {format_size(sum(blob.size for blob in missing))}"
        due = (self._said.startswith("fetching") and verb == "converting") or (
            time.monotonic() - self._said_at > _REPORT_EVERY
        )
        if due and text != self._said:
            self._said, self._said_at = text, time.monotonic()
            self.progress(text)
