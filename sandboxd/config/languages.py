"""The languages of `/run_code`: where each one's code goes, and what compiles and runs it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from sandboxd.config import values as v
from sandboxd.model.command import CommandLine
from sandboxd.model.program import RUN_CODE_TEMPLATE
from sandboxd.model.text import suggest


@dataclass(frozen=True)
class Language:
    template: str
    file: str
    run: CommandLine
    compile: CommandLine | None = None

    @property
    def stays_in_workdir(self) -> bool:
        """Whether its compile step is known to leave nothing elsewhere, which spares a look at every file."""
        return any(self.compile == known.get("compile") for known in _BUILT_IN.values())


_BUILT_IN: dict[str, dict[str, Any]] = {
    "python": {"template": "python", "file": "main.py", "run": ["python3", "main.py"]},
    # The file's name is one that a request's own `files` are unlikely to have.
    "pytest": {
        "template": RUN_CODE_TEMPLATE,
        "file": "run_code_test.py",
        "run": ["pytest", "run_code_test.py"],
    },
    "bash": {"template": "python", "file": "main.sh", "run": ["bash", "main.sh"]},
    "cpp": {
        "template": "cpp",
        "file": "main.cpp",
        "compile": ["g++", "-std=c++17", "-O2", "-pthread", "-o", "main", "main.cpp"],
        "run": ["./main"],
    },
}
_KEYS: dict[str, v.Reader] = {"template": v.text, "file": v.text, "run": v.command, "compile": v.command}


def read_languages(value: object) -> dict[str, dict[str, object]]:
    if not isinstance(value, dict) or not all(isinstance(keys, dict) for keys in value.values()):
        raise ValueError(
            "it is not a table of languages; put each one's keys under [run_code.languages.NAME]"
        )
    changes: dict[str, dict[str, object]] = {}
    for name, keys in value.items():
        for key in keys.keys() - _KEYS.keys():
            raise ValueError(f"{name!r} has the unknown key {key!r}; {suggest(key, _KEYS)}")
        changes[name] = {key: _KEYS[key](given) for key, given in keys.items()}
        for key in ("template", "file", "run"):
            if not (_BUILT_IN.get(name, {}) | changes[name]).get(key):
                raise ValueError(f"{name!r} has no {key}; give each language a template, a file and a run")
    return changes


def all_languages(changes: Mapping[str, dict[str, Any]]) -> dict[str, Language]:
    return {
        name: Language(**_BUILT_IN.get(name, {}) | changes.get(name, {})) for name in {**_BUILT_IN, **changes}
    }


def find_language(
    name: str, changes: Mapping[str, dict[str, Any]], is_built: Callable[[str], bool]
) -> Language | None:
    """A built-in language moves to the `run-code` template once that is built, unless it has its own."""
    language = all_languages(changes).get(name)
    if language is None or "template" in changes.get(name, ()) or not is_built(RUN_CODE_TEMPLATE):
        return language
    return language if name == "cpp" and is_built("cpp") else replace(language, template=RUN_CODE_TEMPLATE)
