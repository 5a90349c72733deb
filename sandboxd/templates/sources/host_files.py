"""Read the files in which the host's container tools keep their settings."""

import os
import tomllib
from pathlib import Path
from typing import TypeVar

import msgspec

from sandboxd.errors import HostError

T = TypeVar("T")

SYSTEM = Path("/etc/containers")


def home() -> Path:
    return Path(os.path.expanduser("~"))


def own() -> Path:
    """The daemon's user's counterpart of `SYSTEM`."""
    return home() / ".config/containers"


def load(path: Path, kind: type[T], *, toml: bool = False) -> T | None:
    """None if there is no such file. Blocks."""
    try:
        text = path.read_text("utf-8-sig")
        return msgspec.convert(
            tomllib.loads(text) if toml else msgspec.json.decode(text.strip() or "{}"), kind
        )
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError, msgspec.DecodeError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise HostError(f"cannot read {path}: {cause}", "mend that file") from None
