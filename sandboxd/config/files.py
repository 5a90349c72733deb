"""Read `sandboxd.toml` and its drop-ins, however an editor saved them."""

import json
import os
import re
from pathlib import Path
from typing import Any

try:
    import tomli
except ImportError:  # `sandboxctl config check` also runs without the daemon's extra
    import tomllib as tomli  # type: ignore[no-redef]

from sandboxd.config.parse import merge, parse_config
from sandboxd.config.schema import Config
from sandboxd.errors import ConfigError

DEFAULT_PATH = Path("/etc/sandboxd/sandboxd.toml")
_DROP_INS = "conf.d"


def config_files(path: Path) -> list[Path]:
    """The file, then the `conf.d/*.toml` beside it, by name. Later ones win."""
    folder = path.parent / _DROP_INS
    try:  # not glob, which takes an unreadable folder for an empty one
        entries = sorted(folder.iterdir())
    except (FileNotFoundError, NotADirectoryError):
        entries = []
    except OSError as error:
        raise _unreadable(folder, error) from None
    return [path, *(entry for entry in entries if entry.suffix == ".toml" and entry.name[0] != ".")]


def main_file(path: Path) -> Path:
    """`path`, or the file that it is a drop-in of. A drop-in need not make sense alone."""
    path_in_full = Path(os.path.abspath(path))
    main = path_in_full.parent.parent / DEFAULT_PATH.name
    is_drop_in = (
        path_in_full.parent.name == _DROP_INS and main.exists() and path_in_full in config_files(main)
    )
    return main if is_drop_in else path


def load_config(path: Path) -> Config:
    merged: dict[str, Any] = {}
    # A later file may complete an earlier one, so blame the file at which the final error first appeared.
    blame: tuple[Path, ConfigError] | None = None
    for file in config_files(path):
        merged = merge(merged, _read_toml(file))
        try:
            config, blame = parse_config(merged), None
        except ConfigError as error:
            if blame is None or str(blame[1]) != str(error):
                blame = file, error
    if blame:
        raise ConfigError(f"{blame[0]}: {blame[1].message}", blame[1].hint)
    return config


def _unreadable(path: Path, error: OSError) -> ConfigError:
    return ConfigError(f"cannot read {path}: {error.strerror}", "check the path and its permissions")


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise _unreadable(path, error) from None
    try:
        # JSON's rule for telling UTF-8 from UTF-16 fits TOML too, since both begin with ASCII.
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path}: line {line} is not UTF-8", "save the file as UTF-8") from None
    text = text.replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")
    try:
        return tomli.loads(text)
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{path}: {error}", _toml_fix(str(error), text)) from None


def _toml_fix(error: str, text: str) -> str:
    if error.startswith(("Cannot overwrite", "Cannot declare", "Cannot redefine")):
        return "set each key, and begin each section, once"
    place = re.search(r"at line (\d+), column (\d+)", error)
    found = text.split("\n")[int(place[1]) - 1][int(place[2]) - 1 :][:1] if place else ""
    if not found.isprintable() and found != "\t":
        return f"delete the invisible character U+{ord(found):04X} there"
    return 'fix the TOML there; text, sizes and durations need straight quotes, like "512MiB"'
