"""Readers for single config values. Each raises ValueError with the cause and the fix."""

import re
from collections.abc import Callable
from ipaddress import IPv4Address, IPv4Network
from pathlib import Path

import msgspec

from sandboxd.errors import InvalidRequest
from sandboxd.model.ids import MOST_WORKERS
from sandboxd.model.network import DNS, Destination, parse_destination, parse_entry
from sandboxd.model.reference import parse_prefix, parse_reference
from sandboxd.model.template import Step
from sandboxd.model.text import Argument, suggest
from sandboxd.model.units import MIB, format_size, parse_cpu_list, parse_duration, parse_size

Reader = Callable[[object], object]


def text(value: object) -> str:
    if not isinstance(value, str) or "\0" in value:
        raise ValueError(f"{value!r} is not text; put it in double quotes")
    return value


def path(value: object) -> Path:
    if not text(value).startswith("/"):
        raise ValueError(f"{value!r} is not an absolute path; begin it with /")
    return Path(text(value))


def flag(value: object) -> bool:
    if not isinstance(value, bool):
        raise ValueError(f"{value!r} is not a switch; write true or false, without quotes")
    return value


def whole(least: int, most: int) -> Reader:
    def read(value: object) -> int:
        if type(value) is not int or not least <= value <= most:
            raise ValueError(
                f"{value!r} is not possible; give a whole number from {least} to {most}, unquoted"
            )
        return value

    return read


def density(value: object) -> object:
    if value != "auto" and not (type(value) is int and 1 <= value <= 100_000):
        raise ValueError(
            f'{value!r} is not possible; give a whole number from 1 to 100000, unquoted, or "auto"'
        )
    return value


def workers(value: object) -> object:
    if value != "auto" and not (type(value) is int and 1 <= value <= MOST_WORKERS):
        raise ValueError(
            f'{value!r} is not possible; give a whole number from 1 to {MOST_WORKERS}, unquoted, or "auto"'
        )
    return value


def number(least: float, most: float) -> Reader:
    def read(value: object) -> float:
        if isinstance(value, bool) or not isinstance(value, int | float) or not least <= value <= most:
            raise ValueError(f"{value!r} is not possible; give a number from {least:g} to {most:g}, unquoted")
        return float(value)

    return read


def size(least: int, most: int) -> Reader:
    def read(value: object) -> int:
        if not least <= (count := parse_size(value)) <= most:
            span = f"{format_size(least)} to {format_size(most)}"
            raise ValueError(f"{value!r} is an impossible size; give {span}, with the unit")
        return count

    return read


def whole_mib(least: int, most: int) -> Reader:
    def read(value: object) -> object:
        if parse_size(value) % MIB:
            raise ValueError(f'{value!r} is an impossible size; give whole MiB, like "512MiB"')
        return size(least, most)(value)

    return read


def duration(value: object) -> float:
    if not 0 < (seconds := parse_duration(value)) <= 366 * 86400:
        raise ValueError(f'{value!r} is not possible; give more than 0 and at most a year, like "30s"')
    return seconds


def duration_or_never(value: object) -> float | None:
    return None if value == "never" or value is False else duration(value)


def one_of(*choices: str) -> Reader:
    def read(value: object) -> str:
        if value not in choices:
            raise ValueError(f"{value!r} is unknown; {suggest(str(value), choices)}")
        return str(value)

    return read


def cpu_quota(value: object) -> float:
    """0 is no quota, and the kernel takes none under 1 ms in each 100 ms."""
    if (
        isinstance(value, bool)
        or not isinstance(value, int | float)
        or not (value == 0 or 0.01 <= value <= 4096)
    ):
        raise ValueError(f"{value!r} is not possible; give CPUs from 0.01 up, or 0 for no quota")
    return float(value)


def cpus_or_auto(value: object) -> frozenset[int] | None:
    return None if value == "auto" else parse_cpu_list(text(value))


def address(value: object) -> tuple[str, int]:
    match = re.fullmatch(r"(?:\[([0-9a-fA-F:.]+)\]|([\w.-]+)):([0-9]{1,5})", text(value))
    if not match or not 0 < int(match[3]) < 65536:
        raise ValueError(f'{value!r} is not an address; write it like "127.0.0.1:7070"')
    return match[1] or match[2], int(match[3])


def host_name(value: object) -> str:
    if not re.fullmatch(r"(?=.{1,253}$)([A-Za-z0-9_-]{1,63}\.)*[A-Za-z0-9_-]{1,63}\.?", text(value)):
        raise ValueError(f"{value!r} is not a host's name; use letters, digits, hyphens and dots")
    return text(value)


def domain(value: object) -> str:
    if not re.fullmatch(r"(?=.{1,180}$)([a-z0-9-]{1,63}\.)*[a-z0-9-]{1,63}(:[0-9]{1,5})?", text(value)):
        raise ValueError(f'{value!r} is not a domain; write it like "sandboxes.example.com:7070"')
    return text(value)


def urls(value: object) -> tuple[str, ...]:
    if not isinstance(value, list):
        raise ValueError(f'{value!r} is not a list; write it like ["http://10.0.0.7:7070"]')
    for entry in value:
        match = re.fullmatch(r"https?://(?:\[[0-9a-fA-F:.]+\]|[A-Za-z0-9_.-]+):([0-9]{1,5})/?", text(entry))
        if not match or not 0 < int(match[1]) < 65536:
            raise ValueError(f'{entry!r} is not a daemon\'s URL; write it like "http://10.0.0.7:7070"')
    return tuple(dict.fromkeys(entry.rstrip("/") for entry in value))


def token(value: object) -> str:
    # The message leaves the value out, since it goes to the journal.
    if not isinstance(value, str) or not re.fullmatch(r"[!-~]{16,512}", value):
        raise ValueError("the token is not 16 or more visible ASCII characters; try `openssl rand -hex 24`")
    if value.startswith("replace-with-"):
        raise ValueError("anyone can read the example token; make your own with `openssl rand -hex 24`")
    return value


def path_token(value: object) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_-]+", token(value)):
        raise ValueError("the token goes in a URL's path; use only letters, digits, '-' and '_'")
    return token(value)


def command(value: object) -> str | list[str] | None:
    if isinstance(value, list):
        return [text(word) for word in value] or None
    return text(value) or None


def steps(value: object) -> list[Step | str]:
    if isinstance(value, str):
        return [text(value)] if value else []
    try:
        return msgspec.convert(value, list[Step | Argument])
    except msgspec.ValidationError as error:
        raise ValueError(f'{error}; write it like ["make", {{ run = "make check", user = "app" }}]') from None


def policy(value: object) -> object:
    if not isinstance(value, list):
        return one_of("none", "internet")(value)
    for entry in value:
        if entry != DNS:
            parse_entry(text(entry))
    return value


def image(value: object) -> str:
    try:
        return text(value) and str(parse_reference(text(value)))
    except InvalidRequest as error:
        raise ValueError(str(error)) from None


def registries(value: object) -> tuple[str, ...]:
    if not isinstance(value, list):
        raise ValueError(f'{value!r} is not a list; write it like ["registry.example:5000/team"]')
    return tuple(parse_prefix(text(entry)) for entry in value)


def environment(value: object) -> dict[str, str]:
    if not isinstance(value, dict):
        raise ValueError('it is not a table; write it like { NAME = "value" }')
    for name, content in value.items():
        if not name or "=" in name or "\0" in name:
            raise ValueError(f"{name!r} cannot name a variable; leave out '='")
        if not isinstance(content, str) or "\0" in content:
            raise ValueError(f"the value of {name!r} is not text; put it in double quotes")
    return value


def destinations(value: object) -> tuple[Destination, ...]:
    if not isinstance(value, list):
        raise ValueError(f'{value!r} is not a list; write it like ["10.1.2.3:443"]')
    return tuple(parse_destination(text(entry)) for entry in value)


def resolvers(value: object) -> tuple[IPv4Address, ...]:
    entries = destinations(value)
    if any(entry.ports or entry.addresses.prefixlen < 32 for entry in entries):
        raise ValueError(f'{value!r} has a range or a port; list plain addresses, like ["10.0.0.2"]')
    return tuple(entry.addresses.network_address for entry in entries)


def subnet(value: object) -> IPv4Network:
    entry = parse_destination(text(value))
    if entry.ports or entry.addresses.prefixlen > 24:
        raise ValueError(f'{value!r} is not a range of 256 addresses or more; write it like "198.18.0.0/15"')
    return entry.addresses
