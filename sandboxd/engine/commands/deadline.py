"""Fair time-outs: what the host takes from a command does not count against it."""

from enum import Enum

from msgspec import Struct

from sandboxd.model.command import CommandProgress
from sandboxd.model.units import MIB

# Checks come ever closer together as a starved command nears its time-out.
_SHORTEST_STEP = 0.01
# Bytes a second, more than a daemon passes on. Output is charged at this rate, so that a flood ends.
_FASTEST_READER = 256 * MIB


class Verdict(Enum):
    TIMED_OUT = "timed out"
    OVERLOADED = "overloaded"


class Deadline(Struct, frozen=True):
    timeout: float
    #: The most that the host may take before the command is given up.
    cap: float

    @classmethod
    def of(cls, timeout: float, max_host_delay: float) -> "Deadline":
        return cls(timeout, max(timeout, max_host_delay))

    @property
    def backstop(self) -> float:
        """When the agent ends the command by itself, should no daemon be there to do it."""
        return 2 * self.timeout + self.cap + 1

    def judge(self, elapsed: float, taken: float) -> Verdict | float:
        """A verdict, or the seconds until there can be one."""
        left = self.timeout - (elapsed - taken)
        if left <= 0:
            return Verdict.TIMED_OUT
        if taken > self.cap:
            return Verdict.OVERLOADED
        return max(min(left, self.cap - taken), _SHORTEST_STEP)


def excused(progress: CommandProgress, seconds: float, vcpus: int) -> float:
    """How much of `seconds` a command spent doing nothing but wait for its stdin or for its reader."""
    # One of its processes may have worked on while another was blocked.
    busy = max(progress.cpu / vcpus, (progress.stdout_offset + progress.stderr_offset) / _FASTEST_READER)
    return max(0.0, min(progress.held or 0.0, seconds - busy))
