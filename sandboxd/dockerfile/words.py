"""Quotes, escapes and variables in an instruction's words."""

import re
from collections.abc import Mapping
from functools import cache

from sandboxd.errors import InvalidRequest, LimitExceeded
from sandboxd.model.units import MIB, format_size

_NAME = re.compile(r"\d+|\w+")
_OPERATOR = re.compile(r":?[-+?]")
# A few lines that each double a variable would otherwise fill the daemon's memory.
_LONGEST = MIB
_DEEPEST = 32


def split_words(text: str, escape: str) -> list[str]:
    """At white space outside quotes. The words keep their quotes."""
    return _word(escape).findall(text)


@cache
def _word(escape: str) -> re.Pattern[str]:
    it = re.escape(escape)
    return re.compile(rf"""(?:{it}.|"(?:{it}.|[^"])*+"?|'[^']*+'?|\S)++""", re.S)


def expand(word: str, variables: Mapping[str, str], escape: str) -> str:
    """Without its quotes and escapes, and with the variables' values. An unset variable is empty."""
    return _Reader(word, variables, escape).until("", quotes=True)


def expand_heredoc(text: str, variables: Mapping[str, str]) -> str:
    """As a shell would: quotes are plain text."""
    return _Reader(text, variables, "\\").until("", quotes=False, escapable="$\\")


class _Reader:
    def __init__(self, text: str, variables: Mapping[str, str], escape: str) -> None:
        self._text, self._variables, self._escape = text, variables, escape
        self._at = self._depth = self._added = 0

    def until(self, end: str, *, quotes: bool, escapable: str | None = None) -> str:
        """Read past the character `end`, or with "" to the end. Only `escapable` ones can be escaped."""
        parts = []
        while (char := self._take()) != end:
            if not char:
                raise self._unclosed(end)
            if char == "$":
                parts.append(self._variable())
            elif char == self._escape and (escapable is None or self._next_is(escapable)):
                parts.append(self._take())
            elif char == '"' and quotes:
                parts.append(self.until('"', quotes=False, escapable='"$' + self._escape))
            elif char == "'" and quotes:
                if (close := self._text.find("'", self._at)) < 0:
                    raise self._unclosed("'")
                parts.append(self._text[self._at : close])
                self._at = close + 1
            else:
                parts.append(char)
        return "".join(parts)

    def _variable(self) -> str:
        braced = self._next_is("{")
        self._at += braced
        name = self._match(_NAME)
        if not braced:
            return self._value(name) if name else "$"
        if name and self._next_is("}"):
            self._at += 1
            return self._value(name)
        if not (name and (operator := self._match(_OPERATOR))):
            raise InvalidRequest(
                f"the substitution in {self._text[:200]!r} is not supported",
                "write ${NAME}, ${NAME:-DEFAULT}, ${NAME:+OTHER} or ${NAME:?MESSAGE}",
            )
        self._depth += 1
        if self._depth > _DEEPEST:
            raise LimitExceeded(f"substitutions are nested over {_DEEPEST} deep")
        other = self.until("}", quotes=True)
        self._depth -= 1
        is_set = bool(self._variables.get(name)) if operator[0] == ":" else name in self._variables
        if operator[-1] == "?" and not is_set:
            raise InvalidRequest(f"{name}: {other or 'it is not set'}", "give it with --build-arg")
        if operator[-1] == "+":
            return other if is_set else ""
        return self._value(name) if is_set else other

    def _value(self, name: str) -> str:
        value = self._variables.get(name, "")
        self._added += len(value)
        if self._added > _LONGEST:
            raise LimitExceeded(f"its variables come to over {format_size(_LONGEST)}", "use a file")
        return value

    def _take(self) -> str:
        self._at += 1
        return self._text[self._at - 1 : self._at]

    def _next_is(self, chars: str) -> bool:
        return self._at < len(self._text) and self._text[self._at] in chars

    def _match(self, pattern: re.Pattern[str]) -> str:
        found = match[0] if (match := pattern.match(self._text, self._at)) else ""
        self._at += len(found)
        return found

    def _unclosed(self, end: str) -> InvalidRequest:
        return InvalidRequest(f"{self._text[:200]!r} lacks a closing {end}", "add it")
