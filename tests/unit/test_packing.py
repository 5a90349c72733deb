"""Sparse files as blobs, and where they may go."""

import os

import pytest

from sandboxd import InvalidRequest
from sandboxd.engine.snapshots import packing
from sandboxd.engine.snapshots.artifacts import parse_destination
from sandboxd.model.layout import digest_of

MIB = 1 << 20


def packed(path):
    (blob := path.with_suffix(".blob")).write_bytes(b"".join(piece for piece, _ in packing.pack(path)))
    return blob


def test_a_file_comes_back_with_its_holes_and_its_blob_does_not_depend_on_them(tmp_path):
    with (sparse := tmp_path / "sparse").open("wb") as file:
        for offset, size in ((4096, 1), (MIB - 1, 5 * MIB), (20 * MIB, 77)):
            file.seek(offset)
            file.write(os.urandom(size - 1) + b"x")
    (dense := tmp_path / "dense").write_bytes(sparse.read_bytes())
    facts, blob = packing.measure(sparse), packed(sparse)
    assert facts == packing.measure(dense)
    assert (facts.digest, facts.size) == (digest_of(blob.read_bytes()), blob.stat().st_size)
    packing.unpack(blob, copy := tmp_path / "copy", facts.length, facts.data)
    assert copy.read_bytes() == dense.read_bytes() and 512 * copy.stat().st_blocks < 8 * MIB


@pytest.mark.parametrize(
    ("cut", "length", "data"), [(9, MIB, MIB), (0, MIB - 1, MIB), (0, MIB, 9), (0, MIB, MIB + 1)]
)
def test_a_blob_that_is_not_what_was_promised_is_refused(tmp_path, cut, length, data):
    (path := tmp_path / "file").write_bytes(os.urandom(MIB))
    os.truncate(blob := packed(path), blob.stat().st_size - cut)
    with pytest.raises(ValueError, match=r"block|end"):
        packing.unpack(blob, tmp_path / "copy", length, data)


def test_an_export_names_its_registry():
    assert parse_destination("R.example:5000/a/b:c").tag == "c"
    for implied in ("saved", "team/saved:1"):
        with pytest.raises(InvalidRequest, match="cannot export"):
            parse_destination(implied)
