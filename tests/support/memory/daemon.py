"""The whole daemon on the in-memory backend, in real time, with its holder in a second process."""

import asyncio
import os
import socket
import sys
from unittest.mock import patch

import uvloop

from sandboxd.engine.roster import launcher_socket
from sandboxd.host.launcher.client import HOLDER_VARIABLE
from sandboxd.host.slots import Slots
from tests.support.local import CHECKOUT, LocalDaemon
from tests.support.memory.disk import SCRATCH, pretended_disk
from tests.support.memory.holder import Holder, guests_socket
from tests.support.memory.layers import ROOT_FILES, pretended_converter
from tests.support.memory.steps import Steps


def _calling(function):
    return f"import sys; sys.path.insert(0, {str(CHECKOUT)!r}); import {__name__} as m; m.{function}()"


class MemoryDaemon(LocalDaemon):
    program = (sys.executable, "-c", _calling("run_daemon"))
    scratch = SCRATCH
    holder_code = _calling("run_holder")

    def __init__(self, drop_in=""):
        super().__init__(drop_in)
        (self.folder / "root.tar").write_bytes(ROOT_FILES)
        (self.folder / "conf.d/10-memory.toml").write_text(f"""
            backend = "firecracker"
            log_level = "warning"
            trace.history_size = "16MiB"
            trace.probes = false
            templates.python.rootfs = "{self.folder}/root.tar"
        """)

    def count_guests(self):
        count = 0
        for holder in (self.folder / "launcher.sock", *self.folder.glob("run/.worker*/launcher.sock")):
            with socket.socket(socket.AF_UNIX) as connection:
                if not connection.connect_ex(guests_socket(holder)):
                    connection.sendall(b"?\n")
                    count += int(connection.recv(32))
        return count


def run_daemon():
    from sandboxd.cli.daemon import main
    from tests.support.memory.backend import TOPOLOGY, MemoryBackend

    def open_backend(site):
        holder = (
            launcher_socket(site.config, site.roster.me) if site.roster.me else os.environ[HOLDER_VARIABLE]
        )
        return MemoryBackend(site, Steps(), holder)

    with (
        patch.multiple(
            "sandboxd.engine.wiring",
            open_backend=open_backend,
            reserve=lambda *_: TOPOLOGY,
            Slots=lambda *arguments, taps, claims: Slots(*arguments, taps=False, claims=claims),
        ),
        patch(
            "sandboxd.engine.roster.launcher_command",
            lambda path, _: [sys.executable, "-c", _calling("run_holder"), path],
        ),
        pretended_disk(),
        pretended_converter(Steps()),
    ):
        main()


def run_holder():
    async def serve():
        async with Holder(Steps()).listening(sys.argv[1]):
            await asyncio.to_thread(sys.stdin.read)

    uvloop.run(serve())
