"""E2B's names for templates, in our terms: its `NAME:TAG` is our `NAME..TAG`."""

import uuid
from contextlib import suppress

from sandboxd.api.e2b.guest import BASE, STAND_IN
from sandboxd.errors import TemplateNotFound
from sandboxd.model.template import TemplateInfo, is_template_name
from sandboxd.service import Templates

DEFAULT_TAG = "default"
_BEFORE_TAG = ".."


def our_name(reference: str) -> str:
    name, _, tag = reference.partition(":")
    return name if tag in ("", DEFAULT_TAG) else name + _BEFORE_TAG + tag


def their_name(name: str) -> str:
    return name.replace(_BEFORE_TAG, ":", 1)


def build_id(name: str) -> str:
    """A tag has only its newest build, so the id need not be stored."""
    return str(uuid.uuid5(uuid.NAMESPACE_URL, f"sandboxd:{name}"))


async def tags_of(templates: Templates, name: str) -> dict[str, str]:
    """Each tag's template."""
    known = await templates.names(name)
    tags = {it.removeprefix(name + _BEFORE_TAG): it for it in known if it.startswith(name + _BEFORE_TAG)}
    return tags | ({DEFAULT_TAG: name} if name in known else {})


async def find_template(templates: Templates, reference: str) -> TemplateInfo | None:
    """`reference` is NAME, NAME:TAG or NAME:BUILD_ID."""
    name, _, tag = reference.partition(":")
    candidates = [our_name(reference)]
    with suppress(ValueError):
        uuid.UUID(tag)
        candidates += [it for it in (await tags_of(templates, name)).values() if build_id(it) == tag]
    if candidates == [BASE]:
        candidates.append(STAND_IN)
    for candidate in filter(is_template_name, candidates):
        with suppress(TemplateNotFound):
            return await templates.find(candidate)
    return None
