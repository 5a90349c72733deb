"""Turn parsed TOML into a Config, or name the first key that is wrong."""

import shlex
from collections.abc import Iterator, Mapping
from dataclasses import astuple, is_dataclass
from typing import Any, get_type_hints

from sandboxd.config.schema import RECIPE_KEYS, Config
from sandboxd.config.values import Reader
from sandboxd.errors import ConfigError, InvalidRequest
from sandboxd.model.template import Recipe, check_template
from sandboxd.model.text import printable, suggest

PYTHON_ROOTFS = "/usr/share/sandboxd/rootfs/python.tar"
# Brings the modules that graders use most into the guest's page cache, which every clone shares.
_PYTHON_WARMUP = (
    "import bisect, collections, copy, dataclasses, datetime, decimal, fractions, functools, hashlib, heapq,"
    " itertools, json, math, random, re, statistics, string, subprocess, traceback, typing, unittest"
)
# The same for the tools that agents use most. The template's root may lack any of them.
_TOOLS_WARMUP = (
    "for tool in bash cat chmod cp env find grep head ls mkdir mv rm sed tail timeout;"
    " do $tool --version; done >/dev/null 2>&1"
)
# A pipeline of programs that are still on the disk, so that a clone has forked, piped and read its disk.
_PREFAULT = "{ uname | wc; } >/dev/null 2>&1; python3 -c pass"


def parse_config(table: dict[str, Any]) -> Config:
    keys = {key: value for key, value in table.items() if key != "templates"}
    fields = _section(Config, keys, "")
    given = _table(table.get("templates", {}), "templates")
    python = _python(fields.get("backend"))
    if not (isinstance(given.get("python"), dict) and given["python"].get("image")):
        python |= {"rootfs": PYTHON_ROOTFS, "workdir": "/workspace", "user": "root"}
    templates = merge({"python": python}, given)
    recipes = {name: recipe for name, keys in templates.items() if (recipe := _recipe(name, keys))}
    config = Config(**fields, templates=recipes, source=table)
    floor, ceiling = config.auto_density.floor, config.auto_density.ceiling
    if floor and ceiling and floor > ceiling:
        raise ConfigError(f"auto_density.floor is {floor}, above its ceiling of {ceiling}", "change either")
    tokens = config.api.tokens
    if config.api.listen and not (tokens.admin or tokens.sandboxes or tokens.run_code or tokens.docker):
        raise ConfigError("api.listen is set without a token", "set api.tokens.admin or api.tokens.sandboxes")
    if tokens.admin and tokens.admin == tokens.sandboxes:
        raise ConfigError("api.tokens.admin and api.tokens.sandboxes are the same", "give each its own")
    if tokens.other_admin and tokens.other_admin == tokens.sandboxes:
        raise ConfigError("api.tokens.other_admin and api.tokens.sandboxes are the same", "give each its own")
    for name in ("run_code", "docker"):
        if (token := getattr(tokens, name)) and astuple(tokens).count(token) > 1:
            raise ConfigError(
                f"api.tokens.{name} is the same as another token", "give it its own: clients log it"
            )
    if bool(config.api.tls_cert) != bool(config.api.tls_key):
        raise ConfigError("only one of api.tls_cert and api.tls_key is set", "set both, or neither")
    if config.fleet.enabled and not (config.api.listen and tokens.admin):
        raise ConfigError(
            "a fleet needs api.listen and api.tokens.admin", "set both, with the same token on every host"
        )
    return config


def merge(base: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in over.items():
        both_tables = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = merge(base[key], value) if both_tables else value
    return merged


def _python(backend: str | None) -> dict[str, Any]:
    if backend == "bubblewrap":  # bubblewrap has no snapshot to warm
        return {}
    # Both are shell lines, so that they warm the shell too.
    return {"warmup": f"{_TOOLS_WARMUP}; python3 -c {shlex.quote(_PYTHON_WARMUP)}", "prefault": _PREFAULT}


def _recipe(name: str, table: object) -> Recipe | None:
    prefix = f"templates.{name}"
    fields: dict[str, Any] = {}
    if name in RECIPE_KEYS and not isinstance(table, dict):
        raise ConfigError(f"unknown key {prefix}", _fix_for(name, {}))
    for key, value in _table(table, prefix).items():
        if key not in RECIPE_KEYS:
            fix = _fix_for(key, RECIPE_KEYS)
            if isinstance(value, dict) and value.keys() & {"rootfs", "image"}:
                fix = printable(f'quote a name that has a dot: [templates."{name}.{key}"]')
            raise ConfigError(f"unknown key {printable(f'{prefix}.{key}')}", fix)
        fields[key] = _read(RECIPE_KEYS[key], value, f"{prefix}.{key}")
    if not fields.pop("enabled", True):
        return None
    if not (fields.get("rootfs") or fields.get("image")):
        raise ConfigError(
            f"{printable(prefix)} has no rootfs", "set it to a tar archive of the root files, or set `image`"
        )
    recipe = Recipe(**fields)
    try:
        check_template(name, recipe)
    except InvalidRequest as error:
        raise ConfigError(error.message, error.hint) from None
    return recipe


def _hints(section: type) -> dict[str, Any]:
    hints = get_type_hints(section, include_extras=True)
    return {key: hint for key, hint in hints.items() if key != "source"}


def _section(section: type, table: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    hints = _hints(section)
    fields: dict[str, Any] = {}
    for key, value in table.items():
        hint = hints.get(key)
        if hint is None:
            raise ConfigError(f"unknown key {printable(prefix + key)}", _fix_for(key, hints))
        if isinstance(hint, type) and is_dataclass(hint):
            fields[key] = hint(**_section(hint, _table(value, prefix + key), f"{prefix}{key}."))
        else:
            fields[key] = _read(hint.__metadata__[0], value, prefix + key)
    return fields


def _fix_for(key: str, siblings: Mapping[str, Any]) -> str:
    # A key under the wrong heading is TOML's commonest slip.
    if key in RECIPE_KEYS:
        return "move it under [templates.NAME]"
    for dotted in dotted_keys():
        section, _, name = dotted.rpartition(".")
        if name == key:
            return f"move it under [{section}]" if section else "move it above the first [section]"
    return suggest(key, siblings)


def dotted_keys(section: type = Config, prefix: str = "") -> Iterator[str]:
    for key, hint in _hints(section).items():
        if isinstance(hint, type) and is_dataclass(hint):
            yield from dotted_keys(hint, f"{prefix}{key}.")
        elif prefix or key != "templates":
            yield prefix + key


def _table(value: object, key: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ConfigError(
            f"{printable(key)} is a section, not a value", f"put its keys under [{printable(key)}]"
        )
    return value


def _read(reader: Reader, value: object, key: str) -> object:
    try:
        return reader(value)
    except ValueError as error:
        cause, _, fix = str(error).rpartition("; ")
        raise ConfigError(f"{printable(key)}: {cause}", fix) from None
