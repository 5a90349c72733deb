"""What the daemon can ask of one sandbox's agent."""

import asyncio
import os
import time
import uuid
from collections.abc import AsyncIterable, Sequence
from contextlib import suppress
from functools import partial
from weakref import WeakValueDictionary

from sandboxd.errors import SandboxdError, SandboxLost
from sandboxd.guestlink import files, refusals, wire
from sandboxd.guestlink.arguments import with_room_for_arguments
from sandboxd.guestlink.channel import Channel
from sandboxd.guestlink.commands import Chunk, Launch, Outcome
from sandboxd.guestlink.dial import Dial
from sandboxd.guestlink.kept import KeptStream
from sandboxd.guestlink.streams import GuestStream, open_stream
from sandboxd.guestlink.wire import Kind, Refusal
from sandboxd.model.command import CommandProgress


class GuestLink:
    """Connects lazily, and carries calls over dropped connections. Any call may be cancelled."""

    def __init__(self, dial: Dial, *, patience: float) -> None:
        self._channel = Channel(dial, patience)
        self._output_limits: dict[str, int] = {}
        self._feeders: dict[str, asyncio.Task[None]] = {}
        #: For each command whose stdin is being sent, how far that has come.
        self.stdin_sent: dict[str, int] = {}
        self._stdin_locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    @property
    def patience(self) -> float:
        """Seconds without a connection or a prompt answer, after which pending calls raise SandboxLost.

        Later calls try again. Setting `patience` starts the count anew.
        """
        return self._channel.patience

    @patience.setter
    def patience(self, seconds: float) -> None:
        self._channel.patience = seconds

    @property
    def reconnects(self) -> int:
        return max(self._channel.connections - 1, 0)

    async def ping(self) -> None:
        if isinstance(reply := await self._channel.call(Kind.PING), Refusal):
            raise refusals.unexpected(reply)

    async def mount(self, sizes: Sequence[int], folders: Sequence[str]) -> None:
        """Give a microVM its root: the layers of these sizes in its drives, and `folders` on top."""
        if isinstance(
            reply := await self._channel.call(Kind.MOUNT, wire.encode_mount(sizes, folders)), Refusal
        ):
            raise refusals.about_mount(reply)

    async def prepare(self, hostname: str, workdir: str) -> None:
        """Give the sandbox fresh entropy, the right time, a boot id, a name and a working directory."""
        # Ahead of `body`, since a bad name must fail this call and not a resend.
        names = wire.encode_names(str(uuid.uuid4()), hostname, workdir)

        def body() -> bytes:
            return wire.encode_prepare(time.time_ns(), os.urandom(32), names)

        if isinstance(reply := await self._channel.call(Kind.PREPARE, body), Refusal):
            raise refusals.about_directory(reply, workdir)

    async def quiesce(self) -> None:
        """Release every command, end every transfer and sync, as before a template's snapshot."""
        self._output_limits.clear()
        if isinstance(reply := await self._channel.call(Kind.QUIESCE), Refusal):
            raise refusals.unexpected(reply)

    async def run(self, command_id: str, launch: Launch, *, whole: bool = True) -> Outcome:
        """`start` and `wait` in one round trip."""
        return await self._collect(command_id, await self._start(command_id, launch, then_wait=True), whole)

    async def start(self, command_id: str, launch: Launch) -> None:
        """Start a command, unless the sandbox already has one with this id."""
        await self._start(command_id, launch, then_wait=False)

    async def wait(self, command_id: str, *, whole: bool = True) -> Outcome:
        """Wait for the exit; repeatable until `release`. A lossless command's output is left to `read`.

        Without `whole`, large output is left in the guest.
        """
        body = await self._ask(command_id, Kind.WAIT, wire.encode_command_id(command_id), prompt=False)
        return await self._collect(command_id, body, whole)

    def kept_output(self, command_id: str) -> tuple[KeptStream, KeptStream]:
        """The stdout and the stderr of a command that has ended."""
        limit = self._output_limits.get(command_id, wire.MAX_OUTPUT)
        stream = partial(
            KeptStream, partial(self._read, command_id, prompt=True), self._too_much_output, limit
        )
        return stream(stderr=False), stream(stderr=True)

    async def unread(self, command_id: str) -> int:
        """The most that either stream of a lossless command holds, up to a piece. This does not wait."""
        at = await self.describe(command_id)
        body = wire.encode_read(command_id, at.stdout_offset, at.stderr_offset)
        request = self._channel.submit(Kind.READ, body, prompt=False)
        try:
            # The agent answers a read only after the requests that came with it.
            await self.ping()
            await self.ping()
            if not request.answer.done() or isinstance(reply := await self._channel.result(request), Refusal):
                return 0
        finally:
            self._channel.abandon(request)
        chunk = self._decode(reply, at.stdout_offset, at.stderr_offset)
        return max(len(chunk.stdout), len(chunk.stderr))

    async def read(self, command_id: str, stdout_offset: int, stderr_offset: int) -> Chunk:
        """Wait for output past these offsets, or for the exit."""
        return await self._read(command_id, stdout_offset, stderr_offset, prompt=False)

    def feed(self, command_id: str, launch: Launch) -> None:
        """Send the part of stdin that did not fit in the start request. The agent skips what it has had."""
        if launch.long_stdin and command_id not in self._feeders:
            self._feeders[command_id] = asyncio.create_task(self._feed(command_id, launch))

    async def fed(self, command_id: str) -> None:
        if (feeder := self._feeders.get(command_id)) is not None:
            await asyncio.wait([feeder])

    async def write_stdin(self, command_id: str, data: bytes, *, close: bool = False) -> None:
        """Return once the data is in the command's pipe, or the command has closed it."""
        async with self._stdin_locks.setdefault(command_id, asyncio.Lock()):
            await self.fed(command_id)
            await self._send_stdin(command_id, data, 0, append=True, close=close)

    async def signal(self, command_id: str, number: int) -> None:
        """Signal the process group of a command that still runs."""
        await self._ask(command_id, Kind.SIGNAL, wire.encode_signal(command_id, number))

    async def resize(self, command_id: str, rows: int, columns: int) -> None:
        """Resize the command's terminal, if it has one."""
        await self._ask(command_id, Kind.RESIZE, wire.encode_resize(command_id, rows, columns))

    async def describe(self, command_id: str) -> CommandProgress:
        body = await self._ask(command_id, Kind.DESCRIBE, wire.encode_command_id(command_id))
        try:
            return wire.decode_description(body)
        except wire.Garbage as garbage:
            raise self._channel.close_as_broken(garbage) from None

    async def kill(self, command_id: str) -> None:
        """Kill the command's whole tree, or what is left of it."""
        await self._ask(command_id, Kind.KILL, wire.encode_command_id(command_id))

    def release(self, command_id: str) -> None:
        """Forget a command. A command that still runs goes on, with stdin closed and output discarded."""
        self._output_limits.pop(command_id, None)
        if (feeder := self._feeders.pop(command_id, None)) is not None:
            feeder.cancel()
        if wire.is_command_id(command_id):
            self._channel.notify(Kind.RELEASE, wire.encode_command_id(command_id))

    async def write_file(
        self, path: str, chunks: AsyncIterable[bytes], *, mode: int | None = None, user: str = ""
    ) -> int:
        """Replace a file atomically, and return its size. `user` will own it and any new parents."""
        return await files.write_file(self._channel, path, chunks, mode, user)

    async def open_file(self, path: str) -> files.GuestFile:
        return await files.open_file(self._channel, path)

    async def connect(self, port: int) -> GuestStream:
        """To a TCP port on the sandbox's loopback."""
        explain = partial(refusals.about_port, port=port)
        return await open_stream(self._channel, Kind.CONNECT, wire.encode_port(port), explain)

    async def start_tool(self, arguments: list[str]) -> GuestStream:
        """The stdin and stdout of the agent's own program."""
        return await open_stream(
            self._channel, Kind.TOOL, wire.encode_arguments(arguments), refusals.about_tool
        )

    def drop_connection(self) -> None:
        """Abort the socket. Pending calls carry on over a new one."""
        self._channel.drop_connection()

    def close(self, error: SandboxdError | None = None) -> None:
        """Make pending and later calls raise `error`."""
        self._channel.close(error or SandboxLost("the link to the sandbox is closed"))

    async def _ask(self, command_id: str, kind: Kind, body: bytes, *, prompt: bool = True) -> bytes:
        if isinstance(reply := await self._channel.call(kind, body, prompt=prompt), Refusal):
            raise refusals.about_command(reply, command_id)
        return reply

    async def _start(self, command_id: str, launch: Launch, *, then_wait: bool) -> bytes:
        launch = with_room_for_arguments(launch)
        body = wire.encode_start(command_id, launch, then_wait=then_wait)
        request = self._channel.submit(wire.start_kind(launch), body, prompt=not then_wait)
        self._output_limits.setdefault(command_id, launch.max_output)
        self.feed(command_id, launch)
        if isinstance(reply := await self._channel.result(request), Refusal):
            if reply.reason is not wire.Reason.NO_COMMAND:
                self.release(command_id)
            if stand_in := refusals.failing_instead(reply, launch):
                return await self._start(command_id, stand_in, then_wait=then_wait)
            raise refusals.about_start(reply, command_id, launch.user, launch.cwd)
        return reply

    async def _feed(self, command_id: str, launch: Launch) -> None:
        """Send the rest of a large stdin, while another task reads the output."""
        # Whatever fails here fails the calls that wait for the command as well.
        with suppress(SandboxdError):
            close = not (launch.keep_stdin or launch.terminal)
            await self._send_stdin(command_id, launch.stdin, wire.PIECE, append=False, close=close)
        self._feeders.pop(command_id, None)

    async def _send_stdin(
        self, command_id: str, data: bytes, skip: int, *, append: bool, close: bool
    ) -> None:
        try:
            # Unless it closes stdin, the last piece is short or empty: a whole one promises another.
            for start in range(skip, max(len(data) + (not close), 1), wire.PIECE):
                self.stdin_sent[command_id], end = start, start + wire.PIECE
                offset = wire.APPEND if append else start
                body = wire.encode_stdin(command_id, offset, data[start:end], last=close and end >= len(data))
                if not wire.decode_stdin_is_open(await self._ask(command_id, Kind.STDIN, body, prompt=False)):
                    return
        finally:
            self.stdin_sent.pop(command_id, None)

    async def _read(self, command_id: str, stdout_offset: int, stderr_offset: int, *, prompt: bool) -> Chunk:
        body = wire.encode_read(command_id, stdout_offset, stderr_offset)
        reply = await self._ask(command_id, Kind.READ, body, prompt=prompt)
        return self._decode(reply, stdout_offset, stderr_offset)

    def _decode(self, body: bytes, stdout_offset: int, stderr_offset: int) -> Chunk:
        try:
            return wire.decode_chunk(body, stdout_offset, stderr_offset)
        except wire.Garbage as garbage:
            raise self._channel.close_as_broken(garbage) from None

    async def _collect(self, command_id: str, answer: bytes, whole: bool) -> Outcome:
        """From the answer that told of the exit."""
        chunk = self._decode(answer, 0, 0)
        if max(len(chunk.stdout), len(chunk.stderr)) > self._output_limits.get(command_id, wire.MAX_OUTPUT):
            raise self._too_much_output()
        if chunk.exit:
            return Outcome(chunk.exit, chunk.stdout, chunk.stderr, chunk.skipped)
        if not whole:
            return Outcome(wire.decode_exit(answer), b"", b"", False, left_in_guest=True)
        out, err = self.kept_output(command_id)
        stdout, stderr = await out.read_all(), await err.read_all()
        return Outcome(wire.decode_exit(answer), stdout, stderr, out.truncated or err.truncated)

    def _too_much_output(self) -> SandboxdError:
        return self._channel.close_as_broken(wire.Garbage("more output than it was told to keep"))
