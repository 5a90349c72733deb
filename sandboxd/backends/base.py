"""The one interface behind which the backends differ."""

import os
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Literal, Protocol

from sandboxd.config import Config
from sandboxd.errors import HostError
from sandboxd.guestlink import GuestLink
from sandboxd.host.launcher.client import Launcher, Process
from sandboxd.host.slots import Slot, Slots
from sandboxd.model.roster import Roster
from sandboxd.model.template import Recipe


@dataclass(frozen=True)
class Capabilities:
    #: A template's warm-up lives on in its image. Without this, it runs in every sandbox, and
    #: `build`, `insert_layers`, `balloon` and the methods about captures are never called.
    snapshots: bool
    #: Each slot needs a network namespace with a tap.
    taps: bool
    #: Commands can run as other users than root.
    users: bool
    #: What this backend cannot hold a sandbox to on this host, a phrase each, for `status`.
    unenforced: tuple[str, ...]
    #: The exit statuses that only a sandbox's own code can bring about.
    crash_codes: tuple[int, ...] = ()
    #: The form in which it mounts layers, and the host's id for their root where that is shifted.
    layers: Literal["erofs", "folder"] = "erofs"
    first_id: int | None = None


@dataclass
class Site:
    """What a backend works with. `config` follows reloads."""

    config: Config
    launcher: Launcher
    slots: Slots
    roster: Roster = field(default_factory=Roster)

    @cached_property
    def jails(self) -> Path:
        return self.roster.own(jails_folder(self.config))

    def require_agent(self) -> str:
        if not os.access(self.config.agent, os.X_OK):
            fix = "reinstall sandboxd, or set `agent` to its path; in a checkout, `make agent` builds one"
            raise HostError(f"there is no guest agent at {self.config.agent}", fix)
        return str(self.config.agent)


def jails_folder(config: Config) -> Path:
    """Where every sandbox's own files go. The launcher deletes it when it stops."""
    return config.store / "jails"


@dataclass(frozen=True)
class Root:
    """An image's files: its `layers`, the lowest first, and `folders` that each sandbox makes on top."""

    layers: tuple[Path, ...]
    folders: tuple[str, ...] = ()

    def sizes(self) -> list[int]:
        return [layer.stat().st_size for layer in self.layers]


@dataclass(frozen=True)
class Image:
    """What a sandbox starts from. `path` is a folder of the store, which never changes once published."""

    template: str
    key: str
    path: Path
    recipe: Recipe
    #: None where `path` has the drives too, as a blank's and a saved sandbox's do.
    root: Root | None = None
    #: On a backend with snapshots, `path` has none, so a sandbox is a clone of `blank` that is given `root`.
    needs_blank: bool = False
    blank: "Image | None" = None
    #: Saved from a running sandbox, by `Backend.capture`.
    captured: bool = False
    #: Its pool is not the one of its template, which has another size or image.
    pooled_apart: bool = False

    @cached_property
    def keys(self) -> tuple[str, ...]:
        """What the cache must keep for it. The cache keeps their layers."""
        return (self.key, self.blank.key) if self.blank else (self.key,)

    @cached_property
    def folders(self) -> frozenset[Path]:
        """Damage to any of these reaches its sandboxes."""
        layers = (layer.parent for layer in self.root.layers) if self.root else ()
        return frozenset((self.path, *layers, *(self.blank.folders if self.blank else ())))

    @cached_property
    def pool(self) -> str:
        """The name of the pool that its sandboxes come from."""
        if self.blank:
            return self.blank.pool
        size = self.recipe.vcpus, self.recipe.memory, self.recipe.disk
        return f"{self.template} {self.key} {size}" if self.pooled_apart else self.template


@dataclass
class Machine:
    """A started sandbox. Its agent may not be answering yet.

    `vcpu_threads` are host thread ids in vCPU order; there are none where guest code runs as host processes.
    """

    process: Process
    link: GuestLink
    vcpu_threads: tuple[int, ...] = ()


@dataclass
class Stages:
    """A stopwatch whose laps have names."""

    seconds: dict[str, float] = field(default_factory=dict)
    _last: float = field(default_factory=time.monotonic)

    def lap(self, name: str, at: float | None = None) -> None:
        now = at or time.monotonic()
        self.seconds[name] = now - self._last
        self._last = now


@dataclass(frozen=True)
class Build:
    """A guest to boot and take the snapshot of."""

    image: Image
    slot: Slot
    #: Names the process and the files of the machine that the build starts.
    sandbox_id: str
    #: Brings the booted guest to where its clones are to start.
    warm_up: Callable[[GuestLink], Awaitable[None]]
    progress: Callable[[str], None]


class Capture(Protocol):
    """The two steps of saving a sandbox. `Backend.thaw` follows, whether they succeed or not."""

    async def prepare(self) -> None:
        """What can be done while it runs."""

    async def take(self) -> None:
        """Stop it, and do the rest."""


class Backend(Protocol):
    """A sandbox's process bears its id as its name in the launcher.

    After `build` or `launch`, whether they succeed or not, the caller stops that process and calls `clean`.
    It also bounds both with a time-out, and closes the machine's link when the process ends.
    """

    name: str
    version: str
    capabilities: Capabilities

    async def fingerprint(self) -> str:
        """Everything besides the recipe that an image depends on. A new value means a rebuild."""

    async def build(self, build: Build) -> int:
        """Put a snapshot in the folder `build.image.path`, which is renamed afterwards.

        Returns the bytes that it will grow by for each NUMA node that uses it.
        """

    def starts_quickly(self, image: Image, node: int) -> bool:
        """Whether a launch is a restore and no more. It may first have to copy a disk or a memory file."""

    async def launch(self, image: Image, slot: Slot, sandbox_id: str, stages: Stages) -> Machine:
        """Start a clean sandbox, with a lap for `spawn` and, where it applies, `load`."""

    async def insert_layers(self, machine: Machine, root: Root) -> None:
        """Put layers in a blank clone's drives, in place of the placeholders. Its agent mounts them."""

    def attach(self, process: Process) -> Machine:
        """Take over a sandbox that an earlier daemon launched."""

    def changes(self, machine: Machine) -> AsyncGenerator[bytes, None]:
        """What the sandbox has changed in its files, as an OCI layer. It raises rather than end short."""

    async def clean(self, sandbox_id: str) -> None:
        """Delete whatever a sandbox left, now that its process is gone. Safe to repeat."""

    def close(self) -> None:
        """End its own helpers. The sandboxes run on."""

    def leftovers(self) -> list[str]:
        """The ids of all sandboxes of which `clean` would find something, in use or not. Blocks."""

    def forget(self, image: Path) -> None:
        """Drop what is remembered of an image that is about to be deleted."""

    def crashed_itself(self, console: str) -> bool:
        """Whether the console proves that the guest's own code brought it down."""

    def capture(self, machine: Machine, slot: Slot, folder: Path) -> Capture:
        """To fill `folder` with an image of a sandbox."""

    async def saved_by(self, folder: Path) -> str:
        """The version of the VMM that `capture` left in `folder`."""

    def lend_vmm(self, folder: Path) -> None:
        """Give a capture that came from another host this one's VMM, which it keeps through upgrades."""

    def link_layers(self, machine: Machine, folder: Path) -> None:
        """Put a sandbox's layers in `folder`, under the names of their drives. Blocks."""

    async def thaw(self, process: Process) -> None:
        """Let a sandbox run on, with its balloon empty. Safe to repeat."""

    async def balloon(self, process: Process, size: int) -> None:
        """Ask the guest to hand this much memory to the host."""

    def traits(self) -> dict[str, str]:
        """What a host must have in common with this one to load what `capture` saved."""
