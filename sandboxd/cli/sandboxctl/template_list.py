"""The file that `sandboxctl template import` reads: JSON, JSON Lines, CSV, or an image on each line."""

import difflib
import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import asdict, replace

from sandboxd.client.uploads import is_local
from sandboxd.errors import InvalidRequest
from sandboxd.model.reference import parse_reference
from sandboxd.model.template import Recipe, RecipeRequest, check_template
from sandboxd.model.units import parse_size
from sandboxd.text_files import Table, content_lines, find_table, read_text

_KEYS = {"name", *Recipe.__struct_fields__} - {"container"}


def read_template_list(path: Path, defaults: Mapping[str, Any]) -> tuple[dict[str, Recipe], list[str]]:
    """The recipes, all checked, and the keys that were ignored. An image on this machine stays a path."""
    recipes: dict[str, Recipe] = {}
    ignored: set[str] = set()
    try:
        for where, fields in _entries(path):
            try:
                name, recipe = _entry(_known(fields, ignored), defaults)
                if recipes.setdefault(name, recipe) != recipe:
                    raise InvalidRequest(f"{name!r} is the name of an earlier entry", "give each its own")
            except (InvalidRequest, ValueError, msgspec.ValidationError) as error:
                raise ValueError(f"{where}: {error}") from None
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(f"{path}: {error}") from None
    if not recipes:
        raise InvalidRequest(f"{path} names no image", "write one on each line")
    return recipes, sorted(ignored)


def _entries(path: Path) -> Iterator[tuple[str, object]]:
    text = re.sub(r"\r\n?", "\n", read_text(path))  # a set-up script in a cell must not keep them
    table = find_table(path, text, ["image"], lambda heading: heading.strip().lower())
    lines = [(f"line {number}", line.strip()) for number, line in content_lines(text)]
    first = lines[0][1] if lines else ""
    if re.match(r"\[\s*(\{|\]|$)", first):
        yield from ((f"entry {number}", fields) for number, fields in enumerate(json.loads(text), 1))
    elif first.startswith("{"):
        for where, line in lines:
            try:
                yield where, json.loads(line)
            except json.JSONDecodeError as error:
                raise ValueError(f"{where} is not JSON ({error.msg}); write an object on each line") from None
    elif table.names:
        yield from _rows(table)
    else:
        for where, line in lines:
            *name, image = line.split(maxsplit=1)
            yield where, {"image": image, **({"name": name[0]} if name else {})}


def _rows(table: Table) -> Iterator[tuple[str, object]]:
    for line, row in table.rows(table.text[table.start :], table.header_line + 1):
        cells = [cell.strip() for cell in row]
        if any(cells[len(table.names) :]):
            fix = f"quote those with {table.delimiter!r}"
            raise ValueError(f"line {line} has more cells than there are headings; {fix}")
        yield f"line {line}", {key: cell for key, cell in zip(table.names, cells, strict=False) if cell}


def _known(given: object, ignored: set[str]) -> dict[str, Any]:
    """A data set's own columns are left out. A key that looks like a slip is not."""
    if not isinstance(given, dict):
        raise ValueError('it is not an object; write it like {"name": "app", "image": "REF"}')
    for key in sorted(given.keys() - _KEYS - ignored):
        if close := difflib.get_close_matches(key.lower(), _KEYS - given.keys(), n=1, cutoff=0.66):
            raise ValueError(f"unknown key {key!r}; did you mean {close[0]!r}?")
        ignored.add(key)
    return {key: value for key, value in given.items() if key in _KEYS}


def _entry(given: dict[str, Any], defaults: Mapping[str, Any]) -> tuple[str, Recipe]:
    fields = {**defaults, **{key: value for key, value in given.items() if value is not None}}
    name = str(fields.pop("name", ""))
    fields |= {key: parse_size(fields[key]) for key in ("memory", "disk") if key in fields}
    if isinstance(fields.get("setup"), str):
        fields["setup"] = [fields["setup"]]
    recipe = Recipe(**asdict(msgspec.convert(fields, RecipeRequest, strict=False)))
    recipe = replace(recipe, env=defaults.get("env", {}) | recipe.env)
    local = is_local(recipe.image)
    if not (recipe.image or recipe.rootfs):
        raise ValueError("it has no `image`; give each entry one")
    if not name and (local or recipe.uploads):
        raise ValueError("it has no `name`; only an image in a registry can do without")
    name = name or _name_for(recipe.image)
    check_template(name, replace(recipe, image="") if local else recipe)
    return name, recipe


def _name_for(image: str) -> str:
    reference = parse_reference(image)
    version = reference.tag or (reference.digest or "").removeprefix("sha256:")[:12]
    return reference.repository.rpartition("/")[2] + ("" if version == "latest" else f"-{version}")
