"""The store's recipes, a file each. They are read by name, so thousands cost nothing until they are used.

NAME.json        a template made through the API
building/NAME    a recipe whose build has begun and not ended, which a new daemon builds again
pins/HASH.json   the digest of an image that the config file or a create named
.pooled.json     the templates whose pools a new daemon fills
"""

import asyncio
import hashlib
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec import Struct

from sandboxd.background import Listeners
from sandboxd.errors import TemplateError
from sandboxd.host import journal
from sandboxd.host.files import names_in, own_folder, sync_tree, write_atomically
from sandboxd.model.template import Recipe, is_template_name

VERSION = 2


class _Versioned(Struct):
    version: int


class _StoredRecipe(_Versioned):
    recipe: Recipe


class _Pin(_Versioned):
    template: str
    image: str
    digest: str


class _Pooled(_Versioned):
    templates: list[str]


Stored = TypeVar("Stored", bound=_Versioned)


class Recipes:
    """A file that cannot be read raises TemplateError, and is left as it is."""

    def __init__(self, folder: Path) -> None:
        #: Told the name of each recipe that has been saved or removed, perhaps on another thread.
        self.changed: Listeners[str] = Listeners()
        self._folder = folder
        own_folder(folder / "pins")
        self._building = own_folder(folder / "building")

    def names(self) -> Iterator[str]:
        with suppress(FileNotFoundError), os.scandir(self._folder) as entries:
            for entry in entries:
                if entry.name.endswith(".json") and is_template_name(entry.name[:-5]):
                    yield entry.name[:-5]

    def has(self, name: str) -> bool:
        return os.path.exists(f"{self._folder}/{name}.json")

    def read(self, name: str) -> Recipe | None:
        stored = _read(self._folder / f"{name}.json", _StoredRecipe) if is_template_name(name) else None
        return stored.recipe if stored else None

    def read_many(self, names: Iterable[str]) -> dict[str, Recipe | TemplateError]:
        """Leaves out those that do not exist. Blocks."""
        found: dict[str, Recipe | TemplateError] = {}
        for name in names:
            try:
                if recipe := self.read(name):
                    found[name] = recipe
            except TemplateError as error:
                found[name] = error
        return found

    async def save(self, name: str, recipe: Recipe) -> None:
        await _write(self._folder / f"{name}.json", _StoredRecipe(VERSION, recipe))
        self.changed.notify(name)

    def save_many(self, recipes: Mapping[str, Recipe], work: Path) -> None:
        """With two flushes in all, by way of the empty folder `work`. Blocks."""
        for name, recipe in recipes.items():
            (work / name).write_bytes(_encode(_StoredRecipe(VERSION, recipe)))
        sync_tree(work)
        own_folder(self._folder)
        for name in recipes:
            (work / name).replace(self._folder / f"{name}.json")
            self.changed.notify(name)
        sync_tree(work)

    def remove(self, name: str) -> None:
        self._pin_path(name).unlink(missing_ok=True)
        if is_template_name(name):
            (self._folder / f"{name}.json").unlink(missing_ok=True)
            self.changed.notify(name)

    def begin_build(self, name: str, recipe: Recipe) -> None:
        data = _encode(_StoredRecipe(VERSION, recipe))
        write_atomically(own_folder(self._building) / name, data, durable=False)

    def end_build(self, name: str) -> None:
        if is_template_name(name):
            with suppress(OSError):
                (self._building / name).unlink()

    def unfinished_builds(self) -> dict[str, Recipe | TemplateError]:
        found: dict[str, Recipe | TemplateError] = {}
        for name in filter(is_template_name, names_in(self._building)):
            try:
                if stored := _read(self._building / name, _StoredRecipe):
                    found[name] = stored.recipe
            except TemplateError as error:
                found[name] = error
        return found

    def pin(self, name: str, image: str) -> str:
        pin = _read(self._pin_path(name), _Pin)
        return pin.digest if pin and pin.image == image else ""

    async def save_pin(self, name: str, recipe: Recipe) -> None:
        await _write(self._pin_path(name), _Pin(VERSION, name, recipe.image, recipe.digest))

    def pooled(self) -> list[str]:
        try:
            stored = _read(self._folder / ".pooled.json", _Pooled)
        except TemplateError as error:
            journal.log("error", "bad_recipe", error.message)
            return []
        return stored.templates if stored else []

    async def save_pooled(self, names: list[str]) -> None:
        await _write(self._folder / ".pooled.json", _Pooled(VERSION, names))

    def _pin_path(self, name: str) -> Path:
        return self._folder / "pins" / f"{hashlib.sha256(name.encode()).hexdigest()[:32]}.json"


def _read(path: Path, kind: type[Stored]) -> Stored | None:
    try:
        data = path.read_bytes()
        if (version := msgspec.json.decode(data, type=_Versioned).version) > VERSION:
            raise ValueError(f"it has format {version}, from a later sandboxd")
        return msgspec.json.decode(data, type=kind)
    except FileNotFoundError:
        return None
    except (OSError, ValueError, msgspec.DecodeError) as error:
        fix = "mend the file, or remove the template"
        raise TemplateError(f"cannot read {path}: {error}", fix, origin="host") from None


def _encode(stored: _Versioned) -> bytes:
    return msgspec.json.format(msgspec.json.encode(stored)) + b"\n"


async def _write(path: Path, stored: _Versioned) -> None:
    own_folder(path.parent)
    await asyncio.to_thread(write_atomically, path, _encode(stored), durable=True)
