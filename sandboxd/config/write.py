"""Turn a table back into TOML."""

import json
import re
from collections.abc import Iterator, Mapping

from sandboxd.errors import ConfigError


def to_toml(table: Mapping[str, object]) -> str:
    """A line for each value, under its dotted key. None is left out, since TOML has no word for it."""
    return "".join(f"{line}\n" for line in _lines(table, ""))


def _lines(table: Mapping[str, object], prefix: str) -> Iterator[str]:
    for name, value in table.items():
        key = prefix + (name if re.fullmatch(r"[A-Za-z0-9_-]+", name) else _value(name))
        if isinstance(value, Mapping) and value:
            yield from _lines(value, f"{key}.")
        elif value is not None:
            yield f"{key} = {_value(value)}"


def _value(value: object) -> str:
    if isinstance(value, Mapping):
        return f"{{{', '.join(_lines(value, ''))}}}"
    if isinstance(value, list):
        return f"[{', '.join(map(_value, value))}]"
    if value is None:
        raise ConfigError("a list in the config holds null", "remove it")
    # TOML takes JSON's escapes, but no surrogate pairs and no bare DEL.
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
