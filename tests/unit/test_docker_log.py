"""A container's log: what is kept, what a torn write leaves, and its lines."""

import asyncio
import tempfile
from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st

from sandboxd.api.docker.log import Entry, Log
from sandboxd.api.docker.output import split_lines
from sandboxd.model.command import Output

PIECES = st.lists(st.sampled_from([b"a", b"\n", b"b\nc", b"\r\n\n", b"d" * 300]), min_size=1, max_size=12)


async def fill(log, pieces, limit, offset=0):
    for piece in pieces:
        await log.append(1, Output(stdout=piece, stdout_offset=(offset := offset + len(piece))), limit)


def rest(log, cursor):
    return b"".join(entry.stdout for batch in iter(lambda: log.read(cursor), []) for entry in batch)


@settings(max_examples=40)
@given(pieces=PIECES, limit=st.sampled_from([200, 10**6]), torn=st.integers(0, 32))
async def test_a_later_daemon_goes_on_where_the_log_is_whole(pieces, limit, torn):
    whole = b"".join(pieces)
    with tempfile.TemporaryDirectory() as name:
        await fill(Log(folder := Path(name)), pieces, limit)
        last = max(folder.iterdir(), key=lambda it: int(it.name))
        last.write_bytes(last.read_bytes()[: -torn or None])
        log = Log(folder)
        offset, _ = log.offsets(1)
        assert offset == len(whole) - len(pieces[-1]) * bool(torn) and log.offsets(2) == (0, 0)
        await fill(log, [whole[offset:] + b"end"], limit, offset)
        with log.reading(from_start=True) as cursor:
            kept = rest(log, cursor)
        assert kept == whole + b"end" if limit > 200 else (whole + b"end").endswith(kept or b"!")
        assert len(list(folder.iterdir())) <= 2


async def test_an_attached_reader_misses_nothing_even_after_a_removal(tmp_path):
    log, pieces = Log(tmp_path / "log"), [b"%099d" % number for number in range(50)]
    with log.reading(from_start=False, lossless=True) as cursor:
        writer, got = asyncio.create_task(fill(log, pieces, 400)), b""
        while not writer.done():
            got += rest(log, cursor)
            await asyncio.sleep(0)
        log.discard()
        assert got + rest(log, cursor) == b"".join(pieces)
    assert not (tmp_path / "log").exists()


@given(PIECES)
async def test_lines_do_not_depend_on_how_the_output_came(pieces):
    async def batches():
        for piece in pieces:
            yield [Entry(0.0, piece, b"")]

    lines = [line async for _, _, some in split_lines(batches()) for line in some]
    assert lines == b"".join(pieces).splitlines(keepends=True)
