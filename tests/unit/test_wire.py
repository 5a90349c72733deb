"""The host's parser: whatever a guest sends gives a sane value or Garbage."""

import os
import re
import struct
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from sandboxd.errors import InvalidRequest, SandboxdError
from sandboxd.guestlink import Launch, refusals, wire
from sandboxd.guestlink.wire import Garbage, Kind, Reason, Refusal

fuzz = settings(
    max_examples=max(int(150 * float(os.environ.get("SOAK_SCALE", "1"))), 1),
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)


def unsigned(bits):
    return st.integers(0, 70) | st.integers(0, 2**bits - 1) | st.sampled_from([2 ** (bits - 1), 2**bits - 1])


u32, u64 = unsigned(32), unsigned(64)
refusal_values = st.builds(Refusal, st.sampled_from(Reason), st.integers(0, 4095))
near_frames = st.builds(
    lambda size, kind, serial, body: (
        wire.HEADER.pack(len(body) if size is None else size, kind, serial) + body
    ),
    st.none() | u32,
    st.sampled_from([Kind.OK, Kind.REFUSED]) | u32,
    u64,
    st.binary(max_size=20) | st.builds(struct.Struct("<II").pack, u32, u32),
)


def encode(serial, reply):
    if isinstance(reply, Refusal):
        return wire.frame(Kind.REFUSED, serial, struct.pack("<II", reply.reason, reply.errno))
    return wire.frame(Kind.OK, serial, reply)


def decode(stream, step):
    decoder = wire.ReplyDecoder()
    return [reply for at in range(0, len(stream), step) for reply in decoder.feed(stream[at : at + step])]


@fuzz
@given(st.lists(st.tuples(u64, st.binary() | refusal_values)), st.integers(1, 100))
def test_replies_survive_any_slicing(replies, step):
    assert decode(b"".join(encode(*reply) for reply in replies), step) == replies


@fuzz
@given(st.lists(near_frames | st.binary(), max_size=4).map(b"".join), st.integers(1, 100))
def test_the_verdict_on_a_stream_does_not_depend_on_its_slicing(stream, step):
    def verdict(step):
        try:
            return decode(stream, step)
        except Garbage as garbage:
            return str(garbage)

    assert verdict(step) == verdict(len(stream) + 1)


@fuzz
@given(
    st.tuples(u32, u32, u32, u64, u64, u64, u64),
    st.binary(max_size=9),
    st.binary(max_size=9),
    st.none() | st.tuples(u32, u32),
    st.tuples(st.integers(0, 9), st.integers(0, 9)),
)
def test_an_accepted_chunk_makes_progress_and_can_be_continued(fields, stdout, stderr, sizes, offsets):
    body = struct.pack("<IIIQQQQII", *fields, *(sizes or (len(stdout), len(stderr)))) + stdout + stderr
    with suppress(Garbage):
        chunk = wire.decode_chunk(body, *offsets)
        assert chunk.stdout + chunk.stderr == stdout + stderr
        assert chunk.stdout_offset >= offsets[0] + len(chunk.stdout)
        assert chunk.stderr_offset >= offsets[1] + len(chunk.stderr)
        assert chunk.exit or (chunk.stdout_offset, chunk.stderr_offset) != offsets
        assert not chunk.exit or (chunk.exit.exit_code <= 255 and (chunk.exit.signal or 0) <= 64)
        wire.encode_read("c", chunk.stdout_offset, chunk.stderr_offset)


@fuzz
@given(st.binary(max_size=80) | st.binary(max_size=8).map(wire.MAGIC.__add__))
def test_any_body_is_read_or_is_garbage(body):
    with suppress(Garbage):
        assert wire.decode_greeting(body) == int.from_bytes(body[4:8], "little")
    with suppress(Garbage):
        size, mode, piece = wire.decode_file_open(body)
        assert (size < 2**63, mode <= 0o7777, piece) == (True, True, body[16:])
    with suppress(Garbage):
        assert wire.decode_chunk(body, 0, 0).stdout in body


@fuzz
@given(refusal_values)
def test_every_refusal_becomes_one_line(refusal):
    for error in (
        refusals.about_start(refusal, "c", "u\n:g", "/\n"),
        refusals.about_command(refusal, "c"),
        refusals.about_file(refusal, "read", "/\x1b"),
    ):
        assert isinstance(error, SandboxdError)
        assert str(error).isprintable()


@fuzz
@given(st.lists(st.text(st.characters() | st.sampled_from("\0\ud800\udc80")), min_size=1, max_size=4))
def test_arguments_are_sent_apart_or_refused(argv):
    try:
        body = wire.encode_start("c", Launch(argv, {}, "/"), then_wait=False)
    except InvalidRequest:
        assert re.search("[\0\ud800-\udfff]", "".join(argv))
    else:
        assert body[29:].split(b"\0")[:-1] == [word.encode(errors="surrogateescape") for word in argv]


@pytest.mark.parametrize(("name", "twin"), [("kind", Kind), ("refusal", Reason)])
def test_both_sides_number_things_alike(name, twin):
    header = (Path(__file__).parents[2] / "guest/wire.h").read_text()
    numbers, number = {}, -1
    for word, value in re.findall(
        r"(\w+)(?: = (\d+))?,", re.search(rf"enum {name} {{(.*?)}}", header, re.S)[1]
    ):
        number = numbers[word.removeprefix("REPLY_")] = int(value) if value else number + 1
    numbers.pop("ACCEPTED", None)
    assert numbers == {member.name: member.value for member in twin}
