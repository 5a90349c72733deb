"""Read a samples CSV: ours, that of AWS's harness, or either after a spreadsheet has had it.

The file is read in blocks. numpy parses a clean block; one that it refuses is read again field by field,
which either copes or names the line and column.
"""

import io
import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sandboxd.errors import InvalidRequest
from sandboxd.sweep import columns
from sandboxd.text_files import Table, find_table, read_text

Rows = NDArray[np.void]
_TOTALS = ("total", "grand total", "sum", "average")
_MOST = 2**31 - 1


@dataclass(frozen=True)
class Samples:
    """The rows of each config and density, less the warm-up. A text column holds indexes into `texts`."""

    cells: dict[tuple[str, int], Rows]
    texts: list[str]


@dataclass(frozen=True)
class _Layout:
    """`used` gives the place of each column that is read."""

    table: Table
    used: dict[str, int]

    def rows(self, block: str, first_line: int) -> Iterator[tuple[int, list[str]]]:
        """Less totals, and the headers of joined files however they are spelt."""
        for line, row in self.table.rows(block, first_line):
            config, density = (self.cell(row, name).strip().lower() for name in ("config", "density"))
            if config not in _TOTALS and density != "density":
                yield line, row

    def cell(self, row: list[str], name: str) -> str:
        return row[self.used[name]] if self.used[name] < len(row) else ""


class _Texts(dict[str, int]):
    """Numbers each distinct text. Spellings that differ only in padding share a number."""

    def __init__(self) -> None:
        self.numbers: dict[str, int] = {"": 0}
        self.totals: list[int] = []

    def __missing__(self, raw: str) -> int:
        self[raw] = self.numbers.setdefault(columns.from_cell(raw), len(self.numbers))
        if raw.strip().lower() in _TOTALS:
            self.totals.append(self[raw])
        return self[raw]


def read_samples(path: Path, decimal: str | None = None) -> Samples:
    layout = _layout(find_table(path, read_text(path), columns.REQUIRED, columns.column_name))
    decimal = decimal or _find_decimal_mark(layout)
    texts = _Texts()
    parts: dict[int, list[Rows]] = defaultdict(list)
    for line, block in layout.table.blocks():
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


def _layout(table: Table) -> _Layout:
    if missing := ", ".join(name for name in columns.REQUIRED if name not in table.names):
        raise InvalidRequest(
            f"{table.path}: line {table.header_line}: the header has no column {missing}",
            f"give a run's folder, or a CSV of samples with {', '.join(columns.REQUIRED)}",
        )
    used = {}
    for name in (*columns.WHOLE, *columns.TIMES, *columns.TEXT):
        heading = name if name in table.names else columns.STAND_INS.get(name, name)
        places = [i for i, other in enumerate(table.names) if other == heading]
        if len(places) > 1:
            cause = f"column {places[0] + 1} has the same name"
            raise table.error(table.header_line, places[1], cause, "remove one")
        if places:
            used[name] = places[0]
    return _Layout(table, used)


def _find_decimal_mark(layout: _Layout) -> str:
    """From the first duration that can be read only one way."""
    table, doubt = layout.table, None
    for first_line, block in table.blocks():
        if "." not in block and (table.delimiter == "," or "," not in block) and '"' not in block:
            continue
        for line, row in layout.rows(block, first_line):
            text = layout.cell(row, "duration_us")
            mark = columns.decimal_mark(text)
            if mark == "?" and table.delimiter == "," and "." in text:
                return "."
            if mark == "?":
                doubt = doubt or (line, text)
            elif mark:
                return mark
        if not doubt:
            return "," if table.delimiter == ";" and "." not in block else "."
    if doubt:
        cause = f"{doubt[1]!r} may have a decimal mark or a thousands mark"
        fix = "say which with --decimal point or --decimal comma"
        raise table.error(doubt[0], layout.used["duration_us"], cause, fix)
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
        if "." in block or layout.table.delimiter == ",":
            read = columns.number_reader(decimal)
            converters |= {index: read for index, name in used.items() if name not in columns.TEXT}
        else:
            block = block.replace(",", ".")
            converters = dict.fromkeys(converters, lambda text: texts[text.replace(".", ",")])
    if "#" in block and re.search(r"(^|[\r\n])#", block):
        return None
    fields = [
        (used.get(i, f"_{i}"), "U1" if i not in used else "i4" if used[i] in columns.TEXT else "f8")
        for i in range(len(layout.table.names))
    ]
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of a block with no rows
            parsed = np.loadtxt(
                io.StringIO(block, newline=""),
                np.dtype(fields),
                comments=None,
                delimiter=layout.table.delimiter,
                quotechar='"',
                converters=converters,
                usecols=range(len(fields)) if _has_open_end(layout) else None,
                ndmin=1,
                encoding="utf-8",
            )
    except ValueError:
        return None
    if f'{layout.table.delimiter} "' in block or (parsed["config"] == 0).any():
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
    return layout.table.names[-1] == "cpuset"


def _parse_carefully(layout: _Layout, block: str, first_line: int, decimal: str, texts: _Texts) -> Rows:
    read = columns.number_reader(decimal)
    width, needed = len(layout.table.names), max(layout.used.values()) + 1
    cut_line = None if block.endswith(("\n", "\r")) else first_line + block.count("\n")

    def value(line: int, name: str, index: int, text: str) -> float:
        if not text.strip() and name in columns.REQUIRED:
            raise layout.table.error(line, index, "the value is missing", "fill it in, or delete the row")
        if name in columns.TEXT:
            return texts[text]
        try:
            number = read(text) if text.strip() else 0
        except ValueError:
            fix = f"give a plain number from 0 up, like 1234{decimal}5"
            if columns.decimal_mark(text) not in (None, decimal):
                fix += ", or name the file's decimal mark with --decimal"
            raise layout.table.error(line, index, f"cannot read {text[:40]!r}", fix) from None
        least = columns.WHOLE.get(name)
        if number > 1e30 or (least is not None and (number % 1 or not least <= number <= _MOST)):
            fix = "give microseconds" if least is None else f"give a whole number from {least} up"
            raise layout.table.error(line, index, f"{text[:40]!r} is not possible", fix)
        return number

    rows = []
    for line, row in layout.rows(block, first_line):
        if len(row) < (width if line == cut_line else needed):
            raise layout.table.error(line, len(row), "the row ends early", "complete it, or delete it")
        if "".join(row[width:]).strip() and not _has_open_end(layout):
            fix = f"put quotes around values that hold {layout.table.delimiter!r}"
            raise layout.table.error(line, width, f"the header has only {width} columns", fix)
        rows.append(tuple(value(line, name, index, row[index]) for name, index in layout.used.items()))
    return np.array(rows, _row_type(layout))
