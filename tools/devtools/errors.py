"""How the tools report progress and failure."""

import sys
from collections.abc import Callable
from typing import NoReturn


class ToolError(Exception):
    """One line with the cause and the fix, and optionally the end of a log that shows more."""

    def __init__(self, message: str, log: str = "") -> None:
        super().__init__(message)
        self.log = log


def tail(text: str, lines: int = 30) -> str:
    return "\n".join(text.rstrip().splitlines()[-lines:])


def say(message: str) -> None:
    # One write, so that lines from builds running side by side do not interleave.
    sys.stderr.write(f"==> {message}\n")


def exit_with(name: str, main: Callable[[], int], failure: int = 1) -> NoReturn:
    try:
        sys.exit(main())
    except ToolError as error:
        if error.log:
            print("\n".join(f"  | {line}" for line in error.log.splitlines()), file=sys.stderr)
        print(f"{name}: {error}", file=sys.stderr)
    except OSError as error:
        print(f"{name}: {error}", file=sys.stderr)
    except KeyboardInterrupt:
        sys.exit(130)
    sys.exit(failure)
