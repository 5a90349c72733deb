"""What Linux lets a program be given. More is refused here, where execve would make it the code's failure."""

from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from sandboxd.errors import LimitExceeded
from sandboxd.guestlink.commands import Launch
from sandboxd.model.units import KIB, MIB

#: With its NUL. Linux's MAX_ARG_STRLEN.
LONGEST_STRING = 128 * KIB
#: Their pointers and the 4 MiB of a request stay under the 6 MiB that Linux takes at most.
MOST_STRINGS = 250_000
_USUAL_STACK = 8 * MIB
_POINTER = 8
# For the agent's default variables, the program's path and a #! line.
_ADDED = 16 * KIB
_FIX = "pass large data in a file or on stdin"


def measure(argv: Sequence[str], env: Mapping[str, str]) -> int:
    """The bytes that they take on a program's stack. Raises LimitExceeded."""
    if (count := len(argv) + len(env)) > MOST_STRINGS:
        raise LimitExceeded(f"there are over {MOST_STRINGS:,} arguments and environment variables", _FIX)
    total = count * _POINTER
    for index, text in enumerate((*argv, *map("=".join, env.items()))):
        total += (size := len(text.encode(errors="replace")) + 1)
        if size > LONGEST_STRING:
            what = (
                f"argument {index}" if index < len(argv) else f"the variable {text.partition('=')[0][:64]!r}"
            )
            raise LimitExceeded(
                f"{what} takes {size - 1:,} bytes, and Linux allows {LONGEST_STRING - 1:,}", _FIX
            )
    return total


def with_room_for_arguments(launch: Launch) -> Launch:
    """Linux gives them a quarter of the stack limit, so that is raised for the rare command that needs it."""
    needed = 4 * (measure(launch.argv, launch.env) + _ADDED)
    return replace(launch, stack_limit=needed) if needed > (launch.stack_limit or _USUAL_STACK) else launch
