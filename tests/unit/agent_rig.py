"""Real sandboxes for tests: the bubblewrap backend and the agent, with no daemon above them."""

import functools
import itertools
import os
import subprocess
from contextlib import asynccontextmanager
from pathlib import Path

import pytest

from sandboxd.backends.base import Image, Root, Site, Stages, jails_folder
from sandboxd.backends.bubblewrap.backend import BubblewrapBackend
from sandboxd.config import Config
from sandboxd.guestlink import Launch
from sandboxd.host.launcher.client import open_launcher
from sandboxd.host.slots import Slot, Slots
from sandboxd.host.topology import read_topology
from sandboxd.model.template import Recipe
from sandboxd.model.units import MIB

BUILD = Path(__file__).parents[2] / "build"
AGENT = BUILD / "sandboxd-agent"
ROOT_FILES = BUILD / "guest/rootfs/python.tar"
RECIPE = Recipe(rootfs=str(ROOT_FILES), memory=128 * MIB, disk=64 * MIB)
SLOT = Slot(0, 0, 0, None, None)

_ids = (f"id{n}" for n in itertools.count())
_images = {}


def launch(command, **options):
    argv = ["sh", "-c", command] if isinstance(command, str) else command
    return Launch(argv, **{"env": {}, "cwd": "/workspace", **options})


async def run(link, command, **options):
    return await link.run(next(_ids), launch(command, **options))


async def out(link, command, **options):
    """The stdout of a command that must succeed."""
    outcome = await run(link, command, **options)
    assert outcome.exit.exit_code == 0, outcome
    return outcome.stdout.decode().strip()


async def until(link, condition):
    await out(link, f"until {condition}; do sleep 0.01; done", backstop=60)


async def pieces(*chunks):
    for chunk in chunks:
        yield chunk


async def read_file(link, path):
    return b"".join([piece async for piece in await link.open_file(path)])


class Rig:
    def __init__(self, site, image=None):
        self.site = site
        self.backend = BubblewrapBackend(site)
        self.image = image
        self.machines = []

    async def start(self):
        name = next(_ids)
        machine = await self.backend.launch(self.image, SLOT, name, Stages())
        self.machines.append(machine)
        await machine.link.prepare(name, "/workspace")
        return machine

    async def destroy(self, name):
        await self.site.launcher.stop(name)
        await self.backend.clean(name)


@asynccontextmanager
async def open_rig(folder, shared):
    """The image is unpacked once, in the folder `shared`."""
    assert AGENT.exists() and ROOT_FILES.exists(), "run `make agent guest-assets` first"
    config = Config(backend="bubblewrap", store=folder, runtime_dir=folder, agent=AGENT)
    async with open_launcher(folder, [jails_folder(config)], config.agent) as launcher:
        rig = Rig(Site(config, launcher, Slots(launcher, _topology(), 0, taps=False)))
        if shared not in _images:
            root = shared / "agent-root"
            root.mkdir()
            subprocess.run(["tar", "--numeric-owner", "-xf", ROOT_FILES, "-C", root], check=True)
            if first_id := rig.backend.capabilities.first_id:
                for path in (root, *root.rglob("*")):
                    status = path.lstat()
                    if status.st_uid < first_id:  # else it is a hard link to a file that is done
                        os.lchown(path, first_id + status.st_uid, first_id + status.st_gid)
            _images[shared] = Image("python", "key", shared, RECIPE, Root((root,)))
        rig.image = _images[shared]
        try:
            yield rig
        finally:
            for machine in rig.machines:
                machine.link.close()
                await rig.destroy(machine.process.name)


_topology = functools.cache(read_topology)


@pytest.fixture
async def rig(tmp_path, tmp_path_factory):
    async with open_rig(tmp_path, tmp_path_factory.getbasetemp()) as opened:
        yield opened


@pytest.fixture
async def link(rig):
    return (await rig.start()).link
