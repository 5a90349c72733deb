"""The agent's tools for files, and the host's reading of what they write."""

import asyncio
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandboxd.api.e2b.filesystem import entry_info
from sandboxd.engine.leases.files import GuestFiles
from sandboxd.errors import FileError, FileNotFound
from sandboxd.guestlink.records import HEADER, RecordDecoder
from sandboxd.guestlink.wire import Garbage
from sandboxd.model.files import Entry
from tests.unit import agent_rig
from tests.unit.agent_rig import out, until

rig, link = agent_rig.rig, agent_rig.link


async def test_they_need_nothing_of_the_image(link):
    files = GuestFiles(link.start_tool)
    deep = "import os\nfor name in ['/t'] + 60 * ['d' * 99]: os.mkdir(name), os.chdir(name)"
    await out(link, ["python3", "-S", "-c", deep])
    await out(link, "echo x >/dev/shm/far")
    assert (await files.move("/dev/shm/far", "/t/new/near", "")).size == 2
    await files.remove("/usr")
    assert [it.path for it in await files.entries("/t", 1)] == ["/t/" + "d" * 99, "/t/new"]
    with pytest.raises(FileError, match="too long"):
        await files.entries("/t", 100)
    await files.remove("/t")
    with pytest.raises(FileNotFound):
        await files.stat("/t")
    with pytest.raises(FileError, match="busy"):
        await files.remove("/")


async def test_a_watch_tells_that_it_has_lost_changes_and_ends_with_its_stream(link):
    files = GuestFiles(link.start_tool)
    watch = await files.watch("/tmp", False)
    flood = "import os\nfor n in range(40000): os.mkdir('/tmp/d'), os.rmdir('/tmp/d')"
    await out(link, ["python3", "-S", "-c", flood])
    with pytest.raises(FileError, match="some are lost"):
        await watch.so_far()
    (await files.watch("/tmp", True)).close()
    await until(link, "! grep -qs -e '--wat[c]h' /proc/[0-9]*/cmdline")


async def test_a_watch_outlasts_a_caller_that_hangs_up(link):
    watch = await GuestFiles(link.start_tool).watch("/tmp", False)
    await out(link, "mkdir /tmp/d")
    asking = asyncio.create_task(watch.so_far())
    await asyncio.sleep(0)
    asking.cancel()
    async with asyncio.timeout(30):
        assert [it.path for it in await watch.so_far()] == ["/tmp/d"]
        assert await watch.so_far() == []


@given(
    st.tuples(st.integers(0, 8), *[st.integers(0, 2**32 - 1)] * 4, st.integers(0, 2**64 - 1)),
    st.tuples(st.integers(-(2**63), 2**63 - 1), st.integers(0, 2**32 - 1)),
    st.lists(st.binary(max_size=9), max_size=9),
    st.integers(0, 99),
)
def test_any_record_is_read_or_refused(numbers, time, strings, cut):
    text = b"".join(string + b"\0" for string in strings)
    data, decoder = HEADER.pack(len(text), *numbers, *time) + text, RecordDecoder()
    with suppress(Garbage):
        (record,) = decoder.feed(data[:cut]) + decoder.feed(data[cut:])
        if isinstance(record, Entry):
            assert entry_info(record)["modifiedTime"].endswith("Z")
