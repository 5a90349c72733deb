"""The version of each recipe that this host has stored or removed."""

import asyncio
import hashlib
from pathlib import Path

import msgspec
from msgspec import Struct

from sandboxd.fleet.wire import Mark
from sandboxd.host import journal
from sandboxd.host.files import write_atomically
from sandboxd.model.template import Recipe

VERSION = 1
_DEFAULTS = msgspec.to_builtins(Recipe())


class _Stored(Struct):
    version: int
    marks: dict[str, Mark]


def hash_of(recipe: Recipe | None) -> str:
    if recipe is None:
        return ""
    return hashlib.sha256(encode(msgspec.structs.replace(recipe, digest=""))).hexdigest()[:16]


def encode(recipe: Recipe | None) -> bytes:
    """Without its defaults, so that it stays the same when a later version adds a field."""
    fields = recipe and {k: v for k, v in msgspec.to_builtins(recipe).items() if v != _DEFAULTS.get(k)}
    return msgspec.json.encode(fields, order="sorted")


def describes(mark: Mark, recipe: Recipe | None) -> bool:
    return (mark.hash, mark.pin) == (hash_of(recipe), recipe.digest if recipe else "")


def next_mark(stored: Mark | None, known: Mark | None, recipe: Recipe | None, now: int) -> Mark:
    """For a recipe as it is stored now. `known` is the fleet's newest version, and `stored` ours so far."""
    if stored and describes(stored, recipe):
        return stored
    digest, pin = hash_of(recipe), recipe.digest if recipe else ""
    # A slow first build, which ends by pinning its image, must not undo a change that was made meanwhile.
    if stored and stored.hash == digest and not stored.pin:
        return Mark(stored.at, digest, pin)
    return Mark(max(now, known.at + 1 if known else 0), digest, pin)


def load(path: Path) -> dict[str, Mark]:
    """Without them, the recipes count as of their files' times, and the peers remember the removals."""
    try:
        stored = msgspec.json.decode(path.read_bytes(), type=_Stored)
        if stored.version > VERSION:
            raise ValueError(f"it has format {stored.version}, from a later sandboxd")
        return stored.marks
    except FileNotFoundError:
        pass
    except (OSError, ValueError, msgspec.DecodeError) as error:
        journal.log("error", "bad_recipe", f"cannot read {path}: {error}")
    return {}


async def save(path: Path, marks: dict[str, Mark]) -> None:
    data = msgspec.json.encode(_Stored(VERSION, marks))
    await asyncio.to_thread(write_atomically, path, data, durable=True)
