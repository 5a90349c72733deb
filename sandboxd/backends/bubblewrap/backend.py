"""The bubblewrap backend."""

import asyncio
import os
import re
import signal
import subprocess
from collections.abc import AsyncGenerator
from contextlib import aclosing
from pathlib import Path

from sandboxd.backends.base import Build, Capabilities, Capture, Image, Machine, Root, Site, Stages
from sandboxd.backends.bubblewrap.command import SOCKET_NAME, bubblewrap_command
from sandboxd.backends.bubblewrap.ids import choose_first_id
from sandboxd.backends.bubblewrap.init import Init
from sandboxd.backends.bubblewrap.markers import hiding_folders
from sandboxd.backends.bubblewrap.strays import Strays
from sandboxd.errors import HostError, InvalidRequest
from sandboxd.guestlink import GuestLink, read_changes
from sandboxd.host.files import names_in, remove_tree
from sandboxd.host.launcher.client import Process
from sandboxd.host.programs import find_program
from sandboxd.host.slots import Slot

#: Raise it when an image's files change.
_IMAGE_FORMAT = 3


class BubblewrapBackend:
    name = "bubblewrap"

    def __init__(self, site: Site) -> None:
        self._site = site
        self._bwrap = find_program("bwrap", "install bubblewrap")
        site.require_agent()
        self._first_id = choose_first_id(site.config.host.first_uid)
        self._jails = site.jails / self.name
        self._inits: dict[str, Init] = {}
        self._strays = Strays(self._jails)
        self.version = _version(self._bwrap)
        self.capabilities = Capabilities(
            snapshots=False,
            taps=False,
            users=self._first_id is not None,
            unenforced=_unenforced(cgroups=site.launcher.cgroup is not None),
            crash_codes=tuple(128 + it for it in (signal.SIGSEGV, signal.SIGILL, signal.SIGTRAP)),
            layers="folder",
            first_id=self._first_id,
        )

    async def fingerprint(self) -> str:
        return repr((self.name, _IMAGE_FORMAT, self._first_id, os.geteuid()))

    async def build(self, build: Build) -> int:
        raise InvalidRequest("bubblewrap cannot save a sandbox")

    async def insert_layers(self, machine: Machine, root: Root) -> None:
        raise InvalidRequest("bubblewrap has no blank sandboxes")

    def starts_quickly(self, image: Image, node: int) -> bool:
        return False

    async def launch(self, image: Image, slot: Slot, sandbox_id: str, stages: Stages) -> Machine:
        assert image.root
        config, folder = self._site.config, self._jails / sandbox_id
        folder.mkdir(mode=0o700, parents=True)
        if slot.cgroup and slot.limits:
            # The writable layer is a tmpfs, and a full one must fail a write, not kill the sandbox.
            slot.cgroup.write("memory.max", str(slot.limits.memory + image.recipe.disk))
        pids = slot.limits.pids if slot.limits else config.limits.pids
        argv = bubblewrap_command(
            self._bwrap, config.agent, image.root, folder, image.recipe, pids, self._first_id
        )
        process = await self._site.launcher.spawn(
            sandbox_id,
            argv,
            cgroup=slot.cgroup.path if slot.cgroup else None,
            cpus=slot.limits.cpus if slot.limits else frozenset(),
        )
        stages.lap("spawn")
        return self.attach(process)

    def attach(self, process: Process) -> Machine:
        init = self._inits.setdefault(process.name, Init(f"{self._jails}/{process.name}/{SOCKET_NAME}"))
        return Machine(process, GuestLink(init.dial, patience=self._site.config.timeouts.guest))

    async def changes(self, machine: Machine) -> AsyncGenerator[bytes, None]:
        hiding = []
        if self._first_id is not None:
            init = self._inits[machine.process.name]
            await machine.link.ping()  # dialling tells its pid
            hiding = await asyncio.to_thread(hiding_folders, init.pid)
        async with aclosing(read_changes(machine.link, hiding)) as pieces:
            async for piece in pieces:
                yield piece

    async def clean(self, sandbox_id: str) -> None:
        if init := self._inits.pop(sandbox_id, None):
            await init.stop()
        self._strays.kill(sandbox_id)
        folder = f"{self._jails}/{sandbox_id}"
        try:
            os.unlink(f"{folder}/{SOCKET_NAME}")
            os.rmdir(folder)
        except OSError:
            remove_tree(folder)

    def close(self) -> None:
        """It has no helpers."""

    def leftovers(self) -> list[str]:
        return list({*names_in(self._jails), *self._strays.survey()})

    def forget(self, image: Path) -> None:
        """Nothing is remembered of an image."""

    def crashed_itself(self, console: str) -> bool:
        """PID 1 takes no signal from its own namespace, but code can lower an old agent's limits."""
        return "sandboxd-agent: cannot allocate" in console

    def capture(self, machine: Machine, slot: Slot, folder: Path) -> Capture:
        raise InvalidRequest("bubblewrap cannot save a sandbox")

    async def saved_by(self, folder: Path) -> str:
        raise InvalidRequest("the bubblewrap backend cannot export a sandbox's memory")

    def lend_vmm(self, folder: Path) -> None:
        raise InvalidRequest("the bubblewrap backend cannot import a sandbox")

    def link_layers(self, machine: Machine, folder: Path) -> None:
        raise InvalidRequest("the bubblewrap backend cannot save a sandbox")

    async def thaw(self, process: Process) -> None:
        """Nothing ever holds a sandbox still."""

    async def balloon(self, process: Process, size: int) -> None:
        """Freed memory goes back to the host by itself."""

    def traits(self) -> dict[str, str]:
        return {"backend": self.name}


def _unenforced(*, cgroups: bool) -> tuple[str, ...]:
    always = (
        "kernel isolation: sandboxes share the host's kernel",
        "vcpus: a sandbox may use every CPU of its placement",
        "disk apart from memory: written files are held in the host's memory",
    )
    if cgroups:
        return always
    return (
        *always,
        "a hard memory limit: use is sampled, so it can overshoot before the largest process is killed",
        "CPU weight, CPU quota and NUMA memory binding: not run by systemd",
    )


def _version(bwrap: str) -> str:
    try:
        output = subprocess.run([bwrap, "--version"], capture_output=True, timeout=60, check=False).stdout
    except (OSError, subprocess.TimeoutExpired) as error:
        raise HostError(f"cannot run {bwrap}: {error}", "install bubblewrap") from None
    if match := re.match(rb"bubblewrap (\S+)", output):
        return match[1].decode()
    raise HostError(f"{bwrap} is not bubblewrap", "install bubblewrap")
