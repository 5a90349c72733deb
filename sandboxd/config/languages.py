"""The languages of `/run_code`: where each one's code goes, and what compiles and runs it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from sandboxd.config import values as v
from sandboxd.model.command import CommandLine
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
