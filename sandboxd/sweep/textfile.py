"""Open a user's text file, however it was saved."""

import codecs
import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, TextIO, cast

from sandboxd.errors import InvalidRequest

_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


def _as_windows_text(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    return error.object[error.start : error.end].decode("cp1252", "replace"), error.end


codecs.register_error("sandboxd.cp1252", _as_windows_text)


def _encoding(head: bytes) -> str:
    if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if len(head) == 4 and b"\0\0" in (head[1::2], head[::2]):
        return "utf-16-le" if head[0] else "utf-16-be"
    return "utf-8-sig"


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Plain or gzip; UTF-8, UTF-16 or Windows-1252; any line ending, which reads as a line feed."""
    try:
        with ExitStack() as stack:
            raw: IO[bytes] = stack.enter_context(path.open("rb"))
            head = cast(io.BufferedReader, raw).peek(4)[:4]
            if head.startswith(b"\x1f\x8b"):
                unpacked = stack.enter_context(gzip.GzipFile(fileobj=raw))
                raw, head = cast(IO[bytes], unpacked), unpacked.peek(4)[:4]
            if head.startswith(_WORKBOOKS):
                raise InvalidRequest(
                    f"{path} is a workbook or an archive, not text", "save or unpack it as text"
                )
            yield io.TextIOWrapper(raw, _encoding(head), "sandboxd.cp1252")
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InvalidRequest(f"{path} is a damaged gzip file: {error}", "fetch it again") from None
    except OSError as error:
        raise InvalidRequest(f"cannot read {path}: {error.strerror}", "check the path") from None
