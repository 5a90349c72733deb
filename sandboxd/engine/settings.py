"""The config in force: the files as last read well, under a tool's overrides for as long as it lives."""

import asyncio
import copy
import json
from collections.abc import Callable
from contextlib import suppress
from operator import attrgetter
from pathlib import Path
from typing import Any

from sandboxd.config import Config, load_config, parse_config
from sandboxd.config.overrides import with_overrides
from sandboxd.config.schema import NEEDS_RESTART
from sandboxd.engine.records import leases_on_record, records_folder
from sandboxd.errors import ConfigError, Conflict
from sandboxd.host import journal
from sandboxd.host.files import write_atomically
from sandboxd.model.status import OverrideRequest

_LAST_GOOD = ".config"


def last_good_config(runtime_dir: Path) -> Config | None:
    """While leases live, that of the daemon that held them. One that gave up would take them with it."""
    folder = records_folder(runtime_dir)
    with suppress(OSError, ValueError, ConfigError):
        if leases_on_record(runtime_dir):
            return parse_config(json.loads((folder / _LAST_GOOD).read_bytes()))
    return None


class Settings:
    def __init__(
        self, path: Path, config: Config, apply: Callable[[Config], None], leased: Callable[[], int]
    ) -> None:
        """`apply` raises ConfigError, and changes nothing, where the host cannot follow a config."""
        self.error: str | None = None
        self.overrides: OverrideRequest | None = None
        self._path = path
        self._from_files = config
        self._apply = apply
        self._leased = leased
        self._expiry: asyncio.TimerHandle | None = None

    def remember(self) -> None:
        path = records_folder(self._from_files.runtime_dir) / _LAST_GOOD
        with suppress(OSError):
            write_atomically(path, json.dumps(self._from_files.source).encode(), durable=False)

    def reload(self) -> None:
        try:
            config, deferred = _keep_fixed_keys(load_config(self._path), self._from_files)
            self._apply(with_overrides(config, self.overrides.settings) if self.overrides else config)
        except ConfigError as error:
            self.error = f"{error} (the old config stays in force)"
            journal.log("error", "reload_failed", self.error)
            raise
        self._from_files = config
        self.remember()
        self.error = f"{', '.join(deferred)} will change at the next restart" if deferred else None
        journal.log("warning" if deferred else "info", "reloaded", self.error or f"reloaded {self._path}")

    def override(self, request: OverrideRequest) -> None:
        before = self.overrides
        if before and before.owner != request.owner:
            raise Conflict(f"{before.owner!r} is overriding the settings", "wait for it to finish")
        if not before and not request.force and (leased := self._leased()):
            raise Conflict(
                f"{leased} sandboxes are leased, and overrides would disturb them",
                "wait, or force it (--force)",
            )
        if not before or before.settings != request.settings:
            config = with_overrides(self._from_files, request.settings)
            self.overrides = request
            try:
                self._apply(config)
            except ConfigError:
                self.overrides = before
                raise
            journal.log("info", "overridden", f"{request.owner} set {request.settings}")
        if self._expiry:
            self._expiry.cancel()
        self._expiry = asyncio.get_running_loop().call_later(request.ttl, self.clear, request.owner)

    def clear(self, owner: str) -> None:
        if self.overrides and self.overrides.owner == owner:
            if self._expiry:
                self._expiry.cancel()
            self.overrides = None
            self._apply(self._from_files)
            journal.log("info", "overrides_ended", f"the overrides of {owner} have ended")


def _keep_fixed_keys(new: Config, old: Config) -> tuple[Config, list[str]]:
    """`new`, with the old values of the keys that need a restart, and the names of those that differ."""
    deferred = [key for key in NEEDS_RESTART if attrgetter(key)(new) != attrgetter(key)(old)]
    table = copy.deepcopy(new.source)
    for key in deferred:
        section, _, name = key.rpartition(".")
        source: dict[str, Any] = old.source.get(section, {}) if section else old.source
        target: dict[str, Any] = table.setdefault(section, {}) if section else table
        target.pop(name, None)
        if name in source:
            target[name] = source[name]
    return parse_config(table) if deferred else new, deferred
