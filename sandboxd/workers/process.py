"""One worker as the main process sees it: started, watched, and started again."""

import asyncio
import os
import pickle
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from sandboxd.background import Background, as_error
from sandboxd.engine.engine import Engine
from sandboxd.engine.roster import require_launcher
from sandboxd.errors import DaemonUnavailable, HostError
from sandboxd.host import journal
from sandboxd.workers import WORKER_VARIABLE
from sandboxd.workers.account import Account
from sandboxd.workers.handover import Handover
from sandboxd.workers.link import Link
from sandboxd.workers.messages import Orders, Start

_REPORT_EVERY = 1.0
# As systemd's watchdog does for the main process.
_HUNG_AFTER = 60.0
_SECONDS_TO_JOIN = 240.0
_SECONDS_TO_STOP = 30.0
# For one that ends before it has joined.
_BETWEEN_STARTS = 1.0
_FOR_SYSTEMD = ("NOTIFY_SOCKET", "WATCHDOG_", "LISTEN_")


class WorkerProcess:
    def __init__(
        self,
        number: int,
        engine: Engine,
        account: Account,
        listeners: Mapping[str, socket.socket],
        on_join: Callable[["WorkerProcess"], None],
    ) -> None:
        """`listeners` stay open between its processes, so a call to it only waits."""
        self.number, self.account, self.handover = number, account, Handover()
        self.first_start: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._engine, self._listeners, self._on_join = engine, listeners, on_join
        self._link: Link | None = None
        self._up = asyncio.Event()
        self._process: subprocess.Popen[bytes] | None = None
        self._stopping = False
        self._work = Background()
        self._running = self._work.start(self._keep_running())

    def tell(self, name: str, *arguments: object) -> None:
        """Nothing while it is down: the next process is told all that is current."""
        if self._link and self._up.is_set():
            self._link.tell(name, *arguments)

    async def call(self, name: str, *arguments: object) -> Any:
        if not self._up.is_set():
            try:
                await asyncio.wait_for(self._up.wait(), 0 if self._stopping else _HUNG_AFTER)
            except TimeoutError:
                raise DaemonUnavailable(
                    f"worker {self.number} is down", "see `journalctl -u sandboxd`"
                ) from None
        assert self._link
        return await self._link.call(name, *arguments)

    def ask_for_report(self) -> asyncio.Task[None]:
        return self._work.start(self._report())

    async def stop(self) -> None:
        self._stopping = True
        if self._process:
            self._process.terminate()
        if not (await asyncio.wait([self._running], timeout=_SECONDS_TO_STOP))[0] and self._process:
            self._process.kill()
        await self._work.cancel()
        self.handover.close()

    async def _keep_running(self) -> None:
        while not self._stopping:
            self.account.joined.clear()
            try:
                ending = await self._run()
            except (OSError, HostError) as error:
                ending = f"could not start: {as_error(error)}"
            if not self.first_start.done():
                self.first_start.set_exception(HostError(f"worker {self.number} {ending}", "see the journal"))
                return
            if not self._stopping:
                self._engine.machinery.counters["worker_restarts"] += 1
                journal.log("warning", "worker_ended", f"worker {self.number} {ending}; it is started again")
                await asyncio.sleep(0 if self.account.joined.is_set() else _BETWEEN_STARTS)

    async def _run(self) -> str:
        site = self._engine.machinery.site
        await require_launcher(site.config, site.launcher, self.number)
        if self._stopping:
            return "was not started"
        ours, theirs = socket.socketpair()
        with theirs:
            process = self._process = self._spawn(theirs)
        link = self._link = await Link().open(ours, self.account)
        watching = self._work.start(self._watch(process))
        try:
            await asyncio.shield(link.closed)
        finally:
            watching.cancel()
            self._up.clear()
            self.handover.open = False
            self._engine.pool.elsewhere.pop(self.number, None)
            await link.close()
        with suppress(subprocess.TimeoutExpired):
            await asyncio.to_thread(process.wait, _SECONDS_TO_STOP)
        process.kill()
        code = await asyncio.to_thread(process.wait)
        return f"was killed by signal {-code}" if code < 0 else f"exited with status {code}"

    def _spawn(self, link: socket.socket) -> "subprocess.Popen[bytes]":
        parts = self._engine.machinery
        sockets = {"link": link, "handover": self.handover.theirs, **self._listeners}
        descriptors = {name: sock.fileno() for name, sock in sockets.items()}
        roster = replace(parts.site.roster, me=self.number)
        start = Start(parts.site.config, roster, parts.topology, parts.site.launcher.cgroup, descriptors)
        env = {name: value for name, value in os.environ.items() if not name.startswith(_FOR_SYSTEMD)}
        with open(os.memfd_create("start"), "w+b") as file:
            pickle.dump(start, file)
            file.seek(0)
            return subprocess.Popen(
                [sys.executable, *sys.orig_argv[1:]],
                env=env | {WORKER_VARIABLE: str(file.fileno())},
                pass_fds=[file.fileno(), *descriptors.values()],
            )

    async def _watch(self, process: "subprocess.Popen[bytes]") -> None:
        try:
            await asyncio.wait_for(self.account.joined.wait(), _SECONDS_TO_JOIN)
        except TimeoutError:
            journal.log("error", "worker_hung", f"worker {self.number} did not take over its leases")
            process.kill()
            return
        self._up.set()
        self._on_join(self)
        self.handover.open = True
        journal.log("info", "worker_started", f"worker {self.number} serves, as process {process.pid}")
        while True:
            report, asked = self.ask_for_report(), time.monotonic()
            # In steps, so that a stall of the whole host does not count as the worker's.
            for _ in range(int(_HUNG_AFTER)):
                if (await asyncio.wait([report], timeout=1))[0]:
                    break
            else:
                silence = time.monotonic() - asked
                journal.log("error", "worker_hung", f"worker {self.number} was silent for {silence:.0f} s")
                process.kill()
            if not self.first_start.done():
                self.first_start.set_result(None)
            await asyncio.sleep(_REPORT_EVERY)

    async def _report(self) -> None:
        engine = self._engine
        orders = Orders(
            engine.contention.on, engine.machinery.recorder.wanted, engine.machinery.observer.status()
        )
        if self._link and self._up.is_set():
            with suppress(DaemonUnavailable):
                self.account.take_report(await self._link.call("report", orders))
