"""The one interface behind which the backends differ."""

import os
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from sandboxd.config import Config
from sandboxd.errors import HostError
from sandboxd.guestlink import GuestLink
from sandboxd.host.launcher.client import Launcher, Process
from sandboxd.host.slots import Slot, Slots
from sandboxd.model.template import Recipe


@dataclass(frozen=True)
class Capabilities:
    #: A template's warm-up lives on in its image. Without this, it runs in every sandbox, and
    #: `capture`, `thaw` and `balloon` are never called.
    snapshots: bool
    #: Each slot needs a network namespace with a tap.
    taps: bool
    #: Commands can run as other users than root.
    users: bool
    #: What this backend cannot hold a sandbox to on this host, a phrase each, for `status`.
    unenforced: tuple[str, ...]
    #: The exit statuses that only a sandbox's own code can bring about.
    crash_codes: tuple[int, ...] = ()


@dataclass
class Site:
    """What a backend works with. `config` follows reloads."""

    config: Config
    launcher: Launcher
    slots: Slots

    @property
    def jails(self) -> Path:
        return jails_folder(self.config)

    def require_agent(self) -> str:
        if not os.access(self.config.agent, os.X_OK):
            fix = "reinstall sandboxd, or set `agent` to its path; in a checkout, `make agent` builds one"
            raise HostError(f"there is no guest agent at {self.config.agent}", fix)
        return str(self.config.agent)


def jails_folder(config: Config) -> Path:
    """Where every sandbox's own files go. The launcher deletes it when it stops."""
    return config.store / "jails"


@dataclass(frozen=True)
class Image:
    """A built template: a folder that only its backend reads, and that never changes once published."""

    template: str
    key: str
    path: Path
    recipe: Recipe
    #: Saved from a running sandbox, by `Backend.capture`.
    captured: bool = False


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
    """One template's build. `root` holds its unpacked files, which the backend may move or change."""

    image: Image
    root: Path
    slot: Slot
    #: Names the process and the files of a machine that the build starts.
    sandbox_id: str
    #: Runs the recipe's warm-up in a booted guest.
    warm_up: Callable[[GuestLink], Awaitable[None]]
    progress: Callable[[str], None]
    #: Runs the recipe's set-up steps, if it has any, in a guest that writes to the root files themselves.
    set_up: Callable[[GuestLink], Awaitable[None]] | None = None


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
        """Fill the empty folder `build.image.path`, which is renamed afterwards.

        Returns the bytes that it will grow by for each NUMA node that uses it.
        """

    async def launch(self, image: Image, slot: Slot, sandbox_id: str, stages: Stages) -> Machine:
        """Start a clean sandbox, with a lap for `spawn` and, where it applies, `load`."""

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

    async def capture(self, machine: Machine, image: Image, slot: Slot, folder: Path) -> None:
        """Stop a sandbox that came from `image`, and fill `folder` with an image of it. `thaw` follows."""

    async def thaw(self, process: Process) -> None:
        """Let a sandbox run on, with its balloon empty. Safe to repeat."""

    async def balloon(self, process: Process, size: int) -> None:
        """Ask the guest to hand this much memory to the host."""

    def traits(self) -> dict[str, str]:
        """What a host must have in common with this one to load what `capture` saved."""
