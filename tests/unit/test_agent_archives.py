"""The agent's tar tools, run on a folder, and the decompression before them."""

import bz2
import gzip
import io
import lzma
import os
import random
import subprocess
import tarfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sandboxd.engine.decompress import decompressed
from sandboxd.errors import InvalidRequest
from tests.support.images import entry, folder, hard_link, symlink, tar
from tests.support.local import AGENT

LONG = "/".join(["näme" * 9] * 4)
OURS = {"uid": os.getuid(), "gid": os.getgid()}


def unpack(where, archive, *, strict=False):
    argv = [AGENT, "--unpack", where, "", "1", str(int(strict))]
    done = subprocess.run(argv, input=archive, capture_output=True)
    assert done.returncode >= 0, "it crashed"
    return done.stderr.decode(errors="replace")


def listing(archive):
    with tarfile.open(fileobj=io.BytesIO(archive)) as opened:
        return [
            (it.name, it.type, it.mode, it.mtime, it.linkname, it.isfile() and opened.extractfile(it).read())
            for it in opened
        ]


@pytest.mark.parametrize("form", [tarfile.PAX_FORMAT, tarfile.GNU_FORMAT, tarfile.USTAR_FORMAT])
def test_what_is_unpacked_packs_to_the_same(tmp_path, form):
    parts = LONG.split("/")
    entries = [
        folder("top", mtime=5, **OURS),
        entry("top/a", random.Random(1).randbytes(200_001), mode=0o4750, mtime=1_000_000, **OURS),
        entry("top/b", type=tarfile.LNKTYPE, linkname="top/a", mode=0o4750, mtime=1_000_000),
        entry("top/empty", mode=0o600, **OURS),
        entry("top/fifo", type=tarfile.FIFOTYPE, **OURS),
        entry("top/link", type=tarfile.SYMTYPE, linkname="/no/such", mode=0o777, mtime=7, **OURS),
        *(folder("/".join(["top", *parts[:depth]]), mtime=depth, **OURS) for depth in (1, 2, 3)),
        entry(f"top/{LONG}", b"deep", **OURS),
    ]
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=form) as archive:
        for member, data in entries:
            archive.addfile(member, io.BytesIO(data))
    assert unpack(tmp_path / "new", buffer.getvalue()) == ""
    packed = subprocess.run([AGENT, "--pack", tmp_path / "new/top", "top"], capture_output=True, check=True)
    assert listing(packed.stdout) == listing(buffer.getvalue())


def test_an_entry_replaces_what_is_there_unless_strict(tmp_path):
    assert unpack(tmp_path, tar(entry("was-folder/x", **OURS), entry("./was-file", **OURS))) == ""
    swapped = tar(entry("was-folder", b"now", **OURS), folder("was-file", **OURS))
    assert "cannot overwrite a directory with the file was-folder" in unpack(tmp_path, swapped, strict=True)
    assert unpack(tmp_path, swapped) == ""
    assert (tmp_path / "was-folder").read_bytes() == b"now" and (tmp_path / "was-file").is_dir()


@pytest.mark.parametrize(
    ("archive", "cause"),
    [
        (b"just some text" * 100, "not a tar archive"),
        (tar(entry("a", b"x" * 5000))[:3000], "cut short"),
        (tar(entry("a/../../b")), "outside its folder"),
        (tar(hard_link("a", "../b")), "outside its folder"),
        (tar(entry("a", pax_headers={"GNU.sparse.major": "1"})), "sparse"),
        (tar(symlink("a", "x" * 5000)), "too long a name"),
    ],
    ids=lambda it: it if isinstance(it, str) else "",
)
def test_a_bad_archive_is_refused_with_the_cause(tmp_path, archive, cause):
    assert cause in unpack(tmp_path / "in", archive)
    assert os.listdir(tmp_path) == ["in"]


def test_damaged_pax_records_never_crash_it(tmp_path):
    good = tar(entry("plain", b"data", pax_headers={"mtime": "1.5", "SCHILY.xattr.user.a": "b"}, **OURS))
    chance, causes = random.Random(2), set()
    for _ in range(150):
        damaged = bytearray(good)
        damaged[512 + chance.randrange(45)] = chance.choice(b"019 =\n\0-")
        causes.add(unpack(tmp_path, damaged)[:32])
    assert causes == {"", "the archive has a damaged header"}


async def pieces_of(data, size):
    for start in range(0, len(data), size):
        yield data[start : start + size]


@settings(max_examples=25)
@given(
    compress=st.sampled_from([bytes, gzip.compress, bz2.compress, lzma.compress]),
    members=st.lists(st.sampled_from([b"a", b"text" * 99, bytes(400_000)]), min_size=1, max_size=3),
    size=st.sampled_from([7, 100_000]),
)
async def test_decompression_gives_the_same_bytes_in_bounded_pieces(compress, members, size):
    data = b"".join(map(compress, members))
    size = 100_000 if compress is bytes else size
    pieces = [piece async for piece in decompressed(pieces_of(data, size))]
    assert b"".join(pieces) == b"".join(members) and max(map(len, pieces)) <= 128 * 1024
    if compress is not bytes:
        with pytest.raises(InvalidRequest, match="cut short"):
            [piece async for piece in decompressed(pieces_of(data[:-1], size))]
