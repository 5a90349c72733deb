"""Notice that an image's files have been deleted or written to, before a command takes the blame.

An image is compared with its stamps at its first use, and the kernel reports changes from then on. That
report is queued before a command can fail of the change, so the event loop has it before the result.
"""

import asyncio
import errno
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from sandboxd.background import Background, Listeners, to_its_end
from sandboxd.host import inotify, journal
from sandboxd.host.stamps import Stamp, first_damaged, stamp

_IN_A_FOLDER = inotify.MODIFY | inotify.DELETE | inotify.MOVED_FROM | inotify.MOVED_TO
_CHANGES = _IN_A_FOLDER | inotify.DELETE_SELF | inotify.MOVE_SELF
# A backend adds a file to an image under this suffix, and then renames it.
_PARTIAL = ".partial"
# What describes an image is read once, and no sandbox depends on it.
_DESCRIPTIONS = ("note.json", "saved.json")


@dataclass(eq=False)
class _Image:
    folder: Path
    stamps: Mapping[str, Stamp]
    watches: set[int] = field(default_factory=set)
    scan: asyncio.Task[None] | None = None
    unwatched: bool = False


class ImageWatch:
    def __init__(self) -> None:
        #: Told an image's folder, and whether a file was written to, which its hard links suffer too.
        self.damaged: Listeners[[Path, bool]] = Listeners()
        self._images: dict[Path, _Image] = {}
        #: Each folder that has been found damaged, until it is forgotten or checked again.
        self.unusable: set[Path] = set()
        #: Images share a watch where they share a file.
        self._by_watch: dict[int, set[_Image]] = {}
        #: The cookies of a backend's renames whose second half is yet to be read.
        self._own_moves: set[int] = set()
        self._scans = Background()
        self._inotify = inotify.Inotify()
        asyncio.get_running_loop().add_reader(self._inotify.descriptor, self._read_events)

    @property
    def watches(self) -> int:
        return len(self._by_watch)

    def is_watched(self, folder: Path) -> bool:
        return (image := self._images.get(folder)) is not None and not image.scan

    async def is_intact(self, folder: Path, stamps: Mapping[str, Stamp]) -> bool:
        """An intact image is watched until it is damaged or forgotten."""
        if (image := self._images.get(folder)) is None:
            self.unusable.discard(folder)
            image = self._images[folder] = _Image(folder, stamps)
            image.scan = self._scans.start(self._scan(image))
        if image.scan:
            await asyncio.shield(image.scan)
        return self._images.get(folder) is image

    def forget(self, folder: Path) -> None:
        self.unusable.discard(folder)
        if (image := self._images.pop(folder, None)) and not image.scan:
            self._unwatch(image)

    async def close(self) -> None:
        asyncio.get_running_loop().remove_reader(self._inotify.descriptor)
        await self._scans.cancel()
        self._inotify.close()

    async def _scan(self, image: _Image) -> None:
        try:
            found = await to_its_end(stamp, image.folder, lambda path: self._watch(image, path))
            if name := first_damaged(image.stamps, found) if found else "the folder":
                self._report(image, name, rewritten=name in found)
            elif image.unwatched:
                text = f"changes to {image.folder} may go unseen: raise fs.inotify.max_user_watches"
                journal.log("warning", "image_unwatched", text)
        except OSError:
            self.forget(image.folder)
            raise
        finally:
            image.scan = None
            if self._images.get(image.folder) is not image:
                self._unwatch(image)

    def _watch(self, image: _Image, path: str) -> None:
        """Also called on a worker thread, while `image.scan` is set."""
        if path.endswith((*_DESCRIPTIONS, _PARTIAL)):
            return
        try:
            watch = self._inotify.add(path, _CHANGES if path == str(image.folder) else _IN_A_FOLDER)
        except OSError as error:
            image.unwatched |= error.errno == errno.ENOSPC
            return
        image.watches.add(watch)
        self._by_watch.setdefault(watch, set()).add(image)

    def _unwatch(self, image: _Image) -> None:
        while image.watches:
            sharers = self._by_watch[watch := image.watches.pop()]
            sharers.remove(image)
            if not sharers:
                del self._by_watch[watch]
                self._inotify.remove(watch)

    def _read_events(self) -> None:
        for event in self._inotify.events():
            if event.mask & inotify.OVERFLOW:
                for image in self._images.values():
                    image.scan = image.scan or self._scans.start(self._scan(image))
            elif event.name.endswith(_PARTIAL):
                if event.mask & inotify.MOVED_FROM:
                    self._own_moves.add(event.cookie)
            elif event.mask & _CHANGES:
                for image in list(self._by_watch.get(event.watch, ())):
                    self._judge(image, event)
                self._own_moves.discard(event.cookie)

    def _judge(self, image: _Image, event: inotify.Event) -> None:
        if event.cookie in self._own_moves:
            self._watch(image, f"{image.folder}/{event.name}")
        elif event.name not in _DESCRIPTIONS:
            self._report(image, event.name or "a file", rewritten=bool(event.mask & inotify.MODIFY))

    def _report(self, image: _Image, name: str, *, rewritten: bool) -> None:
        if self._images.get(image.folder) is image:
            how = "written to" if rewritten else "deleted or replaced"
            journal.log("error", "image_damaged", f"{image.folder} is damaged: {name} was {how}")
            self.forget(image.folder)
            self.unusable.add(image.folder)
            self.damaged.notify(image.folder, rewritten)
