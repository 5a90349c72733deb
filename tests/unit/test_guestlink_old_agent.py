import errno
import struct

import pytest
from msgspec.structs import replace

from sandboxd.errors import FileError, InvalidRequest
from sandboxd.guestlink import read_changes, wire
from sandboxd.guestlink.wire import Kind, Reason
from tests.unit.test_guestlink_hostile import LAUNCH, fake_agent, progress


def first_agent(kind, serial):
    if kind > Kind.FILE_CLOSE:
        return wire.frame(Kind.REFUSED, serial, struct.pack("<II", Reason.MALFORMED, errno.ENOSYS))
    return progress(serial, stdout=b"ran") if kind == Kind.START else b""


@pytest.mark.parametrize(
    "newer", [{"memory_limit": 1 << 20}, {"terminal": (24, 80)}, {"argv": ["x" * 100_000] * 30}]
)
async def test_what_an_old_agent_lacks_is_refused_and_the_sandbox_stays_usable(newer):
    async with fake_agent(first_agent) as link:
        with pytest.raises(InvalidRequest, match="older sandboxd"):
            await link.run("a", replace(LAUNCH, **newer))
        assert (await link.run("b", LAUNCH)).stdout == b"ran"


@pytest.mark.parametrize(("code", "error"), [(2, InvalidRequest), (137, FileError)])
async def test_changes_that_the_agent_cannot_give_raise_and_do_not_just_end(code, error):
    def agent(kind, serial):
        if kind == Kind.START:
            return wire.frame(Kind.OK, serial, b"")
        return progress(serial, code=code) if kind == Kind.READ else b""

    async with fake_agent(agent) as link:
        with pytest.raises(error, match="older sandboxd" if code == 2 else "status 137"):
            await anext(read_changes(link))
