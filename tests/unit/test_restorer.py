"""A restorer's process, with plain files and a socket in place of a VMM."""

import asyncio
import os
import subprocess
from contextlib import closing
from types import SimpleNamespace

import pytest

from sandboxd.host.restorer.client import Restorer

ANSWER = "HTTP/1.1 400 \r\nContent-Length: 2\r\n\r\nno"


@pytest.fixture
async def restorer():
    with closing(Restorer(SimpleNamespace(move_to_node=lambda *_: None), 0)) as restorer:
        yield restorer


async def test_removing_a_jail_follows_no_link(restorer, tmp_path):
    (tmp_path / "host").mkdir()
    (tmp_path / "host/kept").touch()
    (tmp_path / "jail/root/run").mkdir(parents=True)
    (tmp_path / "jail/root/dev").symlink_to(tmp_path / "host")
    for _ in range(2):
        await restorer.call("remove", tmp_path / "jail")
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["host", "kept"]


async def test_file_work_that_hangs_holds_up_no_other(restorer, tmp_path):
    os.mkfifo(tmp_path / "hangs")
    hung = asyncio.create_task(restorer.call("populate", tmp_path / "a", {}, tmp_path / "hangs", 0))
    await asyncio.sleep(0)
    with pytest.raises(FileNotFoundError, match="missing"):
        await restorer.call("populate", tmp_path / "b", {}, tmp_path / "missing", 0)
    assert not hung.done()
    hung.cancel()


async def test_a_load_waits_for_its_vmm_to_listen_and_for_the_whole_answer(restorer, tmp_path):
    async def serve(reader, writer):
        assert await reader.readexactly(4) == b"load"
        for part in (ANSWER[:-1], ANSWER[-1]):
            writer.write(part.encode())
            await asyncio.sleep(0.02)
        writer.close()

    (tmp_path / "root").mkdir()
    load = asyncio.create_task(restorer.call("load", tmp_path, os.getpid(), "load"))
    await restorer.call("remove", tmp_path / "none")
    async with await asyncio.start_unix_server(serve, tmp_path / "root/api.sock"):
        assert (await load)[1] == ANSWER


async def test_a_load_ends_with_its_vmm(restorer, tmp_path):
    with subprocess.Popen(["sleep", "0.2"]) as vmm:
        assert await restorer.call("load", tmp_path, vmm.pid, "load") is None
