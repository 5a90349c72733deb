"""The daemon's side: a `Backend` with snapshots, on a host of 192 CPUs in three NUMA nodes."""

import os
from contextlib import asynccontextmanager, suppress
from types import SimpleNamespace

from sandboxd.backends.base import Capabilities, Machine, Site
from sandboxd.engine.wiring import run_engine
from sandboxd.errors import HostError, SandboxLost
from sandboxd.guestlink import GuestLink, read_changes
from sandboxd.guestlink.dial import dial_unix
from sandboxd.host.launcher.client import HOLDER_VARIABLE, open_launcher
from sandboxd.host.slots import Slots
from sandboxd.model.topology import Node, Topology
from sandboxd.model.units import GIB
from tests.support.memory.guest import PANIC
from tests.support.memory.holder import VMM, guests_socket

TOPOLOGY = Topology(
    nodes=tuple(
        Node(
            id=node,
            cores=tuple((core, core + 96) for core in range(32 * node, 32 * node + 32)),
            memory=256 * GIB,
            memory_node=node,
        )
        for node in range(3)
    )
)


class CountedSlots(Slots):
    def __init__(self, steps, *arguments, **options):
        #: The indices of the slots that are in use.
        self.taken = set()
        self._steps = steps
        super().__init__(*arguments, **options)

    async def acquire(self, *arguments, **options):
        await self._steps.at("slot")
        return self._take(await super().acquire(*arguments, **options))

    def reclaim(self, *arguments, **options):
        return self._take(super().reclaim(*arguments, **options))

    def release(self, slot):
        self.taken.remove(slot.index)
        super().release(slot)

    def _take(self, slot):
        assert slot.index not in self.taken, "a slot was given out twice"
        self.taken.add(slot.index)
        return slot


class MemoryBackend:
    # The engine takes this backend for the one whose sandboxes have disks and snapshots.
    name, version = "firecracker", "in memory"
    capabilities = Capabilities(snapshots=True, taps=False, users=True, unenforced=())

    def __init__(self, site, steps, holder_socket):
        self.site, self._steps = site, steps
        self._dial = dial_unix(guests_socket(holder_socket))
        self._jails = site.jails / "memory"
        self._jails.mkdir(parents=True, exist_ok=True)

    async def fingerprint(self):
        return self.version

    async def build(self, build):
        await self._steps.at("build", build.sandbox_id)
        machine = await self._start(build.sandbox_id, [VMM])
        try:
            if build.image.root:
                await self._insert(machine, build.image.root)
            await build.warm_up(machine.link)
            await machine.link.quiesce()
            await self._ask(machine.process, "capture", path=str(build.image.path / "memory"))
        finally:
            machine.link.close()
        return 0

    def starts_quickly(self, image, node):
        return not image.captured

    async def launch(self, image, slot, sandbox_id, stages):
        await self._steps.at("launch", sandbox_id)
        machine = await self._start(sandbox_id, [VMM, str(image.path / "memory")])
        stages.lap("spawn")
        await self._steps.at("load", sandbox_id)
        stages.lap("load")
        return machine

    async def insert_layers(self, machine, root):
        await self._steps.at("insert", machine.process.name)
        await self._insert(machine, root)

    async def _insert(self, machine, root):
        await self._ask(machine.process, "insert", paths=list(map(str, root.layers)))

    def attach(self, process):
        async def dial():
            try:
                await self._steps.at("dial", process.name)
            except HostError as error:
                raise ConnectionRefusedError(error.message) from None
            sock = await self._dial()
            sock.send(f"{process.name}\n".encode())
            return sock

        return Machine(process, GuestLink(dial, patience=self.site.config.timeouts.guest))

    def changes(self, machine):
        return read_changes(machine.link)

    async def clean(self, sandbox_id):
        await self._steps.at("clean", sandbox_id)
        with suppress(FileNotFoundError):
            os.rmdir(f"{self._jails}/{sandbox_id}")

    def close(self):
        pass

    def leftovers(self):
        return os.listdir(self._jails)

    def forget(self, image):
        pass

    def crashed_itself(self, console):
        return PANIC in console

    def capture(self, machine, slot, folder):
        async def take():
            await self._ask(machine.process, "capture", path=str(folder / "memory"))
            await self._steps.at("capture", machine.process.name)

        return SimpleNamespace(
            prepare=lambda: self._steps.at("prepare_capture", machine.process.name), take=take
        )

    async def saved_by(self, folder):
        return self.version

    def lend_vmm(self, folder):
        pass

    async def thaw(self, process):
        await self._steps.at("thaw", process.name)
        await self._ask(process, "thaw")

    async def balloon(self, process, size):
        await self._steps.at("balloon", process.name)
        await self._ask(process, "balloon", size=size)

    def traits(self):
        return {"Firecracker": self.version}

    async def _start(self, sandbox_id, argv):
        os.mkdir(f"{self._jails}/{sandbox_id}")
        return self.attach(await self.site.launcher.spawn(sandbox_id, argv))

    async def _ask(self, process, op, **arguments):
        try:
            await self.site.launcher.call(op, name=process.name, **arguments)
        except HostError as error:
            raise SandboxLost(f"the VMM does not answer: {error.message}") from None


@asynccontextmanager
async def open_memory_engine(path, config, steps, topology=TOPOLOGY):
    """As `open_engine`, under the holder that the environment names. Gives the engine and its backend."""
    for folder in (config.store, config.runtime_dir):
        folder.mkdir(exist_ok=True)
    async with open_launcher(config.runtime_dir, []) as launcher:
        site = Site(
            config, launcher, CountedSlots(steps, launcher, topology, config.host.first_uid, taps=False)
        )
        backend = MemoryBackend(site, steps, os.environ[HOLDER_VARIABLE])
        async with run_engine(path, site, backend, topology) as engine:
            yield engine, backend
