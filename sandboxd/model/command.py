"""Commands and their results."""

from typing import Annotated

from msgspec import Meta, Struct

from sandboxd.model.sandbox import DiskSize, Labels, MemorySize, RequestId, Seconds, Vcpus
from sandboxd.model.text import Argument, Name, VariableName
from sandboxd.model.units import MIB, TIB

#: An argv, or a line for `sh -c`.
CommandLine = Annotated[list[Argument], Meta(min_length=1)] | Argument
MAX_OUTPUT_LIMIT = 32 * MIB
#: The keys of a complete `timing`.
CAUSES = (
    "guest",
    "run_queue",
    "throttled",
    "page_fault",
    "kvm_exit",
    "device_io",
    "guest_idle",
    "dispatch",
    "unattributed",
)
#: Keys that `timing` has only where they took time.
MEMORY_CAUSES = ("wake", "memory_pressure")


class ExecRequest(Struct, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """Run a command. Sending the same `id` again joins the first run and starts no other.

    Time that the host takes from the command does not count against `timeout`, unless `wall_clock` is set.
    `memory_limit` is for the command's whole tree; more than the sandbox can give is an error.
    `stack_limit` is for each of its processes, as `ulimit -s` sets it, and 8 MiB unless given.
    """

    command: CommandLine
    id: RequestId | None = None
    env: dict[VariableName, Argument] = {}
    cwd: Argument | None = None
    user: Argument | None = None
    stdin: bytes = b""
    timeout: Seconds | None = None
    wall_clock: bool = False
    max_output: Annotated[int, Meta(ge=2, le=MAX_OUTPUT_LIMIT)] | None = None
    memory_limit: Annotated[int, Meta(ge=MIB, le=8 * TIB)] | None = None
    stack_limit: Annotated[int, Meta(ge=MIB, le=8 * TIB)] | None = None


class RunRequest(ExecRequest, kw_only=True):
    """Run a command in a sandbox of its own, made from `template` or `image`."""

    template: Name = "python"
    image: Name | None = None
    labels: Labels = {}
    #: As in a create.
    vcpus: Vcpus | None = None
    memory: MemorySize | None = None
    disk: DiskSize | None = None


class TerminalSize(Struct, forbid_unknown_fields=True):
    rows: Annotated[int, Meta(ge=1, le=65535)]
    columns: Annotated[int, Meta(ge=1, le=65535)]


class StartRequest(ExecRequest, kw_only=True):
    """Run a command in the background, with no time-out unless one is given.

    With `lossless`, output is never cut: the command blocks until its output has been read.
    With `linger` too, output goes on for up to 2 s after the exit, while children such as `tee` hold it open.
    With a `terminal`, all output is stdout, and stdin stays open.
    """

    keep_stdin: bool = False
    lossless: bool = False
    linger: bool = False
    terminal: TerminalSize | None = None


class CommandStarted(Struct):
    id: str


class CommandProgress(Struct):
    """`pid` is in the sandbox, and 0 if it never started. The offsets are where the last read began."""

    pid: int = 0
    terminal: bool = False
    stdout_offset: int = 0
    stderr_offset: int = 0
    #: Seconds, by the guest's clock. Zero once it has ended.
    running_for: float = 0.0
    #: Seconds for which it stood waiting for the daemon to send stdin or take output, and the longest such
    #: wait. Counted only with a time-out, and None from the first release's agent.
    held: float | None = None
    longest_hold: float = 0.0
    #: Seconds on CPUs, given once `held` is above zero.
    cpu: float = 0.0


class RunningCommand(Struct):
    """`program` is only a name, since arguments may hold secrets. `running_for` is in seconds."""

    id: str
    program: str
    running_for: float


class RunningCommands(Struct):
    commands: list[RunningCommand]


class SignalRequest(Struct, forbid_unknown_fields=True):
    signal: Annotated[int, Meta(ge=1, le=64)]


class ExecResult(Struct, kw_only=True):
    """What a command did.

    `exit_code` is 128 + N after signal N. `duration` is its wall time at the daemon, and `timing` splits
    that into causes. A cause that could not be measured is left out, and `timing_partial` is then set.
    `overlapped` means that another command ran in the sandbox meanwhile, and shares in `timing`.
    `cpu_time` is the seconds that it and its children spent on CPUs, as the guest counts them.
    `peak_memory` is the most bytes that it, or one child that it waited for, had resident.
    """

    exit_code: int
    stdout: bytes = b""
    stderr: bytes = b""
    signal: int | None = None
    timed_out: bool = False
    oom_killed: bool = False
    crashed: bool = False
    truncated: bool = False
    duration: float = 0.0
    timing: dict[str, float] = {}
    timing_partial: bool = False
    overlapped: bool = False
    cpu_time: float | None = None
    peak_memory: int | None = None

    @property
    def ok(self) -> bool:
        return self.exit_code == 0 and not (self.timed_out or self.crashed)


class Output(Struct, kw_only=True):
    """A piece of a command's output. Ask for the next from its offsets; the last one carries `result`.

    `skipped` means that output before this piece was cut before anyone read it.
    """

    stdout: bytes = b""
    stderr: bytes = b""
    stdout_offset: int = 0
    stderr_offset: int = 0
    skipped: bool = False
    result: ExecResult | None = None
