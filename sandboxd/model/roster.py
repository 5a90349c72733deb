"""A daemon's processes, and which of them owns a sandbox. The main process is number 0."""

from dataclasses import dataclass, field
from pathlib import Path

from sandboxd.model.ids import tag_of, worker_of

MAIN = 0


@dataclass(frozen=True)
class Roster:
    """Its processes stay the same while the main one lives. The default is a daemon of one process."""

    me: int = MAIN
    #: Those that are dealt connections, and so make the new sandboxes.
    active: tuple[int, ...] = (MAIN,)
    #: All but the main process. One that is not active only serves the leases that it had.
    workers: tuple[int, ...] = ()
    #: The owners of sandboxes from another daemon, whose ids may name another process or none.
    inherited: dict[str, int] = field(default_factory=dict)
    #: The host's, in a fleet.
    tag: str | None = None

    @property
    def share(self) -> float:
        """Each process's part of what is divided rather than counted, such as a pool."""
        return 1 / len(self.active)

    def owner(self, sandbox_id: str) -> int:
        """The main process answers for another host's sandbox, and for an id that means nothing."""
        if (number := self.inherited.get(sandbox_id)) is not None:
            return number
        number = worker_of(sandbox_id)
        return number if number in self.workers and tag_of(sandbox_id) in (None, self.tag) else MAIN

    def is_mine(self, sandbox_id: str) -> bool:
        return self.owner(sandbox_id) == self.me

    def own(self, folder: Path) -> Path:
        """This process's part of a folder."""
        return folder if self.me == MAIN else folder / f".worker{self.me}"
