"""From a Dockerfile's text to its instructions: directives, comments, continued lines and heredocs."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from sandboxd.dockerfile.words import split_words
from sandboxd.errors import InvalidRequest, SandboxdError

_DIRECTIVE = re.compile(r"[ \t]*#[ \t]*(syntax|escape|check)[ \t]*=(.*)", re.I)
_OWN_SYNTAX = re.compile(r"([\w.-]+/)?docker/dockerfile(-upstream)?([:@]\S+)?")
_FLAG = re.compile(r"""--([^\s=]+)(?:=((?:"[^"]*"|'[^']*'|\S)*))?\s*""")
_HEREDOC = re.compile(r"""\d*<<(-?)(?:"([^"]+)"|'([^']+)'|\\([\w.-]+)|([^\W\d][\w.-]*))""")
_HEREDOC_MARK = re.compile(r"\d*<<-?")

_Lines = Iterator[tuple[int, str]]


@dataclass(frozen=True)
class Heredoc:
    name: str
    text: str
    #: Its name was not quoted, so variables in it count.
    expands: bool


@dataclass(frozen=True)
class Instruction:
    """`rest` is what follows the keyword and the flags, as it was written."""

    line: int
    keyword: str
    flags: dict[str, str]
    rest: str
    heredocs: tuple[Heredoc, ...]
    #: What starts an escape in this file: a backslash or a backtick.
    escape: str

    def __str__(self) -> str:
        flags = (f"--{name}={value}".removesuffix("=") for name, value in self.flags.items())
        return " ".join((self.keyword, *flags, self.rest))

    @property
    def words(self) -> list[str]:
        """With their quotes and variables still in them."""
        return split_words(self.rest, self.escape)

    @property
    def as_list(self) -> list[str] | None:
        """`rest` as a JSON list, if it is one."""
        return _json_list(self.rest)


@contextmanager
def at_line(number: int) -> Iterator[None]:
    """Errors of the block name this line."""
    try:
        yield
    except SandboxdError as error:
        raise error.about(f"Dockerfile line {number}") from None


def read_instructions(text: str) -> list[Instruction]:
    lines = re.split(r"\r\n?|\n", text.rstrip("\x1a"))
    escape, numbered, found = _read_directives(lines), enumerate(lines, 1), []
    for number, line in numbered:
        if not _is_blank(line):
            with at_line(number):
                whole = _continued(line.lstrip("\ufeff"), numbered, escape)
                found.append(_instruction(number, whole, numbered, escape))
    return found


def _read_directives(lines: list[str]) -> str:
    """Gives the escape character."""
    escape = "\\"
    for number, line in enumerate(lines, 1):
        if not (match := _DIRECTIVE.fullmatch(line)):
            break
        name, value = match[1].lower(), match[2].strip()
        with at_line(number):
            if name == "escape" and (escape := value) not in ("\\", "`"):
                raise InvalidRequest(f"{value!r} cannot be the escape character", "give \\ or `")
            if name == "syntax" and not _OWN_SYNTAX.fullmatch(value):
                raise InvalidRequest(f"the syntax {value!r} is not supported", "use docker/dockerfile")
    return escape


def _is_blank(line: str) -> bool:
    return line.lstrip("\ufeff").lstrip()[:1] in ("", "#")


def _continued(line: str, following: _Lines, escape: str) -> str:
    parts = []
    while (bare := line.rstrip(" \t")).endswith(escape) and not bare.endswith(2 * escape):
        parts.append(bare[:-1])
        line = next((it for _, it in following if not _is_blank(it)), "")
    return "".join((*parts, line)).strip()


def _instruction(number: int, line: str, following: _Lines, escape: str) -> Instruction:
    keyword, rest = (*line.split(None, 1), "", "")[:2]
    keyword, flags, start = keyword.upper(), {}, 0
    while match := _FLAG.match(rest, start):
        if match[1] in flags and match[1] != "mount":
            raise InvalidRequest(f"{keyword} has --{match[1]} twice", "give it once")
        flags[match[1]], start = match[2] or "", match.end()
    rest = rest[start:]
    takes_heredocs = keyword in ("RUN", "COPY", "ADD") and "<<" in rest and _json_list(rest) is None
    heredocs = tuple(_heredocs(split_words(rest, "\\"), following)) if takes_heredocs else ()
    if any("\0" in text for text in (line, *(_json_list(rest) or ()), *(it.text for it in heredocs))):
        raise InvalidRequest("it holds a NUL character", "save the Dockerfile as text")
    return Instruction(number, keyword, flags, rest, heredocs, escape)


def without_heredocs(words: list[str]) -> list[str]:
    return [word for word in _marks_joined(words) if not _HEREDOC.fullmatch(word)]


def _marks_joined(words: list[str]) -> Iterator[str]:
    """`<< EOF` as the one word `<<EOF`."""
    pending = iter(words)
    for word in pending:
        yield word + next(pending, "") if _HEREDOC_MARK.fullmatch(word) else word


def _heredocs(words: list[str], following: _Lines) -> Iterator[Heredoc]:
    for match in filter(None, map(_HEREDOC.fullmatch, _marks_joined(words))):
        name, lines = match[match.lastindex or 0], []
        for _, written in following:
            if (line := written.lstrip("\t") if match[1] else written) == name:
                break
            lines.append(line + "\n")
        else:
            raise InvalidRequest(f"the heredoc {name} never ends", f"end it with {name}, without spaces")
        yield Heredoc(name, "".join(lines), expands=match[5] is not None)


def _json_list(text: str) -> list[str] | None:
    """Anything else is a shell line, such as `[ -f x ]`."""
    try:
        words = json.loads(text) if text.startswith("[") else None
        "".join(words).encode()  # type: ignore[arg-type]
    except (ValueError, TypeError, RecursionError):
        return None
    return words
