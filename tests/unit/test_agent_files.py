"""Files, through the real agent."""

import os
import random

import pytest

from sandboxd.errors import FileError, FileNotFound
from sandboxd.guestlink.wire import PIECE
from tests.unit import agent_rig
from tests.unit.agent_rig import RECIPE, out, pieces, read_file

rig, link = agent_rig.rig, agent_rig.link


async def test_every_size_round_trips(link):
    for size in (0, 1, PIECE - 1, PIECE, PIECE + 1, 4 * PIECE, 30_000_001):
        data = random.Random(size).randbytes(size)
        assert await link.write_file("/new/dir/f", pieces(data[:7], b"", data[7:])) == size
        assert await out(link, "stat -c %s /new/dir/f") == str(size)
        assert (await read_file(link, "/new/dir/f") == data) is True
    assert int(await out(link, "grep VmHWM /proc/1/status | tr -dc 0-9")) < 8192


async def test_a_file_that_understates_its_size_is_read_to_its_end(link):
    assert (await read_file(link, "/proc/1/status")).startswith(b"Name:")


async def test_a_replaced_file_keeps_its_mode_and_its_links(link):
    await link.write_file("/workspace/f", pieces(b"old"), mode=0o750)
    await out(link, "ln -s f link")
    await link.write_file("/workspace/link", pieces(b"new"))
    assert await out(link, "stat -c %a f; cat f; test -L link") == "750\nnew"
    opened = await link.open_file("/workspace/link")
    assert (opened.size, opened.mode) == (3, 0o750)


@pytest.mark.skipif(os.geteuid() != 0, reason="an ordinary user's sandboxes have root alone")
async def test_the_user_owns_the_file_and_its_new_parents(link):
    await link.write_file("/tmp/a/f", pieces(b""), user="user")
    assert (await out(link, "stat -c %U /tmp /tmp/a /tmp/a/f")).split() == ["root", "user", "user"]


async def test_what_is_no_file_is_refused_without_blocking(link):
    await out(link, "mkfifo fifo; ln -s loop loop")
    for path, why in [
        ("/etc", "is a directory"),
        ("/workspace/fifo", "not a regular file"),
        ("/dev/zero", "not a regular file"),
        ("/workspace/loop", "symbolic links"),
    ]:
        with pytest.raises(FileError, match=why):
            await link.open_file(path)
        with pytest.raises(FileError, match=why):
            await link.write_file(path, pieces(b"x"))
    with pytest.raises(FileNotFound, match="/gone"):
        await link.open_file("/gone")


async def test_a_failed_write_leaves_the_old_file_and_nothing_else(link):
    async def broken():
        yield bytes(10 * PIECE)
        raise ConnectionResetError

    await link.write_file("/workspace/f", pieces(b"old"))
    with pytest.raises(ConnectionResetError):
        await link.write_file("/workspace/f", broken())
    with pytest.raises(FileError, match="no space left"):
        await link.write_file("/workspace/f", pieces(bytes(RECIPE.disk + 1)))
    assert await out(link, "ls -A; cat f") == "f\nold"


async def test_a_read_that_is_given_up_frees_the_file(link):
    await out(link, "head -c 5000000 /dev/zero >f")
    opened = await link.open_file("/workspace/f")
    await anext(opened)
    await anext(opened)
    await out(link, "rm f")
    used = "df --output=used / | tail -1"
    assert int(await out(link, used)) > 4000
    opened.close()
    assert int(await out(link, used)) < 1000
