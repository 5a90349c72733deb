"""Wildcards in paths, as COPY and .dockerignore have them."""

import fnmatch
import posixpath
import re
from collections.abc import Sequence

from sandboxd.text_files import decode_text


def parts_of(path: str) -> list[str]:
    """From the root, which `..` does not leave."""
    return [part for part in posixpath.normpath("/" + path).split("/") if part]


def has_wildcard(part: str) -> bool:
    return any(char in part for char in "*?[")


def matches_part(pattern: str, name: str) -> bool:
    """Docker's patterns negate with ^ and escape with a backslash, where fnmatch has ! and brackets."""
    return fnmatch.fnmatchcase(name, re.sub(r"\\(.)|\[\^", _for_fnmatch, pattern))


def _for_fnmatch(match: re.Match[str]) -> str:
    return "[!" if not match[1] else f"[{match[1]}]" if has_wildcard(match[1]) else match[1]


class Ignored:
    """A .dockerignore file. The last line that matches a path, or a folder above it, decides."""

    def __init__(self, data: bytes) -> None:
        lines = (line.strip() for line in decode_text(data).splitlines() if not line.startswith("#"))
        self._rules = [
            (not line.startswith("!"), parts)
            for line in lines
            if (parts := parts_of(re.sub(r"(^|/)\*\*(?=[^/*])", r"\1**/*", line.removeprefix("!").strip())))
        ]

    def __contains__(self, path: str) -> bool:
        parts = parts_of(path)
        return next((ignores for ignores, rule in reversed(self._rules) if _covers(rule, parts)), False)

    def may_keep_inside(self, folder: str) -> bool:
        """Whether an exception could match something in it. If not, an ignored folder need not be read."""
        parts = parts_of(folder)
        starts = (rule[: len(parts)] for ignores, rule in self._rules if not ignores)
        return any("**" in start or all(map(matches_part, start, parts)) for start in starts)


def _covers(rule: Sequence[str], parts: Sequence[str]) -> bool:
    reached = {0}  # how many of `parts` the rule so far can stand for
    for number, pattern in enumerate(rule, 1):
        if pattern == "**":  # at the end it means what a folder holds, and not the folder
            reached = set(range(min(reached) + (number == len(rule)), len(parts) + 1))
        else:
            reached = {n + 1 for n in reached if n < len(parts) and matches_part(pattern, parts[n])}
        if not reached:
            return False
    return True
