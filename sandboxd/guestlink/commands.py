"""What goes into a command, and what comes out."""

from collections.abc import Mapping, Sequence

from msgspec import Struct

#: The most of one file or stream that one frame carries.
PIECE = 128 << 10


class Launch(Struct, frozen=True):
    argv: Sequence[str]
    env: Mapping[str, str]
    cwd: str
    #: A name, a uid or `user:group`. Empty is root.
    user: str = ""
    stdin: bytes = b""
    #: Leave stdin open for `write_stdin`.
    keep_stdin: bool = False
    #: Bytes kept of each stream: the first half and the last.
    max_output: int = 1 << 20
    #: Drop nothing: the command blocks while `max_output` bytes are unread.
    lossless: bool = False
    #: Seconds after which the agent kills the tree by itself. Zero is never.
    backstop: float = 0
    #: Bytes for the whole tree. Zero is no limit but the sandbox's.
    memory_limit: int = 0
    #: Rows and columns. All the command's output is then stdout, and its stdin stays open.
    terminal: tuple[int, int] | None = None
    #: Bytes, as `ulimit -Ss` sets it. Zero is the usual 8 MiB.
    stack_limit: int = 0
    #: For the agent's own tool, which reads the root's overlay through descriptors 3 and 4.
    lend_overlay: bool = False
    #: Of a lossless command: keep what its children write shortly after its exit. Older agents do not.
    linger: bool = False
    #: These are the template's own, so only the sandbox's code can have made them unusable.
    default_cwd: bool = False
    default_user: bool = False

    @property
    def long_stdin(self) -> bool:
        # The agent takes a whole piece that leaves stdin open for a promise of another.
        return len(self.stdin) + bool(self.keep_stdin or self.terminal) > PIECE


class Exit(Struct, frozen=True):
    exit_code: int
    signal: int | None
    oom_killed: bool
    #: `kill` or the backstop hit the command while it still ran.
    killed: bool
    #: By the guest's clock, from start to exit.
    seconds: float
    cpu_seconds: float
    #: In bytes. None where the agent cannot tell.
    peak_memory: int | None


class Outcome(Struct, frozen=True):
    exit: Exit
    stdout: bytes
    stderr: bytes
    truncated: bool
    #: The output did not fit in one answer, and is left to `GuestLink.kept_output`.
    left_in_guest: bool = False


class Chunk(Struct, frozen=True):
    stdout: bytes
    stderr: bytes
    #: The offsets to pass to the next read.
    stdout_offset: int
    stderr_offset: int
    #: Output just before this chunk was dropped.
    skipped: bool
    #: Set once all output has been handed over.
    exit: Exit | None
