"""A layer's tree on disk. Each folder is a record of its own, so a look-up in a large layer reads little.

A record is its length and a marshalled value. The file ends with the offset of the first record to read.
"""

import marshal
import os
from collections.abc import Sequence
from functools import cached_property
from typing import Any, BinaryIO, NamedTuple

from sandboxd.templates.layers.assumptions import Assumptions
from sandboxd.templates.layers.tree import WHITEOUT, Entry, File, Folder, Meta

_MARSHAL_VERSION = 4
_NUMBER = 8


class Summary(NamedTuple):
    #: Of the plain tar. Empty for a layer that was made from others.
    diff_id: str
    #: About what it takes on disk, without the index.
    size: int
    #: It changes nothing.
    empty: bool
    #: It hides all the layers below.
    opaque: bool
    #: What it does depends on the layers below. The index then has its assumptions and its entries.
    depends: bool


def write_index(
    out: BinaryIO, summary: Summary, root: Folder, assumptions: Assumptions | None, entries: Sequence[Entry]
) -> None:
    """`assumptions` is None for a layer that cannot be used as it is over any layers."""
    numbers = {WHITEOUT: 0}

    def put(value: Any) -> int:
        data, offset = marshal.dumps(value, _MARSHAL_VERSION), out.tell()
        out.write(len(data).to_bytes(_NUMBER, "little") + data)
        return offset

    def record(node: File | Folder) -> tuple[object, ...]:
        if isinstance(node, File):
            return tuple(node.meta), numbers.setdefault(node, len(numbers)), node.place
        return tuple(node.meta), node.opaque, put({name: record(it) for name, it in node.children.items()})

    log = put([(path, link, record(file)) for path, link, file in entries])
    out.write(put((tuple(summary), record(root), put(assumptions), log)).to_bytes(_NUMBER, "little"))
    out.flush()


class Index:
    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._files = {0: WHITEOUT}
        self.size = os.fstat(descriptor).st_size
        summary, root, self._assumptions, self._entries = self.read(self._number(self.size - _NUMBER))
        self.summary = Summary(*summary)
        self.root = _StoredFolder(self, *root)

    def assumptions(self) -> Assumptions | None:
        assumptions: Assumptions | None = self.read(self._assumptions)
        return assumptions

    def entries(self) -> list[Entry]:
        return [Entry(path, link, self.file(*file)) for path, link, file in self.read(self._entries)]

    def file(self, meta: tuple[Any, ...], number: int, place: tuple[int, ...]) -> File:
        if number not in self._files:
            self._files[number] = File(Meta(*meta), place, self.root)
        return self._files[number]

    def read(self, offset: int) -> Any:
        return marshal.loads(os.pread(self._descriptor, self._number(offset), offset + _NUMBER))

    def _number(self, offset: int) -> int:
        return int.from_bytes(os.pread(self._descriptor, _NUMBER, offset), "little")


class _StoredFolder(Folder):
    def __init__(self, index: Index, meta: tuple[Any, ...], opaque: bool, offset: int) -> None:
        self.meta, self.opaque, self._index, self._offset = Meta(*meta), opaque, index, offset

    @cached_property
    def children(self) -> dict[bytes, File | Folder]:  # type: ignore[override]
        index = self._index
        return {
            name: index.file(*record) if isinstance(record[2], tuple) else _StoredFolder(index, *record)
            for name, record in index.read(self._offset).items()
        }
