"""A guest's command: a few lines of `sh` that mean here what they mean in a real sandbox.

Statements are parted by `;`, and may end in `>FILE`, `>>FILE` or `>&2`. `$NAME` is expanded, quoted or not.
There are `echo`, `cat [FILE]`, `wc -c`, `sha256sum`, `head -c N /dev/zero`, `sleep`, `exit`,
`true`, `false`, `hostname`, and `reboot`, which crashes the guest. `python3` does nothing, for the
template's warm-up, and the agent's `--changes` gives a layer. Any other program gives 127.
A command is plain data, so a copy of a guest carries it on.
"""

import hashlib
import posixpath
import shlex
from collections import deque
from string import Template

from tests.support.images import entry, tar

PIPE = 64 << 10


class Crash(Exception):
    """The guest's own code has brought it down."""


class Stream:
    def __init__(self, max_output, lossless):
        self.data = bytearray()
        self.acknowledged = 0
        self.lossless = lossless
        self._head = 0 if lossless else max_output // 2
        self._ring = max(max_output, 1024) if lossless else max_output - self._head

    @property
    def blocked(self):
        return self.lossless and len(self.data) - self.acknowledged > self._ring + PIPE

    def span(self, offset):
        """Where the kept output at or after `offset` begins, and where it ends."""
        total = min(len(self.data), self.acknowledged + self._ring) if self.lossless else len(self.data)
        if offset >= total:
            return offset, offset
        if total <= self._head + self._ring:
            return offset, total
        return (offset, self._head) if offset < self._head else (max(offset, total - self._ring), total)


class Command:
    """Times are on the guest's own clock."""

    def __init__(self, argv, env, cwd, max_output, lossless, now, backstop):
        self.argv, self.env, self.cwd = argv, env, cwd
        self.streams = Stream(max_output, lossless), Stream(max_output, lossless)
        self.unread, self.received, self.stdin_ended = bytearray(), 0, False
        self.began, self.ended, self.backstop_at = now, None, now + backstop if backstop else None
        self.exit_code, self.signal, self.killed = 0, 0, False
        self.wakes_at = None
        self._gathered = bytearray()
        if argv[1:2] == ["-c"] and argv[0].endswith("sh"):
            self._statements = deque(filter(None, map(_words, argv[2].split(";"))))
        else:
            self._statements = deque([argv])

    @property
    def running(self):
        return self.ended is None

    def feed(self, offset, data, last):
        if self.running and not self.stdin_ended and offset <= self.received:
            new = data[self.received - offset :]
            self.unread += new
            self.received += len(new)
            self.stdin_ended = last

    def end(self, now, signal=0):
        if self.running:
            self.ended, self.signal, self.wakes_at, self.backstop_at = now, signal, None, None
            self.exit_code = 128 + signal if signal else self.exit_code
            self.unread.clear()

    def kill(self, now):
        self.killed |= self.running
        self.end(now, 9)

    def advance(self, guest, now):
        """Run until it ends or has to wait. A real guest runs on through a stall of the daemon's loop."""
        while self.wakes_at and self.wakes_at < min(now, self.backstop_at or now):
            self._advance(guest, self.wakes_at)
        self._advance(guest, now)

    def _advance(self, guest, now):
        while self.running and not any(stream.blocked for stream in self.streams):
            if not self._statements:
                self.end(now)
            elif self._run(guest, now, self._statements[0]):
                self._statements.popleft()
            else:
                break
        if self.backstop_at and now >= self.backstop_at:
            self.kill(now)

    def _run(self, guest, now, words):
        """Whether the statement is over."""
        words = [Template(word).safe_substitute(self.env) if "$" in word else word for word in words]
        target = words.pop() if words[-1].startswith(">") else ""
        output, done, self.exit_code = b"", True, 0
        match words:
            case ["echo", *rest]:
                output = " ".join(rest).encode() + b"\n"
            case ["hostname"]:
                output = guest.hostname.encode() + b"\n"
            case ["cat", name] if (path := posixpath.join(self.cwd, name)) in guest.files:
                output = guest.files[path]
            case ["cat"] if not target:
                output, self.unread, done = self.unread, bytearray(), self.stdin_ended
            case ["cat"] | ["wc", "-c"] | ["sha256sum"]:
                self._gathered += self.unread
                self.unread.clear()
                if not self.stdin_ended:
                    return False
                output, self._gathered = _digest(words[0], bytes(self._gathered)), bytearray()
            case ["head", "-c", size, "/dev/zero"]:
                output = bytes(int(size))
            case ["sleep", seconds]:
                self.wakes_at = self.wakes_at or now + float(seconds)
                if done := now >= self.wakes_at:
                    self.wakes_at = None
            case ["exit", code]:
                self.exit_code = int(code)
                self.end(now)
            case ["true" | "python3", *_]:
                pass
            case ["/proc/self/exe", "--rehearse"]:
                pass
            case ["false"] | ["cat", _]:
                self.exit_code = 1
            case ["/proc/self/exe", "--changes"]:
                changed = sorted(guest.files.items() - guest.lower.items())
                output = tar(*(entry(path.lstrip("/"), data) for path, data in changed))
            case ["reboot", *_]:
                raise Crash
            case _:
                output, target, self.exit_code = f"{words[0]}: not found\n".encode(), ">&2", 127
        if target in ("", ">&2"):
            self.streams[bool(target)].data += output
        else:
            path = posixpath.join(self.cwd, target.lstrip(">"))
            guest.files[path] = (guest.files.get(path, b"") if target.startswith(">>") else b"") + output
        return done


def _words(statement):
    return shlex.split(statement) if "'" in statement or '"' in statement else statement.split()


def _digest(program, data):
    if program == "cat":
        return data
    return (f"{len(data)}\n" if program == "wc" else f"{hashlib.sha256(data).hexdigest()}  -\n").encode()
