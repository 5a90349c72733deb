"""Read a samples CSV: ours, that of AWS's harness, or either after a spreadsheet has had it.

The file is read in blocks. numpy parses a clean block; one that it refuses is read again field by field,
which either copes or names the line and column.
"""

import csv
import io
import itertools
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

import numpy as np
from numpy.typing import NDArray

from sandboxd.errors import InvalidRequest
from sandboxd.sweep import columns
from sandboxd.sweep.textfile import open_text

Rows = NDArray[np.void]
_BLOCK = 1 << 22
_TITLE_LINES = 50
_TOTALS = ("total", "grand total", "sum", "average")
_MOST = 2**31 - 1


@dataclass(frozen=True)
class Samples:
    """The rows of each config and density, less the warm-up. A text column holds indexes into `texts`."""

    cells: dict[tuple[str, int], Rows]
    texts: list[str]


@dataclass(frozen=True)
class _Layout:
    path: Path
    delimiter: str
    names: list[str]
    header_line: int
    used: dict[str, int]

    def rows(self, text: str, first_line: int) -> Iterator[tuple[int, list[str]]]:
        """Each row with its line, less blank rows, comments, totals, and the headers of joined files."""
        reader = csv.reader(io.StringIO(text), delimiter=self.delimiter, skipinitialspace=True)
        line = first_line
        try:
            for row in reader:
                first = row[0].lstrip() if row else ""
                header = column_at(row, self.used["density"]).strip().lower() == "density"
                total = column_at(row, self.used["config"]).strip().lower() in _TOTALS
                if not (header or total or first.startswith(("#", "```"))) and "".join(row).strip("\x1a \t"):
                    yield line, row
                line = first_line + reader.line_num
        except csv.Error as error:
            raise InvalidRequest(f"{self.path}: line {line}: {error}", "look for an unclosed quote") from None

    def error(self, line: int, index: int, cause: str, fix: str) -> InvalidRequest:
        name = f" ({self.names[index]})" if index < len(self.names) else ""
        return InvalidRequest(f"{self.path}: line {line}, column {index + 1}{name}: {cause}", fix)


def column_at(row: list[str], index: int) -> str:
    return row[index] if index < len(row) else ""


class _Texts(dict[str, int]):
    """Numbers each distinct text. Spellings that differ only in padding share a number."""

    def __init__(self) -> None:
        self.numbers: dict[str, int] = {"": 0}
        self.totals: list[int] = []

    def __missing__(self, raw: str) -> int:
        self[raw] = self.numbers.setdefault(raw.strip(), len(self.numbers))
        if raw.strip().lower() in _TOTALS:
            self.totals.append(self[raw])
        return self[raw]


def read_samples(path: Path, decimal: str | None = None) -> Samples:
    decimal = decimal or _find_decimal_mark(path)
    texts = _Texts()
    parts: dict[int, list[Rows]] = defaultdict(list)
    with open_text(path) as file:
        layout = _read_header(path, file)
        for line, block in _blocks(file, layout.header_line + 1):
            rows = _parse_quickly(layout, block, decimal, texts)
            if rows is None:
                rows = _parse_carefully(layout, block, line, decimal, texts)
            rows = rows[rows["round"] > 0]
            keys = rows["config"].astype(np.int64) << 32 | rows["density"]
            order = np.argsort(keys, kind="stable")
            distinct, starts = np.unique(keys[order], return_index=True)
            for key, indexes in zip(distinct.tolist(), np.split(order, starts[1:]), strict=False):
                parts[key].append(rows[indexes])
    if not parts:
        raise InvalidRequest(
            f"{path} has no samples after the warm-up", "round 0 is left out, so measure more"
        )
    names = list(texts.numbers)
    cells = {(names[key >> 32], key & _MOST): np.concatenate(parts.pop(key)) for key in sorted(parts)}
    return Samples(cells, names)


def _read_header(path: Path, file: TextIO) -> _Layout:
    best: tuple[int, list[str]] = 1, []
    for line, text in enumerate(itertools.islice(iter(lambda: file.readline(1 << 16), ""), _TITLE_LINES), 1):
        for delimiter in ",;\t|":
            fields = next(csv.reader([text], delimiter=delimiter, skipinitialspace=True), [])
            names = [columns.column_name(field) for field in fields]
            found = [name for name in columns.REQUIRED if name in names]
            if len(found) == len(columns.REQUIRED):
                return _layout(path, delimiter, names, line)
            if len(found) > len(best[1]):
                best = line, found
    missing = ", ".join(name for name in columns.REQUIRED if name not in best[1])
    raise InvalidRequest(
        f"{path}: line {best[0]}: the header has no column {missing}",
        f"give a run's folder, or a CSV of samples with {', '.join(columns.REQUIRED)}",
    )


def _layout(path: Path, delimiter: str, names: list[str], line: int) -> _Layout:
    layout = _Layout(path, delimiter, names, line, {})
    for name in (*columns.WHOLE, *columns.TIMES, *columns.TEXT):
        heading = name if name in names else columns.STAND_INS.get(name, name)
        places = [i for i, other in enumerate(names) if other == heading]
        if len(places) > 1:
            raise layout.error(line, places[1], f"column {places[0] + 1} has the same name", "remove one")
        if places:
            layout.used[name] = places[0]
    return layout


def _blocks(file: TextIO, line: int) -> Iterator[tuple[int, str]]:
    while block := file.read(_BLOCK):
        block += file.readline()
        if block.count('"') % 2:  # it may have ended within a quoted field
            for more in itertools.islice(iter(file.readline, ""), 1000):
                block += more
                if more.count('"') % 2:
                    break
        yield line, block
        line += block.count("\n")


def _find_decimal_mark(path: Path) -> str:
    """From the first duration that can be read only one way."""
    with open_text(path) as file:
        layout = _read_header(path, file)
        index, doubt = layout.used["duration_us"], None
        for first_line, block in _blocks(file, layout.header_line + 1):
            if "." not in block and (layout.delimiter == "," or "," not in block) and '"' not in block:
                continue
            for line, row in layout.rows(block, first_line):
                text = column_at(row, index)
                mark = columns.decimal_mark(text)
                if mark == "?" and layout.delimiter == "," and "." in text:
                    return "."
                if mark == "?":
                    doubt = doubt or (line, text)
                elif mark:
                    return mark
            if not doubt:
                return "," if layout.delimiter == ";" and "." not in block else "."
    if doubt:
        cause = f"{doubt[1]!r} may have a decimal mark or a thousands mark"
        raise layout.error(doubt[0], index, cause, "say which with --decimal point or --decimal comma")
    return "."


def _row_type(layout: _Layout) -> np.dtype[np.void]:
    def kind(name: str) -> str:
        return "f8" if name == "duration_us" else "f4" if name in columns.TIMES else "i4"

    return np.dtype([(name, kind(name)) for name in layout.used])


def _parse_quickly(layout: _Layout, block: str, decimal: str, texts: _Texts) -> Rows | None:
    used = {index: name for name, index in layout.used.items()}
    converters: dict[int | str, Callable[[str], Any]] = {
        index: texts.__getitem__ for index, name in used.items() if name in columns.TEXT
    }
    if decimal == ",":
        if "." in block or layout.delimiter == ",":
            read = columns.number_reader(decimal)
            converters |= {index: read for index, name in used.items() if name not in columns.TEXT}
        else:
            block = block.replace(",", ".")
            converters = dict.fromkeys(converters, lambda text: texts[text.replace(".", ",")])
    if "#" in block and (block.startswith("#") or "\n#" in block):
        return None
    fields = [
        (used.get(i, f"_{i}"), "U1" if i not in used else "i4" if used[i] in columns.TEXT else "f8")
        for i in range(len(layout.names))
    ]
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of a block with no rows
            parsed = np.loadtxt(
                block.split("\n"),
                np.dtype(fields),
                comments=None,
                delimiter=layout.delimiter,
                quotechar='"',
                converters=converters,
                usecols=range(len(fields)) if _has_open_end(layout) else None,
                ndmin=1,
                encoding="utf-8",
            )
    except ValueError:
        return None
    if f'{layout.delimiter} "' in block or (parsed["config"] == 0).any():
        return None
    if texts.totals and np.isin(parsed["config"], texts.totals).any():
        return None
    rows = np.empty(len(parsed), _row_type(layout))
    for name in layout.used:
        values = parsed[name]
        most = _MOST if name in columns.WHOLE else 1e30
        if name not in columns.TEXT and not ((values >= columns.WHOLE.get(name, 0)) & (values <= most)).all():
            return None
        rows[name] = values
        if name in columns.WHOLE and (rows[name] != values).any():
            return None
    return rows


def _has_open_end(layout: _Layout) -> bool:
    """AWS's harness ends a row with a CPU list, and does not quote its commas."""
    return layout.names[-1] == "cpuset"


def _parse_carefully(layout: _Layout, block: str, first_line: int, decimal: str, texts: _Texts) -> Rows:
    read = columns.number_reader(decimal)
    width, needed = len(layout.names), max(layout.used.values()) + 1
    cut_line = None if block.endswith("\n") else first_line + block.count("\n")

    def value(line: int, name: str, index: int, text: str) -> float:
        if not text.strip() and name in columns.REQUIRED:
            raise layout.error(line, index, "the value is missing", "fill it in, or delete the row")
        if name in columns.TEXT:
            return texts[text]
        try:
            number = read(text) if text.strip() else 0
        except ValueError:
            fix = f"give a plain number from 0 up, like 1234{decimal}5"
            if columns.decimal_mark(text) not in (None, decimal):
                fix += ", or name the file's decimal mark with --decimal"
            raise layout.error(line, index, f"cannot read {text[:40]!r}", fix) from None
        least = columns.WHOLE.get(name)
        if number > 1e30 or (least is not None and (number % 1 or not least <= number <= _MOST)):
            fix = "give microseconds" if least is None else f"give a whole number from {least} up"
            raise layout.error(line, index, f"{text[:40]!r} is not possible", fix)
        return number

    rows = []
    for line, row in layout.rows(block, first_line):
        if len(row) < (width if line == cut_line else needed):
            raise layout.error(line, len(row), "the row ends early", "complete it, or delete it")
        if "".join(row[width:]).strip() and not _has_open_end(layout):
            fix = f"put quotes around values that hold {layout.delimiter!r}"
            raise layout.error(line, width, f"the header has only {width} columns", fix)
        rows.append(tuple(value(line, name, index, row[index]) for name, index in layout.used.items()))
    return np.array(rows, _row_type(layout))
