"""The columns of a samples CSV, and numbers as spreadsheets write them."""

import math
import re
from collections.abc import Callable

from sandboxd.model import command

#: The keys of a command's `timing`, after the two parts of a rollout that lie outside its commands.
CAUSES = ("create", "destroy", *command.CAUSES, *command.MEMORY_CAUSES)
REQUIRED = ("config", "density", "round", "duration_us")
#: Each whole-numbered column, and its least value.
WHOLE = {"density": 1, "round": 0, "repeat": 0, "retries": 0}
TIMES = ("duration_us", "think_us", *(f"{cause}_us" for cause in CAUSES))
TEXT = ("config", "task", "verdict", "turn_us")
#: What stands in for a column in the files of AWS's harness.
STAND_INS = {"task": "instance_id", "verdict": "exit_code"}
WRITTEN = ("config", "density", "repeat", "round", "task", "verdict", "retries", *TIMES, "turn_us")
#: The verdict of a rollout that the infrastructure failed begins with this.
ERROR = "error:"

_SPACES = " '\u00a0\u202f\u2009\u2019"
_AMBIGUOUS = re.compile(r"[1-9][0-9]{0,2}[.,][0-9]{3}")
# A short whole number, or what begins with a letter and is no truth value or date.
_MONTHS = "jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec"
_SAFE_TEXT = re.compile(
    rf"(?is)0|[1-9][0-9]{{0,10}}|(?!(?:true|false|(?:{_MONTHS})[a-z]*\W*\d[\d\W]*)\Z)[^\W\d_].*"
)


def column_name(heading: str) -> str:
    """`Duration (µs)` is `duration_us`."""
    words = re.findall(r"[^\W_]+", heading.casefold().replace("\u03bc", "u"))
    return "_".join(words)


def number_reader(decimal: str) -> Callable[[str], float]:
    """Reads numbers whose decimal mark is `decimal`. The other mark, or a space, may group thousands."""
    groupers = _SPACES + ("," if decimal == "." else ".")
    grouped = re.compile(
        rf"[1-9][0-9]{{0,2}}(?:(?:[{groupers}][0-9]{{2,3}})*[{groupers}][0-9]{{3}})(?:\{decimal}[0-9]*)?"
    )
    ungroup = str.maketrans(decimal, ".", groupers)

    def read(text: str) -> float:
        text = text.strip().removeprefix("'")
        if grouped.fullmatch(text):
            return float(text.translate(ungroup))
        if (
            groupers[-1] in text
            or "_" in text
            or not 0 <= (value := float(text.replace(",", "."))) < math.inf
        ):
            raise ValueError(text)
        return value

    return read


def decimal_mark(text: str) -> str | None:
    """The mark that this number proves; "?" if it reads both ways, as 1,234 does; None if it has neither."""
    text = text.strip()
    marks = [char for char in text if char in ".,"]
    if not marks:
        return None
    if _AMBIGUOUS.fullmatch(text):
        return "?"
    if len(marks) > 1 and len(set(marks)) == 1:
        return "," if marks[0] == "." else "."
    return marks[-1]


def as_cell(text: str) -> str:
    """An apostrophe marks text that a spreadsheet would change, or whose spaces would pass for padding."""
    return text if _SAFE_TEXT.fullmatch(text) and text == text.strip() else f"'{text}"


def from_cell(cell: str) -> str:
    return cell[1:] if cell.startswith("'") else cell.strip()
