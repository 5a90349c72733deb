"""The calls that take templates and images by the thousand."""

from collections.abc import Iterator, Mapping, Sequence

import msgspec

from sandboxd.client.calls import Call, encode
from sandboxd.errors import InvalidRequest
from sandboxd.model.template import MAX_BATCH, Imported, Recipe, TemplateList

_IMPORT_BATCH = 500


def import_templates(recipes: Mapping[str, Recipe]) -> Iterator[Call[Imported]]:
    pairs = list(recipes.items())
    for start in range(0, len(pairs), _IMPORT_BATCH):
        body = encode({"templates": dict(pairs[start : start + _IMPORT_BATCH])})
        yield Call("POST", "/v1/templates", Imported, body)


def total(parts: Sequence[Imported]) -> Imported:
    return Imported(*map(sum, zip(*map(msgspec.structs.astuple, parts), strict=True)))


def prefetch(templates: Sequence[str], images: Sequence[str]) -> Call[TemplateList]:
    lists = {"templates": templates, "images": images}
    body = {key: [names] if isinstance(names, str) else list(names) for key, names in lists.items()}
    if max(map(len, body.values())) > MAX_BATCH:
        raise InvalidRequest(f"a prefetch takes at most {MAX_BATCH} names", "name the next batch alone")
    return Call("POST", "/v1/prefetch", TemplateList, encode(body))
