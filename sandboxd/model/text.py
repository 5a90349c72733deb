"""Rules for text that comes from users and guests."""

import difflib
from collections.abc import Iterable
from typing import Annotated

from msgspec import Meta

#: Text that can go to execve.
Argument = Annotated[str, Meta(pattern=r"^[^\x00]*$")]
VariableName = Annotated[str, Meta(pattern=r"^[^\x00=]+$")]


def printable(text: str) -> str:
    """Spell out control characters, so that text can neither start a line nor steer a terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def sendable(message: str) -> str:
    """A message may quote a URL's undecodable bytes."""
    return message.encode(errors="backslashreplace").decode()


def suggest(word: str, known: Iterable[str]) -> str:
    """The fix for an unknown name: the nearest known one, else the choices."""
    names = sorted(known)
    if close := difflib.get_close_matches(word.lower(), names, n=1):
        return f"did you mean {close[0]!r}?"
    return "choose from " + ", ".join(names[:20]) + (", ..." if len(names) > 20 else "")
