import hashlib
import io
import random

import pytest

from sandboxd import FileError, FileNotFound


@pytest.mark.parametrize("data", [b"", b"\0\xff\r\n"])
def test_a_file_comes_back_as_written(box, data):
    box.write("new/folder/a b&é?.bin", data)
    assert box.read("/workspace/new/folder/a b&é?.bin") == data


def test_a_large_file_is_streamed_both_ways(box):
    data = random.Random(2).randbytes((5 << 20) + 3)
    box.write("large", io.BytesIO(data))
    assert box.exec(["md5sum", "large"]).stdout.split()[0].decode() == hashlib.md5(data).hexdigest()
    assert b"".join(box.read_chunks("large")) == data


def test_mode_and_owner(box):
    box.write("/tmp/run.sh", "#!/bin/sh\necho ran\n", mode=0o750, user="user")
    assert box.exec("stat -c '%a %U' /tmp/run.sh; /tmp/run.sh").stdout == b"750 user\nran\n"


def test_errors_name_the_file(box):
    with pytest.raises(FileNotFound, match="/workspace/absent"):
        box.read("absent")
    with pytest.raises(FileError, match="/tmp"):
        box.read("/tmp")
    with pytest.raises(FileError, match="/etc/passwd/x"):
        box.write("/etc/passwd/x", b"")


def test_a_broken_upload_leaves_the_old_file(box):
    def chunks():
        yield bytes(1 << 19)
        raise RuntimeError("the source broke")

    box.write("kept", b"old")
    with pytest.raises(RuntimeError):
        box.write("kept", chunks())
    assert box.read("kept") == b"old"
