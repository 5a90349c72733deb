"""A holder whose children are `Guest`s. It speaks the launcher's protocol, and outlives any engine."""

import asyncio
import itertools
import json
import os
import subprocess
import threading
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import partial
from pathlib import Path

from sandboxd.host.launcher import WORKER_LAUNCHER
from tests.support.memory.guest import Guest

#: The program that stands for a VMM. Its argument, if any, is the file that it restores.
VMM = "/in-memory/vmm"
# Above any that Linux gives out, so that nothing done to a guest's pid reaches a real process.
_FIRST_PID = 1 << 23


def guests_socket(holder_socket):
    """A connection begins with a line that names its guest, or with `?` to ask how many there are."""
    return f"{holder_socket}.guests"


class Holder:
    def __init__(self, steps):
        self.guests = {}
        self._steps = steps
        self._pids, self._next_pid = {}, itertools.count(_FIRST_PID)
        self._killed, self._endings = set(), {}
        self._daemon, self._deaf = None, False
        self._tasks = set()

    @asynccontextmanager
    async def listening(self, path):
        async with (
            await asyncio.start_unix_server(partial(self._accept, self._serve_daemon), path),
            await asyncio.start_unix_server(
                partial(self._accept, self._serve_guest), guests_socket(path), backlog=4096
            ),
        ):
            try:
                yield self
            finally:
                self.die()
                for task in self._tasks:
                    task.cancel()
                await asyncio.gather(*self._tasks, return_exceptions=True)

    def hang_up(self):
        """What the holder and the guests see of a daemon's end."""
        if self._daemon:
            self._daemon.transport.abort()
        self._daemon = None
        for guest in self.guests.values():
            guest.drop_connection()

    @contextmanager
    def deaf(self):
        """In here, a daemon finds the holder gone and cannot reach a guest."""
        self.hang_up()
        self._deaf = True
        try:
            yield
        finally:
            self._deaf = False

    def die(self):
        self.hang_up()
        for guest in list(self.guests.values()):
            guest.die()

    def _start(self, work):
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return task

    def _accept(self, serve, reader, writer):
        self._start(serve(reader, writer)).add_done_callback(lambda _: writer.close())

    async def _serve_guest(self, reader, writer):
        with suppress(ConnectionError):
            if (name := (await reader.readline()).decode().strip()) == "?":
                writer.write(b"%d" % len(self.guests))
            elif (guest := self.guests.get(name)) and not self._deaf:
                await guest.serve(reader, writer)

    async def _serve_daemon(self, reader, writer):
        self._daemon = writer
        with suppress(ConnectionError):
            while (line := await reader.readline()).endswith(b"\n"):
                request = json.loads(line)
                try:
                    if request["op"] == "spawn":
                        await self._steps.at("spawn", request["name"])
                    if self._daemon is not writer:
                        return
                    reply = getattr(self, f"_op_{request['op']}")(request) or {}
                except Exception as error:
                    reply = {"error": str(error) or repr(error)}
                if request["id"] is not None or reply:
                    self._send({"id": request["id"], **reply})

    def _send(self, message):
        if self._daemon and not self._daemon.is_closing():
            self._daemon.write(json.dumps(message).encode() + b"\n")

    def _exited(self, name, pid, code, console):
        if self._pids.get(name) == pid:
            del self._pids[name]
            self.guests.pop(name, None)
            self._send(ending := {"exit": name, "code": code, "console": console})
            if name not in self._killed:
                self._endings[name] = ending
            self._killed.discard(name)

    def _op_hello(self, request):
        return {"version": 1, "pid": os.getpid(), "cgroup": None, "children": self._pids, "namespaces": {}}

    def _op_spawn(self, request):
        name, (program, *arguments) = request["name"], request["argv"]
        if name in self._pids:
            raise ValueError(f"{name} is running already")
        if name.startswith(WORKER_LAUNCHER):  # another holder, which ends with this one's end of its stdin
            child = subprocess.Popen(request["argv"], stdin=subprocess.PIPE)
            self._pids[name], loop = child.pid, asyncio.get_running_loop()

            def wait():
                loop.call_soon_threadsafe(self._exited, name, child.pid, child.wait(), "")

            threading.Thread(target=wait, daemon=True).start()
            return {"pid": child.pid}
        on_exit = partial(self._exited, name, pid := next(self._next_pid))
        if program == VMM:
            saved = Path(arguments[0]).read_bytes() if arguments else None
            self.guests[name] = Guest(name, self._steps, on_exit, saved)
        else:
            asyncio.get_running_loop().call_soon(on_exit, 0, "")
        self._pids[name] = pid
        return {"pid": pid}

    def _op_kill(self, request):
        async def end(guest):
            with suppress(Exception):  # a kill may be slow, but cannot fail
                await self._steps.at("exit", guest.name)
            guest.die()

        if guest := self.guests.get(request["name"]):
            self._killed.add(guest.name)
            guest.stop()
            self._start(end(guest))

    def _op_ending(self, request):
        return {"ending": self._endings.pop(request["name"], None)}

    def _op_console(self, request):
        return {"console": ""}

    # The rest stands for the VMM's own API.

    def _op_capture(self, request):
        guest = self.guests[request["name"]]
        guest.stop()
        Path(request["path"]).write_bytes(guest.save())

    def _op_insert(self, request):
        self.guests[request["name"]].drives = [Path(path).read_bytes() for path in request["paths"]]

    def _op_thaw(self, request):
        guest = self.guests[request["name"]]
        guest.balloon = 0
        if guest.name not in self._killed:
            guest.run_on()

    def _op_balloon(self, request):
        self.guests[request["name"]].balloon = request["size"]
