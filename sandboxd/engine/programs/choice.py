"""Which language a program gets, and how large a sandbox."""

from sandboxd.config.languages import Language, all_languages, find_language
from sandboxd.config.schema import RunCode
from sandboxd.engine.catalog.catalog import Catalog
from sandboxd.errors import ConfigError, InvalidRequest, LimitExceeded, TemplateNotFound
from sandboxd.model.program import RUN_CODE_TEMPLATE, Source
from sandboxd.model.text import suggest
from sandboxd.model.units import MIB, format_size


def memory_for(limit: int) -> int:
    """A guest of this size has `limit` left after its kernel, page tables, watermarks and agent."""
    return limit + 5 * limit // 32 + 96 * MIB


def language_of(catalog: Catalog, settings: RunCode, name: str) -> tuple[Language, int]:
    """With the memory of its template's sandboxes."""
    if (language := find_language(name, settings.languages, catalog.is_stored)) is None:
        languages = all_languages(settings.languages)
        raise InvalidRequest(
            f"the language {name!r} is unsupported",
            f"{suggest(name, languages)}, or add it under [run_code.languages]",
        )
    try:
        recipe = catalog.find(language.template).recipe
    except TemplateNotFound:
        preset = f"run `sandboxctl template build {RUN_CODE_TEMPLATE} --preset {RUN_CODE_TEMPLATE}`"
        build = preset if language.template in (RUN_CODE_TEMPLATE, "cpp") else "build it"
        raise ConfigError(
            f"{name} runs in the template {language.template!r}, which does not exist",
            f"{build}, or set run_code.languages.{name}.template",
        ) from None
    return language, recipe.memory


def memory_of(settings: RunCode, source: Source, usual: int) -> int | None:
    """For the program's sandbox, if its template's `usual` has no room for its limit."""
    limit = source.memory
    if limit > settings.max_memory:
        raise LimitExceeded(
            f"the memory limit is {limit // MIB} MiB, over {format_size(settings.max_memory)}",
            "ask for less, or raise run_code.max_memory",
        )
    if not limit or memory_for(limit) <= usual:
        return None
    # Powers of two, so that callers cannot make more than a few pools.
    return memory_for(max(1 << (limit - 1).bit_length(), 32 * MIB))
