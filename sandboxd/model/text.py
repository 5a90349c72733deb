"""Rules for text that comes from users and guests."""

import difflib
from collections.abc import Iterable
from typing import Annotated

from msgspec import Meta

#: Text that can go to execve.
Argument = Annotated[str, Meta(pattern=r"^[^\x00]*$")]
VariableName = Annotated[str, Meta(pattern=r"^[^\x00=]+$")]
#: What a request calls a template, an image, a checkpoint or a language.
Name = Annotated[str, Meta(max_length=1024)]
_LONGEST_MESSAGE = 4096


def shortened(text: str, most: int) -> str:
    """Without its middle, since a message has its cause at the start and its fix at the end."""
    if len(text) <= most:
        return text
    return f"{text[: most // 2]}[... {len(text) - most} characters ...]{text[-(most // 2) :]}"


def printable(text: str) -> str:
    """Spell out control characters, so that text can neither start a line nor steer a terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def sendable(message: str) -> str:
    """A message may quote a huge value, or a URL's undecodable bytes."""
    return shortened(message, _LONGEST_MESSAGE).encode(errors="backslashreplace").decode()


def suggest(word: str, known: Iterable[str]) -> str:
    """The fix for an unknown name: the nearest known one, else the choices."""
    names = sorted(known)
    if close := difflib.get_close_matches(word[:256].lower(), names, n=1):
        return f"did you mean {close[0]!r}?"
    return "choose from " + ", ".join(names[:20]) + (", ..." if len(names) > 20 else "")
