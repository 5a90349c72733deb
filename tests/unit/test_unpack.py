"""Archives from a guest, which may hold anything."""

import io
import os
import tarfile
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sandboxd.client.copying.unpack import unpack
from sandboxd.errors import FileError

FILE, DIR, LINK, HARD = tarfile.REGTYPE, tarfile.DIRTYPE, tarfile.SYMTYPE, tarfile.LNKTYPE


def archive(*members, mode=0o644):
    """Each member is a kind, a name, and the content or the link."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as tar:
        for kind, name, text in members:
            info = tarfile.TarInfo(name)
            info.type, info.mode, info.uid, info.mtime = kind, mode, 4321, 86400
            info.size, info.linkname = (len(text), "") if kind == FILE else (0, text)
            tar.addfile(info, io.BytesIO(text.encode()))
    return buffer.getvalue()


def test_files_links_and_times_arrive_but_not_owners_or_set_id_bits(tmp_path):
    data = archive(
        (DIR, ".", ""),
        (FILE, "./a/b", "text"),
        (HARD, "./hard", "./a/b"),
        (LINK, "./a/up", "../hard"),
        (DIR, "./empty", ""),
        mode=0o6500,
    )
    root = tmp_path / "root"
    assert unpack((data[i : i + 7] for i in range(0, len(data), 7)), root) == []
    assert (root / "a/up").read_text() == "text"
    status = (root / "a/b").stat()
    assert (status.st_mode, status.st_uid, status.st_mtime, status.st_nlink) == (
        0o100500,
        os.getuid(),
        86400,
        2,
    )
    assert (root / "empty").stat().st_mode == 0o40700


def test_devices_and_links_that_may_lead_out_are_left_out(tmp_path):
    data = archive(
        (LINK, "here", "."),
        (LINK, "absolute", "/nowhere"),
        (LINK, "up", ".."),
        (LINK, "through", "here/.."),
        (HARD, "hard", "here"),
        (tarfile.CHRTYPE, "device", ""),
        (tarfile.FIFOTYPE, "pipe", ""),
    )
    left_out = unpack([data], tmp_path / "root")
    assert [name for name, _ in left_out] == ["absolute", "up", "through", "hard", "device", "pipe"]
    assert os.listdir(tmp_path / "root") == ["here"]


GOOD = archive((FILE, "a", "x" * 600), (FILE, "b", "y"))


@pytest.mark.parametrize(
    ("data", "said"),
    [
        (archive((FILE, "../escaped", "x")), "lies outside"),
        (archive((HARD, "a", "../secret")), "lies outside"),
        (archive((LINK, "a", "."), (FILE, "a/b", "x")), "damaged"),
        (archive((FILE, "d/" * 300 + "a", "x")), "directories deep"),
        (archive((FILE, "n" * (2 << 20), "x")), "a header is too long"),
        (b"", "damaged"),
        (GOOD[:700], "damaged"),
        (GOOD[:1536], "damaged"),
        (GOOD[:1536] + b"?" + GOOD[1537:], "damaged"),
    ],
    ids=["up", "hard link", "through a link", "deep", "long", "empty", "cut", "cut between", "checksum"],
)
def test_a_bad_archive_is_refused(tmp_path, data, said):
    with pytest.raises(FileError, match=said):
        unpack([data], tmp_path / "root")
    assert os.listdir(tmp_path) == ["root"]


@pytest.mark.parametrize("name", ["/".join(["d" * 200] * 25), "a/b/c"], ids=["long", "through a file"])
def test_a_path_that_cannot_be_made_is_the_sandboxs_doing(tmp_path, name):
    with pytest.raises(FileError, match="cannot be made here") as raised:
        unpack([archive((FILE, "a", "x"), (FILE, name, "x"))], tmp_path / "root")
    assert raised.value.origin == "sandbox"


paths = st.lists(st.sampled_from(["a", "b", "a", ".", "..", "secret"]), min_size=1, max_size=3).map("/".join)
names = st.lists(st.sampled_from("ab"), min_size=1, max_size=2).map("/".join)
kinds = st.sampled_from([FILE, DIR, LINK, LINK, HARD])


@settings(max_examples=200)
@given(st.lists(st.tuples(kinds, names | paths, paths | paths.map("TOP/".__add__)), max_size=6))
def test_nothing_is_written_outside_and_no_link_leads_there(members):
    with tempfile.TemporaryDirectory() as folder:
        top = Path(folder).resolve()
        root, secret = top / "1/2/root", top / "1/2/secret"
        root.parent.mkdir(parents=True)
        secret.write_text("secret")
        members = [(kind, name, text.replace("TOP", str(root.parent))) for kind, name, text in members]
        with suppress(FileError, OSError):
            unpack([archive(*members)], root)
        found = {Path(at, name) for at, folders, files in os.walk(top) for name in folders + files}
        assert {path for path in found if not path.is_relative_to(root)} == {top / "1", root.parent, secret}
        assert (secret.read_text(), secret.stat().st_nlink) == ("secret", 1)
        assert all(Path(os.path.realpath(path)).is_relative_to(root) for path in found if path.is_symlink())


def test_an_absolute_name_is_refused(tmp_path):
    with pytest.raises(FileError, match="lies outside"):
        unpack([archive((FILE, f"{tmp_path}/escaped", "x"))], tmp_path / "root")
    assert os.listdir(tmp_path) == ["root"]
