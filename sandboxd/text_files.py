"""Read the text files and tables that users give us, as editors and spreadsheets save them."""

import csv
import gzip
import io
import itertools
import json
import logging
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from sandboxd.errors import InvalidRequest

_GZIP, _WORKBOOKS = b"\x1f\x8b", (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_LINE = re.compile(r"([^\r\n]*)(?:\r\n?|\n|\Z)")
_TITLE_LINES = 50
_BLOCK = 1 << 20

csv.field_size_limit(1 << 24)
logging.getLogger("bs4.dammit").setLevel(logging.ERROR)  # it calls an empty file undecodable


def read_text(path: Path) -> str:
    """Plain or gzip, in Unicode or else Windows-1252. Line endings are left as they are."""
    try:
        data = path.read_bytes()
        data = gzip.decompress(data) if data.startswith(_GZIP) else data
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InvalidRequest(f"{path} is a damaged gzip file: {error}", "fetch it again") from None
    except OSError as error:
        raise InvalidRequest(f"cannot read {path}: {error.strerror}", "check the path") from None
    if data.startswith(_WORKBOOKS):
        raise InvalidRequest(f"{path} is a workbook or an archive, not text", "save or unpack it as text")
    return decode_text(data)


def decode_text(data: bytes) -> str:
    from bs4.dammit import UnicodeDammit  # slow to import

    # The first of these that fits is taken. Detectors that weigh the text misread short UTF-8 files.
    encodings = [json.detect_encoding(data), "windows-1252", "latin-1"]
    return UnicodeDammit(data, user_encodings=encodings).unicode_markup or ""


def content_lines(text: str) -> Iterator[tuple[int, str]]:
    """Each line with its number, less blank lines and comments."""
    for number, found in enumerate(_LINE.finditer(text), 1):
        line = found[1].lstrip("\ufeff").rstrip("\x1a \t")
        if line.strip() and not line.lstrip().startswith(("#", "//")):
            yield number, line


@dataclass(frozen=True)
class Table:
    """`header` has the headings as written, and `names` as understood. `text` has rows from `start` on."""

    path: Path
    text: str
    delimiter: str
    header: list[str]
    names: list[str]
    header_line: int
    start: int

    def blocks(self) -> Iterator[tuple[int, str]]:
        """The text of whole rows, about a megabyte at a time, with the number of its first line."""
        text, start, line = self.text, self.start, self.header_line + 1
        while start < len(text):
            end, reach, quotes = start, start + _BLOCK, 0
            while reach >= end:
                counted, end = end, next(_LINE.finditer(text, reach)).end()
                quotes += text.count('"', counted, end)
                reach = text.find('"', end) if quotes % 2 else -1
            yield line, (block := text[start:end])
            start, line = end, line + block.count("\n") + block.count("\r") - block.count("\r\n")

    def rows(self, block: str, first_line: int) -> Iterator[tuple[int, list[str]]]:
        """A block's rows with their lines, less blank rows, comments, and the headers of joined files."""
        reader = csv.reader(io.StringIO(block, newline=""), delimiter=self.delimiter, skipinitialspace=True)
        line = first_line
        try:
            for row in reader:
                first = row[0].lstrip("\ufeff \t") if row else ""
                skipped = first.startswith(("#", "```")) or [first, *row[1:]] == self.header
                if not skipped and "".join(row).strip("\x1a \t"):
                    yield line, row
                line = first_line + reader.line_num
        except csv.Error as error:
            raise InvalidRequest(f"{self.path}: line {line}: {error}", "look for an unclosed quote") from None

    def error(self, line: int, index: int, cause: str, fix: str) -> InvalidRequest:
        name = f" ({self.names[index]})" if index < len(self.names) else ""
        return InvalidRequest(f"{self.path}: line {line}, column {index + 1}{name}: {cause}", fix)


def find_table(path: Path, text: str, required: Sequence[str], name_of: Callable[[str], str]) -> Table:
    """The header is the first line with every `required` name, or else the line with the most of them."""
    best, most = Table(path, text, ",", [], [], 1, 0), 0
    lines = ((n, line) for n, line in enumerate(_LINE.finditer(text), 1) if line[1].strip())
    uncommented = ((n, line) for n, line in lines if not name_of(line[1][:80]).startswith("#"))
    for (number, line), delimiter in itertools.product(itertools.islice(uncommented, _TITLE_LINES), ",;\t|"):
        header = next(csv.reader([line[1][: 1 << 16]], delimiter=delimiter, skipinitialspace=True))
        names = list(map(name_of, header))
        if (found := len(set(required) & set(names))) > most:
            best, most = Table(path, text, delimiter, header, names, number, line.end()), found
    return best
