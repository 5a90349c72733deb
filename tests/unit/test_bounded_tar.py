"""A small compressed archive must not fill the daemon's memory with its headers."""

import gzip
import tarfile

import pytest

from sandboxd import saved_images
from sandboxd.engine.images.archive import Archive
from sandboxd.errors import LimitExceeded
from sandboxd.model import bounded_tar


def header(kind, size):
    entry = tarfile.TarInfo("name")
    entry.type, entry.size = kind, size
    return entry.tobuf()


@pytest.mark.parametrize("kind", [tarfile.XHDTYPE, tarfile.GNUTYPE_LONGNAME])
@pytest.mark.parametrize("before", [0, 1])
def test_a_huge_header_is_refused_unread(tmp_path, kind, before):
    data = header(tarfile.REGTYPE, 0) * before + header(kind, 2**21) + bytes(2**21)
    (path := tmp_path / "archive").write_bytes(gzip.compress(data + header(tarfile.REGTYPE, 0)))
    with pytest.raises(LimitExceeded, match="header"):
        Archive(path)
    with path.open("rb") as file, pytest.raises(LimitExceeded, match="header"):
        saved_images.Archive(file)


def test_headers_count_together(tmp_path, monkeypatch):
    monkeypatch.setattr(bounded_tar, "_ALL", 4096)
    (path := tmp_path / "archive").write_bytes(header(tarfile.REGTYPE, 0) * 9)
    with pytest.raises(LimitExceeded, match="of headers"):
        Archive(path)
