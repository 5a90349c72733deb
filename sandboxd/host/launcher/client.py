"""The daemon's side of the launcher."""

import asyncio
import itertools
import os
import subprocess
import sys
from collections.abc import AsyncIterator, Mapping, Sequence, Set
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import msgspec

from sandboxd.errors import HostError
from sandboxd.host.launcher import PROTOCOL_VERSION
from sandboxd.host.outbox import Outbox

#: Set by sandboxd.service to the holder's socket.
HOLDER_VARIABLE = "SANDBOXD_HOLDER"
_START_TIMEOUT = 60

Message = dict[str, Any]


@dataclass(frozen=True)
class Ending:
    """`code` is the exit status, or minus the signal. `console` is the end of what the process wrote."""

    code: int
    console: str

    def __str__(self) -> str:
        how = f"was killed by signal {-self.code}" if self.code < 0 else f"exited with status {self.code}"
        last = [line.strip() for line in self.console.splitlines() if line.strip()][-3:]
        return f"{how}: {' | '.join(last)[-600:]}" if last else how


class Process:
    """A child of the launcher. Await `ended` only through `wait`, which shields it from cancellation."""

    def __init__(self, launcher: "Launcher", name: str, pid: int = 0) -> None:
        self._launcher = launcher
        self.name = name
        self.pid = pid
        self._killed = False
        self.ended: asyncio.Future[Ending] = asyncio.get_running_loop().create_future()

    def kill(self) -> None:
        if not (self._killed or self.ended.done()):
            self._killed = True
            self._launcher.post(None, "kill", name=self.name)

    async def wait(self) -> Ending:
        return await asyncio.shield(self.ended)

    async def stop(self) -> Ending:
        """Kill the process and wait until it is reaped: only then are its tap and its uid free."""
        self.kill()
        return await self.wait()

    async def console(self) -> str:
        reply = await self._launcher.call("console", name=self.name)
        return self.ended.result().console if self.ended.done() else str(reply["console"])


class Launcher:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, hello: Message) -> None:
        """`hello` is the launcher's reply to the greeting, which lists the children that it has already."""
        self._writer, self._outbox = writer, Outbox(self._write)
        self._ids = itertools.count(1)
        self._replies: dict[int, asyncio.Future[Message]] = {}
        #: Each spawn's child, by request. The spawn's caller may be gone when it fails.
        self._spawns: dict[int, str] = {}
        self._helpers = itertools.count(1)
        self.pid: int = hello["pid"]
        self.cgroup = Path(hello["cgroup"]) if hello["cgroup"] else None
        self.children: dict[str, Process] = {
            name: Process(self, name, pid) for name, pid in hello["children"].items()
        }
        #: Done once the launcher is gone.
        self.listening = asyncio.create_task(self._listen(reader))

    def post(self, request_id: int | None, op: str, **arguments: object) -> None:
        self._outbox.add(_request(request_id, op, **arguments))

    def _write(self, lines: bytes) -> None:
        if not (self.listening.done() or self._writer.is_closing()):
            self._writer.write(lines)

    async def call(self, op: str, **arguments: object) -> Message:
        if self.listening.done():
            raise _gone()
        self.post(request_id := next(self._ids), op, **arguments)
        if op == "spawn":
            self._spawns[request_id] = str(arguments["name"])
        future = self._replies[request_id] = asyncio.get_running_loop().create_future()
        reply: Message = await future
        if "error" in reply:
            raise HostError(f"the launcher's {op} failed: {reply['error']}")
        return reply

    async def namespace(self, name: str) -> Path:
        """The network namespace of that name, made if need be."""
        reply = await self.call("namespace", name=name)
        return Path(f"/proc/{self.pid}/fd/{reply['descriptor']}")

    async def spawn(
        self,
        name: str,
        argv: Sequence[str],
        *,
        cgroup: Path | None = None,
        namespace: str | None = None,
        cpus: Set[int] = frozenset(),
        uid: int | None = None,
        env: Mapping[str, str] | None = None,
    ) -> Process:
        """Start `argv`, whose first word is a full path. A failure to execute shows as status 127.

        If the call is cancelled, the process stays in `children` until someone stops it.
        """
        process = self.children[name] = Process(self, name)
        try:
            reply = await self.call(
                "spawn",
                name=name,
                argv=list(argv),
                cgroup=cgroup and str(cgroup),
                namespace=namespace,
                cpus=sorted(cpus),
                uid=uid,
                env=env or {},
            )
        except HostError as error:
            self._end(name, Ending(127, str(error)))
            raise
        process.pid = reply["pid"]
        return process

    async def run(
        self,
        argv: Sequence[str],
        *,
        cgroup: Path | None = None,
        namespace: str | None = None,
        cpus: Set[int] = frozenset(),
        env: Mapping[str, str] | None = None,
    ) -> Ending:
        """Run a host program to its end. The daemon is too large to fork cheaply."""
        name = f"helper-{os.getpid()}-{next(self._helpers)}"
        env = env or {"PATH": os.environ.get("PATH", "")}
        try:
            process = await self.spawn(name, argv, cgroup=cgroup, namespace=namespace, cpus=cpus, env=env)
            return await process.wait()
        finally:
            await self.stop(name)

    async def stop(self, name: str) -> None:
        if process := self.children.get(name):
            await process.stop()

    async def ending(self, name: str) -> Ending | None:
        """How a child died by itself before this daemon came, if that is still known."""
        known = (await self.call("ending", name=name))["ending"]
        return Ending(known["code"], known["console"]) if known else None

    async def _listen(self, reader: asyncio.StreamReader) -> None:
        with suppress(ConnectionError):
            while (line := await reader.readline()).endswith(b"\n"):
                message = msgspec.json.decode(line)
                if "exit" in message:
                    self._end(message["exit"], Ending(message["code"], message["console"]))
                    continue
                if (child := self._spawns.pop(message["id"], None)) and "error" in message:
                    self._end(child, Ending(127, message["error"]))
                if (future := self._replies.pop(message["id"], None)) and not future.done():
                    future.set_result(message)
        for future in self._replies.values():
            if not future.done():
                future.set_exception(_gone())
        for name in list(self.children):
            self._end(name, Ending(-9, "the holder stopped"))

    def _end(self, name: str, ending: Ending) -> None:
        if process := self.children.pop(name, None):
            process.ended.set_result(ending)


def _request(request_id: int | None, op: str, **arguments: object) -> bytes:
    return msgspec.json.encode({"id": request_id, "op": op, **arguments}) + b"\n"


def _gone() -> HostError:
    return HostError("the launcher is gone", "see `journalctl -u sandboxd-holder`")


@asynccontextmanager
async def open_launcher(
    runtime_dir: Path, leftovers: Sequence[Path], agent: Path | None = None
) -> AsyncIterator[Launcher]:
    """Join the holder's launcher, or start a private one, which ends with this daemon.

    The launcher deletes `leftovers` when it stops. Given the guest `agent`, it forks through that program.
    """
    async with AsyncExitStack() as stack:
        path = os.environ.get(HOLDER_VARIABLE)
        if path is None:
            path = str(runtime_dir / "launcher.sock")
            child = stack.enter_context(_start_private(path))
            stack.callback(child.terminate)
        yield await stack.enter_async_context(join_launcher(path, leftovers, agent))


@asynccontextmanager
async def join_launcher(path: str, leftovers: Sequence[Path], agent: Path | None) -> AsyncIterator[Launcher]:
    async with AsyncExitStack() as stack:
        reader, writer = await _connect(path)
        stack.callback(writer.close)
        writer.write(_request(0, "hello", leftovers=list(map(str, leftovers)), agent=agent and str(agent)))
        launcher = Launcher(reader, writer, await _read_hello(reader))
        stack.callback(launcher.listening.cancel)
        yield launcher


async def _read_hello(reader: asyncio.StreamReader) -> Message:
    hello: Message = {}
    # An exit that is reported before the reply is of a child that the reply does not list.
    while "id" not in hello:
        try:
            hello = msgspec.json.decode(await reader.readuntil())
        except (ConnectionError, asyncio.IncompleteReadError):
            raise _gone() from None
    if "error" in hello:
        raise HostError(f"the launcher's hello failed: {hello['error']}")
    if hello["version"] != PROTOCOL_VERSION:
        raise HostError(
            f"the running holder speaks protocol {hello['version']}, and this daemon {PROTOCOL_VERSION}",
            "stop sandboxd and start it again, which ends its sandboxes",
        )
    return hello


def launcher_command(path: str, kind: Literal["--private", "--worker"]) -> list[str]:
    package_parent = str(Path(__file__).parents[3])
    code = f"import sys; sys.path.append({package_parent!r}); import {__package__}.server as s; s.main()"
    return [sys.executable, "-I", "-S", "-c", code, path, kind]


def _start_private(path: str) -> "subprocess.Popen[bytes]":
    Path(path).unlink(missing_ok=True)
    return subprocess.Popen(
        launcher_command(path, "--private"), stdin=subprocess.PIPE, start_new_session=True
    )


async def _connect(path: str) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    deadline = asyncio.get_running_loop().time() + _START_TIMEOUT
    while True:
        try:
            return await asyncio.open_unix_connection(path, limit=1 << 24)
        except OSError as error:
            starting = isinstance(error, FileNotFoundError | ConnectionRefusedError)
            if not starting or asyncio.get_running_loop().time() > deadline:
                raise HostError(
                    f"cannot reach the launcher at {path}: {error}", "see `systemctl status sandboxd-holder`"
                ) from None
            await asyncio.sleep(0.02)
