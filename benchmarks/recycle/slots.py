"""The host's side of a Firecracker cycle at native speed, with few slots in use and with many.

The guest is two instructions, which run on any /dev/kvm. Everything else is the daemon's own code.
"""

import asyncio
import os
import struct
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from dataclasses import replace
from pathlib import Path
from statistics import median
from unittest.mock import patch

import uvloop

from benchmarks.frame import Bench, Report, Row, Table, Target
from benchmarks.recycle.daemon import cpu_seconds, with_spawner
from benchmarks.recycle.ways import spread
from sandboxd import HostError
from sandboxd.backends.base import Image, Site, Stages
from sandboxd.backends.firecracker import backend, snapshot
from sandboxd.backends.firecracker.api import Vmm
from sandboxd.config import parse_config
from sandboxd.host.cgroups import Limits
from sandboxd.host.files import remove_tree
from sandboxd.host.jail import SCRATCH_DISK, SHARED_BINARY, layer_drive
from sandboxd.host.launcher.client import open_launcher
from sandboxd.host.slots import Slot, Slots
from sandboxd.host.topology import read_topology
from sandboxd.model.template import Recipe
from sandboxd.model.units import MIB
from tests.support.local import AGENT, CHECKOUT
from tools.devtools.image import firecracker

NATIVE = True

_ROUNDS = 3
_CYCLES = 60
_FEW, _MANY = 10, 500
_STAGES = ("slot", "spawn", "load", "reap")
_CPU = ("CPU: daemon", "CPU: restorer", "CPU: launcher")
_RECIPE = Recipe(rootfs="none", memory=64 * MIB)


def _kernel() -> bytes:
    """An ELF file whose code, at 1 MiB, is `1: hlt; jmp 1b`."""
    code = bytes.fromhex("f4 ebfd")
    header = struct.pack("<16sHHIQQQIHHHHHH", b"\x7fELF\2\1\1", 2, 62, 1, MIB, 64, 0, 0, 64, 56, 1, 0, 0, 0)
    return header + struct.pack("<IIQQQQQQ", 1, 5, 120, MIB, MIB, len(code), len(code), 1) + code


class Rig:
    def __init__(self, site: Site) -> None:
        self.site = site
        # This guest needs no hardware virtualisation, which the backend insists on.
        with patch.object(backend, "_check_host"):
            self.backend = backend.FirecrackerBackend(site)
        self._image = Image("tiny", "tiny", site.config.store / "image", _RECIPE)
        self._node = read_topology().usable()[0]
        self._started = 0
        self.alive: list[tuple[str, Slot]] = []

    async def _slot(self) -> Slot:
        limits = Limits(frozenset(self._node.cpus), frozenset(), 0, 100, 0, 0)
        return await self.site.slots.acquire(self._node.id, limits)

    async def build(self) -> None:
        folder, jail, slot = self._image.path, self.backend._jail("build"), await self._slot()
        folder.mkdir()
        for name in (layer := layer_drive(0), SCRATCH_DISK):
            (folder / name).write_bytes(bytes(4096))
        binary = self.backend._firecracker.path()
        jail.populate({layer: folder / layer, SHARED_BINARY: binary}, folder / SCRATCH_DISK, slot.uid)
        (jail.root / "vmlinux").write_bytes(_kernel())
        (jail.root / "initramfs").write_bytes(bytes(4096))
        process = await self.backend._spawn("build", slot, binary)
        vmm = Vmm(jail, process)
        await snapshot.boot(vmm, _RECIPE, self.site.config, 1)
        await snapshot.save(vmm)
        await process.stop()
        snapshot.collect(jail, folder)
        self.site.slots.release(slot)

    async def start(self, stages: Stages) -> None:
        self._started += 1
        slot = await self._slot()
        stages.lap("slot")
        await self.backend.launch(self._image, slot, name := f"vm{self._started}", stages)
        self.alive.append((name, slot))

    async def stop(self) -> None:
        name, slot = self.alive.pop(0)
        await self.site.launcher.stop(name)
        await self.backend.clean(name)
        self.site.slots.release(slot)

    async def measure(self, alive: int, *, share_binary: bool = True) -> Row:
        config = self.site.config
        self.site.config = replace(config, firecracker=replace(config.firecracker, share_binary=share_binary))
        while len(self.alive) < alive:
            await self.start(Stages())
        while len(self.alive) >= alive:
            await asyncio.gather(*(self.stop() for _ in range(min(32, len(self.alive) - alive + 1))))
        samples, before = [], self._cpu_seconds()
        for _ in range(_CYCLES):
            await self.start(stages := Stages())
            await self.stop()
            stages.lap("reap")
            samples.append(stages.seconds)
        cpu = {name: (seconds - before[name]) / _CYCLES for name, seconds in self._cpu_seconds().items()}
        return {stage: median(sample[stage] for sample in samples) for stage in _STAGES} | cpu

    def _cpu_seconds(self) -> Row:
        pids = (
            [os.getpid()],
            [self.backend.restorers[self._node.id].pid],
            with_spawner(self.site.launcher.pid),
        )
        return dict(zip(_CPU, map(cpu_seconds, pids), strict=True))


@asynccontextmanager
async def _rig() -> AsyncIterator[Rig]:
    folder = Path(tempfile.mkdtemp(prefix="sandboxd-", dir="/var/tmp"))
    binary, jailer = map(str, firecracker())
    config = parse_config(
        {
            "store": str(folder),
            "agent": str(AGENT),
            "kernel": str(CHECKOUT / "build/guest/kernel"),
            "firecracker": {"binary": binary, "jailer": jailer},
        }
    )
    try:
        async with open_launcher(folder, [], AGENT) as launcher:
            slots = Slots(launcher, read_topology(), config.host.first_uid, taps=True)
            with closing((rig := Rig(Site(config, launcher, slots))).backend):
                yield rig
    finally:
        remove_tree(folder)


async def _rounds() -> list[dict[str, Row]]:
    rounds = []
    for _ in range(_ROUNDS):
        # A rig of its own, so that `few` has no more slots than it uses.
        async with _rig() as rig:
            await rig.build()
            few, copied = await rig.measure(_FEW), await rig.measure(_FEW, share_binary=False)
            rounds.append({"few": few, "copied": copied, "many": await rig.measure(_MANY)})
    return rounds


def run(_: Bench) -> Report:
    if os.geteuid() or not os.path.exists("/dev/kvm"):
        raise HostError("this benchmark needs root and /dev/kvm")
    rounds = uvloop.run(_rounds())
    columns = {"few": f"{_FEW} SLOTS", "many": f"{_MANY} SLOTS", "copied": f"{_FEW}, BINARY COPIED"}
    lines = [
        [stage, *(spread([1e3 * r[key][stage] for r in rounds]) for key in columns)]
        for stage in (*_STAGES, *_CPU)
    ]
    ratios = {stage: [r["many"][stage] / r["few"][stage] for r in rounds] for stage in _STAGES}
    targets = [
        Target(f"{stage} within 1.5 times", spread(own), median(own) <= 1.5) for stage, own in ratios.items()
    ]
    return Report([Table(["MS", *columns.values()], lines)], targets, list(rounds))
