"""A guest, whose agent speaks docs/guest-agent.md's protocol as the first release's agent does.

It does not use the daemon's encoders, so that a change to those cannot pass unseen.
"""

import asyncio
import errno
import pickle
import struct
import time
from contextlib import suppress

from sandboxd.guestlink.wire import Kind, Reason
from tests.support.memory.shell import PIPE, Command, Crash

PANIC = "Kernel panic"
_PIECE = 128 << 10
_HEADER = struct.Struct("<IIQ")
_APPEND = (1 << 64) - 1
_THEN_WAIT, _MORE_STDIN, _LOSSLESS = 1, 2, 4
_SIGNALS_IGNORED = {0, 17, 18, 19, 23, 28}
_HANDLERS = {kind.value: kind.name for kind in Kind}
_SAVED = ("files", "lower", "commands", "hostname", "started", "_link", "_highest", "_reading", "_writing")


class _Refused(Exception):
    pass


class _Request:
    def __init__(self, serial, body, repeated):
        self.serial, self.repeated, self._body, self._at = serial, repeated, body, 0

    def numbers(self, layout):
        self._at += (size := struct.calcsize("<" + layout))
        return struct.unpack_from("<" + layout, self._body, self._at - size)

    def text(self):
        start, self._at = self._at, self._body.index(0, self._at) + 1
        return self._body[start : self._at - 1].decode(errors="surrogateescape")

    def rest(self):
        return self._body[self._at :]


class Guest:
    def __init__(self, name, steps, on_exit, saved=None):
        self.name, self.hostname, self.balloon = name, "", 0
        #: Bytes by absolute path.
        self.files = {}
        #: The files as its image has them.
        self.lower = {}
        #: The layers that it can mount.
        self.drives = []
        #: By id, until they are released.
        self.commands = {}
        #: How many commands it has started.
        self.started = 0
        self._steps, self._on_exit = steps, on_exit
        self._link, self._highest, self._reading, self._writing = None, 0, {}, {}
        self._writer = self._timer = self._stopped_at = None
        self._waiters = {}
        self._runs = asyncio.Event()
        self._runs.set()
        state = pickle.loads(saved) if saved else {"now": 1.0}
        self._born = time.monotonic() - state.pop("now")
        vars(self).update(state)
        self._settle()

    @property
    def now(self):
        """The guest's clock stands still while the guest does."""
        return (self._stopped_at or time.monotonic()) - self._born

    @property
    def stopped(self):
        return self._stopped_at is not None

    def save(self):
        return pickle.dumps({"now": self.now} | {name: getattr(self, name) for name in _SAVED})

    def stop(self):
        """It answers nothing, and its commands stand still, until `run_on`."""
        self._stopped_at = self._stopped_at or time.monotonic()
        self._runs.clear()
        self._settle()

    def run_on(self):
        self._born, self._stopped_at = time.monotonic() - self.now, None
        self._runs.set()
        self._settle()

    def drop_connection(self):
        if self._writer:
            self._writer.transport.abort()
        self._writer, self._waiters = None, {}

    def die(self, code=-9, console=""):
        """The VMM exits."""
        self.stop()
        self.drop_connection()
        self._runs.set()
        self._on_exit(code, console)

    def crash(self):
        self.die(0, PANIC)

    async def serve(self, reader, writer):
        self.drop_connection()
        self._writer = writer
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            while self._writer is writer:
                size, kind, serial = _HEADER.unpack(await reader.readexactly(_HEADER.size))
                body = await reader.readexactly(size)
                try:
                    await self._steps.at(f"agent.{_HANDLERS.get(kind)}", self.name)
                except ConnectionError:
                    raise
                except Exception:
                    self.die()
                await self._runs.wait()
                if self._writer is writer:
                    self._handle(kind, serial, body)
        if self._writer is writer:
            self.drop_connection()

    def _handle(self, kind, serial, body):
        request = _Request(serial, body, serial <= self._highest)
        self._highest = max(self._highest, serial)
        handler = getattr(self, f"_on_{_HANDLERS.get(kind, '').lower()}", None)
        try:
            if handler is None:
                raise _Refused(Reason.MALFORMED, errno.ENOSYS)
            if (answer := handler(request)) is not None:
                self._reply(serial, answer)
        except _Refused as refusal:
            self._refuse(serial, *refusal.args)
        self._settle()

    def _reply(self, serial, body, kind=Kind.OK):
        if self._writer and not self._writer.is_closing():
            self._writer.write(_HEADER.pack(len(body), kind, serial) + body)

    def _refuse(self, serial, reason, number=0):
        self._reply(serial, struct.pack("<II", reason, number), Kind.REFUSED)

    def _settle(self):
        """Run the commands as far as they go, and answer whoever waits for that."""
        if self._timer:
            self._timer.cancel()
        if self.stopped:
            return
        now, running = self.now, [command for command in self.commands.values() if command.running]
        try:
            for command in running:
                command.advance(self, now)
        except Crash:
            self.crash()
            return
        for serial, (_, answer) in list(self._waiters.items()):
            if (body := answer()) is not None:
                del self._waiters[serial]
                self._reply(serial, body)
        if times := [at for command in running for at in (command.wakes_at, command.backstop_at) if at]:
            self._timer = asyncio.get_running_loop().call_later(min(times) - now, self._settle)

    def _find(self, request):
        if (command := self.commands.get(request.text())) is None:
            raise _Refused(Reason.NO_COMMAND)
        return command

    def _release(self, command_id):
        command = self.commands.pop(command_id, None)
        for serial in [serial for serial, (other, _) in self._waiters.items() if other is command]:
            del self._waiters[serial]
            self._refuse(serial, Reason.NO_COMMAND)

    def _on_hello(self, request):
        if (link := request.numbers("4sIQ")[2]) != self._link:
            self._link, self._highest, self._reading, self._writing = link, 0, {}, {}
        return b"SBXD" + struct.pack("<I", 1)

    def _on_ping(self, request):
        return b""

    def _on_mount(self, request):
        count, _ = request.numbers("II")
        assert list(request.numbers(f"{count}Q")) == list(map(len, self.drives))
        if not request.repeated:
            assert not self.lower, "a guest was given a second root"
            for layer in self.drives:
                self.lower |= pickle.loads(layer)
            self.files = dict(self.lower)
        return b""

    def _on_prepare(self, request):
        request.numbers("Q32s"), request.text()
        self.hostname = request.text()
        return b""

    def _on_quiesce(self, request):
        for command_id in () if request.repeated else list(self.commands):
            self._release(command_id)
        return b""

    def _on_cancel(self, request):
        if self._waiters.pop(serial := request.numbers("Q")[0], None):
            self._refuse(serial, Reason.CANCELLED)

    def _on_start_with(self, request):
        """There are no terminals and no memory limits."""
        request.numbers("QII")
        return self._on_start(request)

    def _on_start(self, request):
        command_id = request.text()
        flags, max_output, backstop_ns, argc, envc = request.numbers("IIQII")
        cwd, user = request.text(), request.text()
        argv = [request.text() for _ in range(argc)]
        env = dict(request.text().split("=", 1) for _ in range(envc))
        if user not in ("", "nobody") and not user.isdigit():
            raise _Refused(Reason.NO_USER)
        if not request.repeated and command_id not in self.commands:
            command = Command(argv, env, cwd, max_output, flags & _LOSSLESS, self.now, backstop_ns / 1e9)
            command.feed(0, request.rest(), not flags & _MORE_STDIN)
            self.commands[command_id] = command
            self.started += 1
        if (command := self.commands.get(command_id)) is None:
            raise _Refused(Reason.NO_COMMAND)
        return self._await_exit(request, command) if flags & _THEN_WAIT else b""

    def _await_exit(self, request, command):
        self._waiters[request.serial] = command, lambda: None if command.running else _progress(command)

    def _on_wait(self, request):
        self._await_exit(request, self._find(request))

    def _on_read(self, request):
        command, offsets = self._find(request), request.numbers("QQ")
        for stream, offset in zip(command.streams, offsets, strict=True):
            if stream.lossless:
                stream.acknowledged = max(stream.acknowledged, min(offset, len(stream.data)))
        self._waiters[request.serial] = command, lambda: _progress(command, offsets)

    def _on_stdin(self, request):
        command, (offset, last) = self._find(request), request.numbers("QI")
        if not request.repeated:
            command.feed(command.received if offset == _APPEND else offset, request.rest(), bool(last))

        def written():
            is_open = command.running and not command.stdin_ended
            return None if len(command.unread) > PIPE else struct.pack("<I", is_open)

        self._waiters[request.serial] = command, written

    def _on_signal(self, request):
        command, (number,) = self._find(request), request.numbers("I")
        if not request.repeated and number not in _SIGNALS_IGNORED:
            command.end(self.now, number)
        return b""

    def _on_kill(self, request):
        command = self._find(request)
        if not request.repeated:
            command.kill(self.now)
        return b""

    def _on_release(self, request):
        if not request.repeated:
            self._release(request.text())

    def _on_resize(self, request):
        self._find(request)
        return b""

    def _on_describe(self, request):
        command = self._find(request)
        running_ns = max(int((self.now - command.began) * 1e9), 1) if command.running else 0
        return struct.pack("<5Q", 2, 0, *(stream.acknowledged for stream in command.streams), running_ns)

    def _on_file_write(self, request):
        (handle, flags, _), path, _ = request.numbers("QII"), request.text(), request.text()
        if not request.repeated:
            self._writing.setdefault(handle, bytearray()).extend(request.rest())
            if flags & 2:
                self.files[path] = bytes(self._writing.pop(handle))
        return b""

    def _on_file_open(self, request):
        (handle,), path = request.numbers("Q"), request.text()
        if (data := self.files.get(path)) is None:
            raise _Refused(Reason.FILE_FAILED, errno.ENOENT)
        if len(data) >= _PIECE:
            self._reading[handle] = data
        return struct.pack("<QQ", len(data), 0o644) + data[:_PIECE]

    def _on_file_read(self, request):
        handle, offset = request.numbers("QQ")
        if handle not in self._reading:
            raise _Refused(Reason.FILE_FAILED, errno.EBADF)
        return self._reading[handle][offset : offset + _PIECE]

    def _on_file_close(self, request):
        (handle,) = request.numbers("Q")
        self._reading.pop(handle, None)
        self._writing.pop(handle, None)


def _progress(command, offsets=None):
    """The answer to a read from `offsets`, or to a wait. None while there is nothing to tell."""
    complete, news, starts, pieces = not command.running, False, [], []
    for stream, offset in zip(command.streams, offsets or (0, 0), strict=True):
        left_to_reads = stream.lossless and offsets is None
        start, end = (0, 0) if left_to_reads else stream.span(offset)
        starts.append(start)
        pieces.append(stream.data[start : min(end, start + _PIECE)])
        news |= end != offset
        complete &= left_to_reads or start + len(pieces[-1]) >= len(stream.data)
    if not (complete or news):
        return None
    wall_ns = 0 if command.running else int((command.ended - command.began) * 1e9)
    head = (complete | command.killed << 1, command.exit_code, command.signal, wall_ns, 0)
    return struct.pack("<IIIQQQQII", *head, *starts, *map(len, pieces)) + b"".join(pieces)
