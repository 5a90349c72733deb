"""The daemon's config in a pod: the node's facts, then the chart's values, then the Secrets' tokens."""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from sandboxd.config import DEFAULT_PATH
from sandboxd.config.schema import Tokens
from sandboxd.config.write import to_toml
from sandboxd.engine.admission.ledger import MEMORY_OVERCOMMIT
from sandboxd.errors import ConfigError
from sandboxd.host.files import write_atomically
from sandboxd.pod.share import Share

#: Where the chart mounts its ConfigMap and the Secrets.
MOUNTS = Path("/etc/sandboxd")


@dataclass(frozen=True)
class Facts:
    node: str
    share: Share
    guest: Path
    #: The folder of firecracker and jailer, where the backend needs them.
    firecracker: Path | None


def chart_config(mounts: Path = MOUNTS) -> dict[str, Any]:
    try:
        return dict(json.loads((mounts / "chart/config.json").read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise ConfigError(f"cannot read the chart's config: {error}", "install the Helm chart") from None


def drop_ins(facts: Facts, mounts: Path = MOUNTS) -> dict[str, str]:
    chart, tokens = chart_config(mounts), {}
    for scope in fields(Tokens):
        with suppress(FileNotFoundError):
            tokens[scope.name] = (mounts / "tokens" / scope.name).read_text(errors="replace").strip()
    if "admin" not in tokens:
        raise ConfigError(
            "the tokens' Secret has no key `admin`", "add one; `openssl rand -hex 24` makes a token"
        )
    defaults: dict[str, Any] = {
        "kernel": str(facts.guest / "kernel"),
        "host": {"memory_overcommit": round(MEMORY_OVERCOMMIT * facts.share.memory_fraction, 3)},
        "fleet": {"node": facts.node},
    }
    if not _at(chart, "templates", "python", "image"):
        defaults["templates"] = {"python": {"rootfs": str(facts.guest / "rootfs/python.tar")}}
    if folder := facts.firecracker:
        defaults["firecracker"] = {"binary": str(folder / "firecracker"), "jailer": str(folder / "jailer")}
    if (mounts / "registries").exists():
        defaults["images"] = {"auth_file": str(mounts / "registries/.dockerconfigjson")}
    return {
        "10-node.toml": to_toml(defaults),
        "50-helm-values.toml": to_toml(chart),
        "90-tokens.toml": to_toml({"api": {"tokens": tokens}}),
    }


def _at(table: object, *keys: str) -> object:
    for key in keys:
        table = table.get(key) if isinstance(table, Mapping) else None
    return table


def write_config(facts: Facts) -> bool:
    """Write the drop-ins. Returns whether any file changed."""
    files = {DEFAULT_PATH.parent / "conf.d" / name: text.encode() for name, text in drop_ins(facts).items()}
    changed = {path: data for path, data in files.items() if not path.exists() or path.read_bytes() != data}
    for path, data in changed.items():
        write_atomically(path, data, durable=False)
        os.chmod(path, 0o600)
    return bool(changed)
