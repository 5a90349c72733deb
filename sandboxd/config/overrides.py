"""The settings that a tool may change for a while, through the admin API."""

import re
from collections.abc import Mapping
from operator import attrgetter
from typing import Any

from sandboxd.config.parse import merge, parse_config
from sandboxd.config.schema import Config
from sandboxd.errors import ConfigError
from sandboxd.model.status import Setting
from sandboxd.model.text import suggest

KEYS = (
    "density",
    "auto_density.slowdown",
    "auto_density.start",
    "gate.enabled",
    "placement",
    "pool.size",
    "pool.refill_concurrency",
    "limits.cpu_quota",
    "limits.queue",
    "host.halt_poll_ns",
    "host.memory_overcommit",
    "leases.park_after",
    "host.track_dirty_pages",
    "trace.probes",
)
_TEMPLATE_KEY = re.compile(r"templates\.(.+)\.(vcpus|memory|pool)")


def current_settings(config: Config) -> dict[str, Setting | None]:
    return {key: attrgetter(key)(config) for key in KEYS}


def with_overrides(config: Config, settings: Mapping[str, Setting]) -> Config:
    table = config.source
    for key, value in settings.items():
        if match := _TEMPLATE_KEY.fullmatch(key):
            if match[1] not in config.templates:
                raise ConfigError(
                    f"template {match[1]!r} is not in the config file, so it cannot be overridden",
                    "build a variant with `sandboxctl template build --from`",
                )
            parts = ["templates", match[1], match[2]]
        elif key in KEYS:
            parts = key.split(".")
        else:
            raise ConfigError(f"{key!r} cannot be overridden", suggest(key, KEYS))
        nested: Any = value
        for part in reversed(parts):
            nested = {part: nested}
        table = merge(table, nested)
    return parse_config(table)
