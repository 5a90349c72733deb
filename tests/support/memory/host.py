"""An engine on the in-memory backend, in the test's own event loop and in virtual time."""

import asyncio
import os
import shutil
import tempfile
from collections import Counter
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from unittest.mock import patch

from sandboxd.config import load_config
from sandboxd.host import journal
from sandboxd.host.launcher.client import HOLDER_VARIABLE
from sandboxd.model.command import ExecRequest
from sandboxd.model.sandbox import CreateRequest
from tests.support.memory.backend import TOPOLOGY, open_memory_engine
from tests.support.memory.clock import virtual_time
from tests.support.memory.disk import DISK, SCRATCH, pretended_disk
from tests.support.memory.holder import Holder
from tests.support.memory.layers import ROOT_FILES, pretended_converter
from tests.support.memory.steps import Steps

_BUGS = ("bug", "background_failed")


class MemoryHost:
    """`engine` is the `Sandboxes` under test, and is replaced at each start.

    `steps` injects faults, `guests` are the running guests by sandbox id, `free_disk` is the store's free
    space, and `log` has the journal's `(event, message)`s.
    """

    def __init__(self, folder, clock, steps, holder, topology):
        self.folder, self.clock, self.steps, self.holder = folder, clock, steps, holder
        self.guests, self.store, self.runtime_dir = holder.guests, folder / "store", folder / "run"
        self.engine = self.backend = None
        self.free_disk = DISK
        self.log = []
        self._topology = topology
        #: The tasks that the engine's start left running.
        self._chores = set()
        self._running = AsyncExitStack()
        self._config = folder / "sandboxd.toml"
        (folder / "conf.d").mkdir()
        (folder / "root.tar").write_bytes(ROOT_FILES)
        self._config.write_text(f"""
            store = "{self.store}"
            runtime_dir = "{self.runtime_dir}"
            trace.probes = false
            pool.size = 1
            templates.python.rootfs = "{folder}/root.tar"
        """)

    def configure(self, drop_in):
        (self.folder / "conf.d/50-test.toml").write_text(drop_in)
        if self.engine:
            self.engine.host.reload()

    async def start(self):
        opened = open_memory_engine(self._config, load_config(self._config), self.steps, self._topology)
        self.engine, self.backend = await self._running.enter_async_context(opened)
        self.engine.leases.open_for_renewal()
        self._chores = set(_engine_tasks())

    async def stop(self):
        """As on SIGTERM, once the requests are cut: cancel your own calls first."""
        await self._running.aclose()
        self.engine = self.backend = None
        # The rest ends with a daemon's process.
        for task in (tasks := _engine_tasks()):
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        self.holder.hang_up()
        for _ in range(8):  # until the links have seen that, and begun to redial
            await asyncio.sleep(0)
            for task in _engine_tasks():
                task.cancel()
        for timer in asyncio.get_running_loop()._scheduled:
            if (getattr(timer._callback, "__module__", None) or "").startswith("sandboxd."):
                timer.cancel()

    async def crash(self, *calls):
        """As on SIGKILL: nothing that the engine does from now on lasts. `calls` are your tasks in it."""
        kept, logged = self.folder / "kept", len(self.log)
        for folder in (self.store, self.runtime_dir):
            shutil.copytree(folder, kept / folder.name, ignore=shutil.ignore_patterns("*.sock"))
        with self.holder.deaf(), self.steps.suspended():
            for call in calls:
                call.cancel()
            await asyncio.gather(*calls, return_exceptions=True)
            await self.stop()
        for folder in (self.store, self.runtime_dir):
            shutil.rmtree(folder)
            (kept / folder.name).rename(folder)
        del self.log[logged:]

    async def restart(self, *, crash=False, after=0.0):
        await (self.crash() if crash else self.stop())
        await asyncio.sleep(after)
        await self.start()

    async def create(self, **request):
        """One sandbox, as `Sandboxes.sandbox` gives it."""
        (info,) = await self.engine.create(CreateRequest(**request), 1)
        return self.engine.sandbox(info.id)

    async def exec(self, sandbox_id, command, **request):
        return await self.engine.sandbox(sandbox_id).run(ExecRequest(command=command, **request))

    async def settle(self):
        """Let background work, such as refills and reaping, come to its end."""
        await asyncio.sleep(2)

    @property
    def counters(self):
        return Counter(self.engine.host.status().counters)

    async def audit(self):
        """Lift all faults, destroy every sandbox and checkpoint, and fail if more is left than full pools."""
        self.steps.clear()
        self.free_disk = DISK
        await self.settle()
        await self.engine.destroy_labelled({})
        for checkpoint in await self.engine.checkpoints():
            await self.engine.remove_checkpoint(checkpoint.name)
        for pause in (2, 10, 60, 120):  # a pool that has failed rests for up to a minute
            await asyncio.sleep(pause)
            if not (leaks := self._leaks()):
                break
        assert not leaks, leaks
        assert not (bugs := [message for event, message in self.log if event in _BUGS]), bugs

    def _leaks(self):
        status = self.engine.host.status()
        pooled = sum(node.pooled for node in status.nodes)
        found = {
            "leases": status.leased,
            "grants": sum(node.leased for node in status.nodes),
            "queued": status.queued + sum(node.gated for node in status.nodes),
            "missing from the pool": sum(
                t.pool_target - t.pooled for t in (*status.templates, *status.pools)
            ),
            "slots": len(self.backend.site.slots.taken) - pooled,
            "processes": len(self.guests) - pooled,
            "stopped guests": [name for name, guest in self.guests.items() if guest.stopped],
            "jails": set(self.backend.leftovers()) ^ self.guests.keys(),
            "records": list((self.runtime_dir / "leases").glob("[!.]*")),
            "folders": [
                p for name in ("work", "paused", "checkpoints") for p in (self.store / name).iterdir()
            ],
            "tasks": [task.get_coro() for task in _engine_tasks() if task not in self._chores],
        }
        return {kind: leak for kind, leak in found.items() if leak}


def _engine_tasks():
    return [
        task
        for task in asyncio.all_tasks()
        if task.get_coro().cr_frame.f_globals["__name__"].startswith("sandboxd.")
    ]


@asynccontextmanager
async def memory_host(drop_in="", topology=TOPOLOGY):
    """Started, with its template built and its pools full. An error that nobody handled fails the test."""
    async with AsyncExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="sandboxd-", dir=SCRATCH)))
        clock, steps, socket = stack.enter_context(virtual_time()), Steps(), f"{folder}/holder.sock"
        holder = await stack.enter_async_context(Holder(steps).listening(socket))
        host = MemoryHost(folder, clock, steps, holder, topology)
        loop = asyncio.get_running_loop()
        for patched in (
            patch.dict(os.environ, {HOLDER_VARIABLE: socket}),
            pretended_disk(lambda: host.free_disk),
            pretended_converter(steps),
            patch.object(
                journal, "log", lambda _, event, message, **fields: host.log.append((event, message))
            ),
            patch.object(loop, "call_exception_handler", lambda context: host.log.append(("bug", context))),
        ):
            stack.enter_context(patched)
        stack.push_async_callback(host.stop)
        stack.callback(steps.clear)
        host.configure(drop_in)
        await host.start()
        await host.settle()
        yield host
