"""The whole daemon on the in-memory backend, in real time, with its holder in a second process."""

import asyncio
import socket
import sys
from contextlib import asynccontextmanager
from unittest.mock import patch

import uvloop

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
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(guests_socket(self.folder / "launcher.sock"))
            connection.sendall(b"?\n")
            return int(connection.recv(32))


def run_daemon():
    from sandboxd.cli.daemon import main
    from tests.support.memory.backend import open_memory_engine

    @asynccontextmanager
    async def open_engine(path, config):
        async with open_memory_engine(path, config, Steps()) as (engine, _):
            yield engine

    with (
        patch("sandboxd.engine.wiring.open_engine", open_engine),
        pretended_disk(),
        pretended_converter(Steps()),
    ):
        main()


def run_holder():
    async def serve():
        async with Holder(Steps()).listening(sys.argv[1]):
            await asyncio.to_thread(sys.stdin.read)

    uvloop.run(serve())
