"""A config as flat settings that are safe to print."""

from ipaddress import IPv4Address, IPv4Network
from operator import attrgetter
from pathlib import Path

from msgspec.structs import asdict

from sandboxd.config.parse import dotted_keys
from sandboxd.config.schema import Config
from sandboxd.model.network import Destination
from sandboxd.model.units import format_cpu_list

_HIDDEN = "(hidden)"


def shown_settings(config: Config) -> dict[str, object]:
    """Each dotted key's value as it was understood: sizes in bytes, durations in seconds, None if unset."""
    settings: dict[str, object] = {}
    for key in dotted_keys():
        value = attrgetter(key)(config)
        settings[key] = _HIDDEN if value and key.startswith("api.tokens.") else _plain(value)
    for name, recipe in config.templates.items():
        fields = asdict(recipe) | {"env": dict.fromkeys(recipe.env, _HIDDEN), "enabled": True}
        del fields["digest"], fields["container"]
        settings |= {f"templates.{name}.{key}": value for key, value in fields.items()}
    settings.setdefault("templates.python.enabled", False)
    return settings


def _plain(value: object) -> object:
    match value:
        case Path() | IPv4Address() | IPv4Network():
            return str(value)
        case frozenset():
            return format_cpu_list(value)
        case (str(host), int(port)):
            return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        case Destination(addresses, ports):
            return f"{addresses}:{ports[0]}-{ports[1]}" if ports else str(addresses)
        case tuple():
            return [_plain(item) for item in value]
    return value
