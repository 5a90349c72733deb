"""The launcher's loop. It imports only the standard library, which keeps it small."""

import json
import os
import resource
import select
import shutil
import signal
import socket
import sys
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from sandboxd.host.launcher import PROTOCOL_VERSION, WORKER_LAUNCHER
from sandboxd.host.launcher.spawn import new_network_namespace, spawn
from sandboxd.host.launcher.spawner import Spawner

Message = dict[str, Any]

_CONSOLE_TAIL = 8192
# The pause between reads of one console, so that a flood fills its own pipe and costs the launcher little.
_CONSOLE_PAUSE = 0.1
_PIPE_SIZE = 65536
_ENDINGS_KEPT = 1024


class Child:
    def __init__(self, name: str, pid: int, console: int) -> None:
        self.name = name
        self.pid = pid
        self.console: int | None = console
        self.tail = b""
        self.killed = False

    def drain(self) -> bool:
        """Keep the end of what the child wrote. False once nothing more can come."""
        if self.console is None:
            return False
        try:
            data = os.read(self.console, _PIPE_SIZE)
        except BlockingIOError:
            return True
        self.tail = (self.tail + data)[-_CONSOLE_TAIL:]
        return bool(data)


class Server:
    def __init__(self, listener: socket.socket, cgroup: str | None) -> None:
        self._listener = listener
        self._cgroup = cgroup
        self._poll = select.epoll()
        self._handlers: dict[int, Callable[[], None]] = {}
        self._children: dict[str, Child] = {}
        self._by_pid: dict[int, Child] = {}
        self._paused_consoles: deque[tuple[float, Child]] = deque()
        self._namespaces: dict[str, int] = {}
        # Exits of children that nobody killed. A child may exit while no daemon is connected.
        self._endings: dict[str, Message] = {}
        self._leftovers: set[str] = set()
        self._spawner: Spawner | None = None
        self._daemon: socket.socket | None = None
        self._inbox = b""
        self._outbox = bytearray()
        self._backed_up = False
        self._stopping = False

    def serve(self, daemon_pipe: int | None) -> None:
        wake, waker = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(waker, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.signal(signal.SIGTERM, lambda *_: self._stop())
        signal.signal(signal.SIGINT, lambda *_: self._stop())
        self._watch(wake, lambda: self._reap(wake))
        self._watch(self._listener.fileno(), self._accept)
        if daemon_pipe is not None:
            self._watch(daemon_pipe, self._stop)
        try:
            while not self._stopping:
                self._poll_once()
        finally:
            self._tear_down()

    def _poll_once(self) -> None:
        for descriptor, _ in self._poll.poll(_CONSOLE_PAUSE if self._paused_consoles else -1):
            if handler := self._handlers.get(descriptor):
                handler()
        while self._paused_consoles and self._paused_consoles[0][0] <= time.monotonic():
            child = self._paused_consoles.popleft()[1]
            if child.console is not None:
                self._poll.modify(child.console, select.EPOLLIN | select.EPOLLONESHOT)
        self._flush()

    def _stop(self) -> None:
        self._stopping = True

    def _tear_down(self) -> None:
        for pid, child in self._by_pid.items():
            if child.name.startswith(WORKER_LAUNCHER):  # it has children of its own to end
                os.kill(pid, signal.SIGTERM)
            else:
                _kill(pid)
        for pid in self._by_pid:
            os.waitpid(pid, 0)
        for folder in self._leftovers:
            shutil.rmtree(folder, ignore_errors=True)

    def _watch(self, descriptor: int, handler: Callable[[], None], flags: int = 0) -> None:
        self._handlers[descriptor] = handler
        self._poll.register(descriptor, select.EPOLLIN | flags)

    def _forget(self, descriptor: int) -> None:
        del self._handlers[descriptor]
        self._poll.unregister(descriptor)

    def _accept(self) -> None:
        connection, _ = self._listener.accept()
        self._hang_up()
        connection.setblocking(False)
        self._daemon = connection
        self._watch(connection.fileno(), self._receive)

    def _hang_up(self) -> None:
        if self._daemon:
            self._forget(self._daemon.fileno())
            self._daemon.close()
        self._daemon, self._inbox, self._outbox, self._backed_up = None, b"", bytearray(), False

    def _receive(self) -> None:
        assert self._daemon
        try:
            data = self._daemon.recv(1 << 16)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data:
            self._hang_up()
            return
        *lines, self._inbox = (self._inbox + data).split(b"\n")
        for line in lines:
            self._answer(line)
            self._flush()

    def _answer(self, line: bytes) -> None:
        request_id = None
        try:
            request = json.loads(line)
            request_id = request["id"]
            reply = getattr(self, f"op_{request['op']}")(request)
        except Exception as error:  # no request may end the parent of every sandbox
            reply = {"error": str(error) or repr(error)}
        if request_id is not None or reply:
            self._send({"id": request_id, **reply})

    def _send(self, message: Message) -> None:
        if self._daemon:
            self._outbox += json.dumps(message).encode() + b"\n"

    def _flush(self) -> None:
        if not (self._daemon and self._outbox):
            return
        try:
            with suppress(BlockingIOError):
                del self._outbox[: self._daemon.send(self._outbox)]
        except OSError:
            self._hang_up()
        else:
            if self._backed_up != bool(self._outbox):
                self._backed_up = bool(self._outbox)
                self._poll.modify(self._daemon, select.EPOLLIN | (select.EPOLLOUT if self._outbox else 0))

    def _reap(self, wake: int) -> None:
        with suppress(BlockingIOError):
            os.read(wake, 4096)
        while self._by_pid:
            pid, status = os.waitpid(-1, os.WNOHANG)
            if not pid:
                return
            if child := self._by_pid.pop(pid, None):
                del self._children[child.name]
                child.drain()
                self._close_console(child)
                code = os.waitstatus_to_exitcode(status)
                ending = {"exit": child.name, "code": code, "console": child.tail.decode(errors="replace")}
                self._send(ending)
                if not child.killed and not child.name.startswith("helper-"):
                    self._endings[child.name] = ending
                    if len(self._endings) > _ENDINGS_KEPT:
                        del self._endings[next(iter(self._endings))]

    def _read_console(self, child: Child) -> None:
        if child.drain():
            self._paused_consoles.append((time.monotonic() + _CONSOLE_PAUSE, child))
        else:
            self._close_console(child)

    def _close_console(self, child: Child) -> None:
        if child.console is not None:
            self._forget(child.console)
            os.close(child.console)
            child.console = None

    def op_hello(self, request: Message) -> Message:
        self._leftovers.update(request["leftovers"])
        if self._spawner:
            self._spawner.close()
        try:
            self._spawner = Spawner(request["agent"]) if request.get("agent") else None
        except OSError:
            self._spawner = None
        return {
            "version": PROTOCOL_VERSION,
            "pid": os.getpid(),
            "cgroup": self._cgroup,
            "children": {child.name: child.pid for child in self._children.values()},
            "namespaces": self._namespaces,
        }

    def op_namespace(self, request: Message) -> Message:
        if request["name"] not in self._namespaces:
            self._namespaces[request["name"]] = new_network_namespace()
        return {"descriptor": self._namespaces[request["name"]]}

    def op_spawn(self, request: Message) -> Message:
        if request["name"] in self._children:
            raise ValueError(f"{request['name']} is running already")
        namespace = self._namespaces[request["namespace"]] if request.get("namespace") else None
        console, child_end = os.pipe2(os.O_CLOEXEC)
        try:
            pid = self._spawner.spawn(request, namespace, child_end) if self._spawner else None
            child = Child(request["name"], pid or spawn(request, namespace, child_end), console)
        except BaseException:
            os.close(console)
            raise
        finally:
            os.close(child_end)
        os.set_blocking(console, False)
        self._children[child.name] = self._by_pid[child.pid] = child
        self._watch(console, lambda: self._read_console(child), select.EPOLLONESHOT)
        return {"pid": child.pid}

    def op_kill(self, request: Message) -> Message:
        if child := self._children.get(request["name"]):  # unreaped, so the pid is still its own
            child.killed = True
            _kill(child.pid)
        return {}

    def op_ending(self, request: Message) -> Message:
        return {"ending": self._endings.pop(request["name"], None)}

    def op_console(self, request: Message) -> Message:
        if child := self._children.get(request["name"]):
            child.drain()
        return {"console": child.tail.decode(errors="replace") if child else ""}


def _kill(pid: int) -> None:
    """With its process group: bubblewrap's child waits for ever if its parent dies just after the fork."""
    os.kill(pid, signal.SIGKILL)
    with suppress(OSError):  # it may have had no time to make one
        os.killpg(pid, signal.SIGKILL)


def _take_delegated_cgroup() -> str:
    """Move into a leaf, since a cgroup that hands out controllers may hold no process."""
    with open("/proc/self/cgroup") as membership:
        root = "/sys/fs/cgroup" + membership.read().rpartition("0::")[2].strip()
    if not os.path.exists(f"{root}/cgroup.controllers"):
        sys.exit(
            "sandboxd-holder: this host is not on cgroup v2; boot with systemd.unified_cgroup_hierarchy=1"
        )
    os.makedirs(f"{root}/launcher", exist_ok=True)
    with open(f"{root}/launcher/cgroup.procs", "w") as procs:
        procs.write("0")
    return root


def _share_parents_oom_score() -> None:
    """The holder has started this process as one of those that the kernel should take first."""
    with (
        suppress(OSError),
        open(f"/proc/{os.getppid()}/oom_score_adj", "rb") as theirs,
        open("/proc/self/oom_score_adj", "wb", buffering=0) as ours,
    ):
        ours.write(theirs.read())


def main() -> None:
    """`sandboxd-holder SOCKET` under systemd. A `--private` one has no cgroups, and ends with its stdin.

    One for a `--worker` is a child of either.
    """
    if len(sys.argv) < 2 or sys.argv[1].startswith("-"):
        sys.exit("usage: sandboxd-holder SOCKET [--private]; systemd starts it with sandboxd.service")
    path, private, for_worker = sys.argv[1], "--private" in sys.argv[2:], "--worker" in sys.argv[2:]
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    if for_worker:
        _share_parents_oom_score()
    cgroup = None if private or for_worker else _take_delegated_cgroup()
    with socket.socket(socket.AF_UNIX) as listener:
        with suppress(FileNotFoundError):
            os.unlink(path)
        listener.bind(path)
        os.chmod(path, 0o600)
        listener.listen()
        Server(listener, cgroup).serve(sys.stdin.fileno() if private else None)
