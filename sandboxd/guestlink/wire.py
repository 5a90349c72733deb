"""The wire format, as pure functions. guest/wire.h defines the same for the agent."""

import os
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

from sandboxd.errors import InvalidRequest, LimitExceeded
from sandboxd.guestlink.commands import PIECE as PIECE
from sandboxd.guestlink.commands import Chunk, Exit, Launch
from sandboxd.model.command import CommandProgress
from sandboxd.model.units import KIB

MAGIC = b"SBXD"
VERSION = 1
MAX_REQUEST = 4 << 20
MAX_REPLY = 2 * PIECE + 1024
MAX_COMMAND_ID = 64
MAX_OUTPUT = 256 << 20
MAX_PATH = 4095
MAX_SIGNAL = 64
#: The offset that stands for the present end of a command's stdin.
APPEND = (1 << 64) - 1
#: A read from here leaves a stream out. A lossless one would take it for read.
PAST_THE_END = 1 << 62

HEADER = struct.Struct("<IIQ")
_HELLO = struct.Struct("<4sIQ")
_GREETING = struct.Struct("<4sI")
_REFUSAL = struct.Struct("<II")
_START = struct.Struct("<IIQII")
_START_WITH = struct.Struct("<QII")
_SIZE = struct.Struct("<II")
_DESCRIPTION = struct.Struct("<QQQQQ")
_HOLD = struct.Struct("<QQQ")
_PROGRESS = struct.Struct("<IIIQQQQII")
_STDIN = struct.Struct("<QI")
_FILE_WRITE = struct.Struct("<QII")
_U32 = struct.Struct("<I")
_U64 = struct.Struct("<Q")
_U64_PAIR = struct.Struct("<QQ")

_THEN_WAIT, _MORE_STDIN, _LOSSLESS, _LEND_OVERLAY, _LINGER = 1, 2, 4, 8, 16
_COMPLETE, _KILLED, _OOM_KILLED = 1, 2, 4
_PEAK_SHIFT = 4
_FIRST, _LAST = 1, 2
_KEEP_MODE = (1 << 32) - 1
_MAX_TOOL_ARGUMENTS = 1024
_MAX_BACKSTOP = 1e9
_MAX_OFFSET = (1 << 63) - 1


class Kind(IntEnum):
    HELLO = 1
    PING = 2
    PREPARE = 3
    QUIESCE = 4
    CANCEL = 5
    START = 6
    WAIT = 7
    READ = 8
    STDIN = 9
    SIGNAL = 10
    KILL = 11
    RELEASE = 12
    FILE_WRITE = 13
    FILE_OPEN = 14
    FILE_READ = 15
    FILE_CLOSE = 16
    START_WITH = 17
    RESIZE = 18
    DESCRIBE = 19
    START_WITH_STACK = 20
    MOUNT = 21
    CONNECT = 24
    SEND = 25
    RECEIVE = 26
    CLOSE = 27
    TOOL = 28
    OK = 128
    REFUSED = 129


class Reason(IntEnum):
    MALFORMED = 1
    CANCELLED = 2
    NO_COMMAND = 3
    NO_USER = 4
    NO_GROUP = 5
    CANNOT_BECOME = 6
    BAD_CWD = 7
    FILE_FAILED = 8
    NOT_REGULAR = 9
    PREPARE_FAILED = 10
    TOO_MUCH_MEMORY = 11
    MOUNT_FAILED = 12
    STREAM_FAILED = 15


class Garbage(Exception):
    """The guest sent what no agent would."""


@dataclass(frozen=True, slots=True)
class Refusal:
    """A refusal holds only numbers, so that no text of the guest's reaches a message or a log."""

    reason: Reason
    errno: int

    @property
    def cause(self) -> str:
        return os.strerror(self.errno).lower()


Reply = bytes | Refusal


def frame(kind: int, serial: int, body: bytes) -> bytes:
    return HEADER.pack(len(body), kind, serial) + body


#: Cancels a request that does not exist, so it has no effect and no answer.
NO_OP = frame(Kind.CANCEL, 0, _U64.pack(0))


class ReplyDecoder:
    """Cuts a stream into replies. It holds at most one unfinished frame."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes) -> list[tuple[int, Reply]]:
        buffer = self._buffer
        buffer += data
        replies: list[tuple[int, Reply]] = []
        while len(buffer) >= HEADER.size:
            size, kind, serial = HEADER.unpack_from(buffer)
            if size > MAX_REPLY or kind not in (Kind.OK, Kind.REFUSED):
                raise Garbage(f"a frame of kind {kind} and {size} bytes")
            end = HEADER.size + size
            if len(buffer) < end:
                break
            body = bytes(memoryview(buffer)[HEADER.size : end])
            del buffer[:end]
            replies.append((serial, body if kind == Kind.OK else _decode_refusal(body)))
        return replies


def _decode_refusal(body: bytes) -> Refusal:
    try:
        reason, errno = _REFUSAL.unpack(body)
        return Refusal(Reason(reason), min(errno, 4095))
    except (struct.error, ValueError):
        raise Garbage("a refusal without a known reason") from None


def _string(text: str, what: str) -> bytes:
    try:
        encoded = text.encode("utf-8", "surrogateescape")
    except UnicodeEncodeError:
        raise InvalidRequest(f"{what} is not valid Unicode") from None
    if b"\0" in encoded:
        raise InvalidRequest(f"{what} contains a NUL byte")
    return encoded + b"\0"


def _name(text: str, what: str) -> bytes:
    encoded = _string(text, what)
    if len(encoded) > MAX_PATH + 1:
        raise InvalidRequest(f"{what} is longer than {MAX_PATH} bytes")
    return encoded


def encode_hello(link_id: int) -> bytes:
    return _HELLO.pack(MAGIC, VERSION, link_id)


def decode_greeting(reply: Reply) -> int:
    """The agent's version. A later version may add fields."""
    if isinstance(reply, Refusal) or len(reply) < _GREETING.size or not reply.startswith(MAGIC):
        raise Garbage("something other than a greeting")
    return int(_GREETING.unpack_from(reply)[1])


def encode_names(boot_id: str, hostname: str, workdir: str) -> bytes:
    return _name(boot_id, "the boot id") + _name(hostname, "the hostname") + _name(workdir, "the workdir")


def encode_prepare(time_ns: int, entropy: bytes, names: bytes) -> bytes:
    return struct.pack("<Q32s", time_ns, entropy) + names


def encode_mount(sizes: Sequence[int], folders: Sequence[str]) -> bytes:
    names = b"".join(_name(folder, "a folder of the image") for folder in folders)
    return struct.pack(f"<II{len(sizes)}Q", len(sizes), len(folders), *sizes) + names


def encode_serial(serial: int) -> bytes:
    return _U64.pack(serial)


def is_command_id(text: str) -> bool:
    return 0 < len(text) <= MAX_COMMAND_ID and text.isascii() and "\0" not in text


def encode_command_id(command_id: str) -> bytes:
    if not is_command_id(command_id):
        raise InvalidRequest(f"a command id is 1 to {MAX_COMMAND_ID} ASCII characters")
    return command_id.encode() + b"\0"


def start_kind(launch: Launch) -> Kind:
    """START wherever it will do, since older agents do not know the other kinds."""
    if launch.stack_limit:
        return Kind.START_WITH_STACK
    return Kind.START_WITH if launch.memory_limit or launch.terminal else Kind.START


def encode_start(command_id: str, launch: Launch, *, then_wait: bool) -> bytes:
    """The body of a start request, which carries the first piece of stdin."""
    if not launch.argv:
        raise InvalidRequest("the command is empty", "name a program to run")
    if not 0 <= launch.max_output <= MAX_OUTPUT:
        raise LimitExceeded(f"the output limit must be between 0 and {MAX_OUTPUT} bytes")
    for name in launch.env:
        if not name or "=" in name:
            raise InvalidRequest(f"{name!r} cannot name an environment variable")
    extended = start_kind(launch) is not Kind.START
    more_stdin = launch.keep_stdin or len(launch.stdin) > PIECE
    flags = then_wait * _THEN_WAIT | more_stdin * _MORE_STDIN | launch.lossless * _LOSSLESS
    flags |= launch.lend_overlay * _LEND_OVERLAY | launch.linger * _LINGER
    backstop_ns = int(launch.backstop * 1e9) if 0 < launch.backstop < _MAX_BACKSTOP else 0
    body = b"".join(
        (
            _U64.pack(launch.stack_limit) if launch.stack_limit else b"",
            _START_WITH.pack(launch.memory_limit, *launch.terminal or (0, 0)) if extended else b"",
            encode_command_id(command_id),
            _START.pack(flags, launch.max_output, backstop_ns, len(launch.argv), len(launch.env)),
            _name(launch.cwd, "the working directory"),
            _name(launch.user, "the user"),
            *(_string(argument, "an argument") for argument in launch.argv),
            *(_string(f"{name}={value}", "an environment variable") for name, value in launch.env.items()),
            launch.stdin[:PIECE],
        )
    )
    if len(body) > MAX_REQUEST:
        raise LimitExceeded(
            f"the arguments and environment take more than {MAX_REQUEST >> 20} MiB",
            "pass large data in a file or on stdin",
        )
    return body


def encode_resize(command_id: str, rows: int, columns: int) -> bytes:
    return encode_command_id(command_id) + _SIZE.pack(rows, columns)


def decode_description(body: bytes) -> CommandProgress:
    if len(body) < _DESCRIPTION.size:
        raise Garbage("a short answer about a command")
    pid, terminal, out_at, err_at, running_ns = _DESCRIPTION.unpack_from(body)
    if pid >= 1 << 31 or max(out_at, err_at) > _MAX_OFFSET:
        raise Garbage("an impossible description of a command")
    progress = CommandProgress(pid, bool(terminal), out_at, err_at, running_ns / 1e9)
    if len(body) >= _DESCRIPTION.size + _HOLD.size:
        held_ns, longest_ns, cpu_us = _HOLD.unpack_from(body, _DESCRIPTION.size)
        progress.held, progress.longest_hold, progress.cpu = held_ns / 1e9, longest_ns / 1e9, cpu_us / 1e6
    return progress


def encode_read(command_id: str, stdout_offset: int, stderr_offset: int) -> bytes:
    if not (0 <= stdout_offset <= _MAX_OFFSET and 0 <= stderr_offset <= _MAX_OFFSET):
        raise InvalidRequest("an output offset is out of range", "pass 0, or what the last read returned")
    return encode_command_id(command_id) + _U64_PAIR.pack(stdout_offset, stderr_offset)


def decode_chunk(body: bytes, stdout_offset: int, stderr_offset: int) -> Chunk:
    """The answer to a wait or a read from these offsets."""
    if len(body) < _PROGRESS.size:
        raise Garbage("a short answer about a command")
    flags, code, signal, _, _, out_at, err_at, out_size, err_size = _PROGRESS.unpack_from(body)
    middle = _PROGRESS.size + out_size
    if middle + err_size != len(body):
        raise Garbage("output of the wrong length")
    if not (
        stdout_offset <= out_at <= _MAX_OFFSET - out_size
        and stderr_offset <= err_at <= _MAX_OFFSET - err_size
    ):
        raise Garbage("output from the wrong place")
    if code > 255 or signal > MAX_SIGNAL:
        raise Garbage("an impossible exit status")
    skipped = out_at > stdout_offset or err_at > stderr_offset
    ended = decode_exit(body) if flags & _COMPLETE else None
    if not (ended or out_size or err_size or skipped):
        raise Garbage("an answer with neither output nor an exit")
    stdout, stderr = body[_PROGRESS.size : middle], body[middle:]
    return Chunk(stdout, stderr, out_at + out_size, err_at + err_size, skipped, ended)


def decode_exit(body: bytes) -> Exit:
    """From an answer that `decode_chunk` has accepted. A wait's has the exit, however much output is left."""
    flags, code, signal, wall_ns, cpu_us = _PROGRESS.unpack_from(body)[:5]
    oom_killed, killed = bool(flags & _OOM_KILLED), bool(flags & _KILLED)
    peak_memory = (flags >> _PEAK_SHIFT) * KIB or None
    return Exit(code, signal or None, oom_killed, killed, wall_ns / 1e9, cpu_us / 1e6, peak_memory)


def encode_stdin(command_id: str, offset: int, data: bytes, *, last: bool) -> bytes:
    return encode_command_id(command_id) + _STDIN.pack(offset, last) + data


def decode_stdin_is_open(body: bytes) -> bool:
    return any(body)


def encode_signal(command_id: str, number: int) -> bytes:
    if not 0 <= number <= MAX_SIGNAL:
        raise InvalidRequest(f"there is no signal {number}", f"use 1 to {MAX_SIGNAL}")
    return encode_command_id(command_id) + _U32.pack(number)


def encode_file_write(
    handle: int, path: str, user: str, mode: int | None, data: bytes, *, first: bool, last: bool
) -> bytes:
    if mode is not None and not 0 <= mode <= 0o7777:
        raise InvalidRequest(f"{mode:#o} is not a file mode", "use 0 to 0o7777")
    fixed = _FILE_WRITE.pack(handle, first * _FIRST | last * _LAST, _KEEP_MODE if mode is None else mode)
    return b"".join((fixed, _name(path, "the path"), _name(user, "the user"), data))


def encode_file_open(handle: int, path: str) -> bytes:
    return _U64.pack(handle) + _name(path, "the path")


def decode_file_open(body: bytes) -> tuple[int, int, bytes]:
    """The size, the mode and the first piece."""
    if len(body) < _U64_PAIR.size:
        raise Garbage("a short answer about a file")
    size, mode = _U64_PAIR.unpack_from(body)
    if size > _MAX_OFFSET:
        raise Garbage("an impossible file size")
    return size, mode & 0o7777, body[_U64_PAIR.size :]


def encode_file_read(handle: int, offset: int) -> bytes:
    return _U64_PAIR.pack(handle, offset)


def encode_arguments(arguments: list[str]) -> bytes:
    if len(arguments) > _MAX_TOOL_ARGUMENTS:
        raise LimitExceeded(f"the call has over {_MAX_TOOL_ARGUMENTS} names and values")
    return b"".join(_name(argument, "a name") for argument in arguments)


def encode_port(port: int) -> bytes:
    return _U32.pack(port)
