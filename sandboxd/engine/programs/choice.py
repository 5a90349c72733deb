"""Which language and template a program gets."""

from contextlib import suppress

from msgspec.structs import replace

from sandboxd.config.languages import Language, all_languages
from sandboxd.config.schema import RunCode
from sandboxd.engine.catalog.catalog import Catalog
from sandboxd.errors import ConfigError, InvalidRequest, LimitExceeded, TemplateNotFound
from sandboxd.model.program import Source
from sandboxd.model.text import suggest
from sandboxd.model.units import MIB, format_size


def memory_for(limit: int) -> int:
    """A guest of this size has `limit` left after its kernel, page tables, watermarks and agent."""
    return limit + 5 * limit // 32 + 96 * MIB


def choose(catalog: Catalog, settings: RunCode, source: Source) -> tuple[Language, str]:
    """The program's language, and a template of it that has room for the program's memory limit."""
    languages = all_languages(settings.languages)
    if (language := languages.get(source.language)) is None:
        raise InvalidRequest(
            f"the language {source.language!r} is unsupported",
            f"{suggest(source.language, languages)}, or add it under [run_code.languages]",
        )
    try:
        recipe = catalog.find(language.template).recipe
    except TemplateNotFound:
        raise ConfigError(
            f"{source.language} runs in the template {language.template!r}, which does not exist",
            f"build it, or set run_code.languages.{source.language}.template",
        ) from None
    limit = source.memory
    if limit > settings.max_memory:
        raise LimitExceeded(
            f"the memory limit is {limit // MIB} MiB, over {format_size(settings.max_memory)}",
            "ask for less, or raise run_code.max_memory",
        )
    if not limit or memory_for(limit) <= recipe.memory:
        return language, language.template
    # Powers of two, so that callers cannot make more than a few templates.
    memory = memory_for(max(1 << (limit - 1).bit_length(), 16 * MIB))
    return language, _with_memory(catalog, language.template, memory)


def _with_memory(catalog: Catalog, name: str, memory: int) -> str:
    """The template that is `name` but for its memory. It is made if need be, and follows `name`'s changes."""
    recipe = replace(catalog.find(name).recipe, memory=memory, reserve=0.0)
    larger = f"{name}.{memory // MIB}MiB"
    with suppress(TemplateNotFound):
        known = catalog.find(larger).recipe
        if known == replace(recipe, digest=recipe.digest or known.digest):
            return larger
    catalog.put(larger, recipe)
    return larger
