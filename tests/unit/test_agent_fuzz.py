"""The agent's parser under ASan and UBSan, fed valid requests and mutations of them."""

import os
import random
import struct
import subprocess
from pathlib import Path

import pytest

from sandboxd.guestlink import Launch, wire
from sandboxd.guestlink.wire import Kind, Reason

SCALE = float(os.environ.get("SOAK_SCALE", "1"))
ROOT = Path(__file__).parents[2]
RECORDS = 15_000
STREAM = (1 << 32) - 1
EDGES = [0, 1, 2, 1023, 1024, 1025, 65536, wire.PIECE, 2**31 - 1, 2**31, 2**32 - 1, 2**63, 2**64 - 1]
PATHS = [
    *("/tmp/a", "/tmp/d/e", "/tmp/d", "/tmp/big", "/tmp/loop", "/tmp/dangling", "/tmp/a/", "a", "", "/"),
    *("/etc/passwd", "/etc/group", "/etc/hosts", "/dev/null", "/tmp/" + "x" * 300, "/tmp" + "/x" * 2045),
]
USERS = ["", "", "", "", "root", "u", "u:g", "7:7", "root:nobody", ":", "4294967295", "9" * 30, "n" * 300]
ACCOUNTS = [b"root:x:0:0::/root:\nu:x:0:0::" + b"h" * 5000, b"g:x:0:u,u\n" * 300, b":::\n:\n\0", b"u:x:0"]


def valid_request(rng, serial):
    pick, command, handle = rng.choice, rng.choice(["a", "b", "c", "i" * 64]), rng.randrange(4)
    data = pick(ACCOUNTS) if rng.random() < 0.3 else rng.randbytes(pick([0, 1, 100, 100, 100, 70_000]))

    def coin():
        return rng.random() < 0.5

    def offset():
        return pick([0, 0, rng.randrange(200_000), pick(EDGES[:-2])])

    match kind := pick([*Kind, Kind.START, Kind.START, Kind.READ, Kind.READ, Kind.FILE_WRITE]):
        case Kind.HELLO:
            body = wire.encode_hello(rng.randrange(3))
        case Kind.PREPARE:
            names = wire.encode_names("id", "h" * pick([0, 5, 99]), pick(PATHS))
            body = wire.encode_prepare(pick(EDGES), bytes(32), names)
        case Kind.CANCEL:
            body = wire.encode_serial(max(serial - rng.randrange(8), 0))
        case Kind.RESIZE:
            body = wire.encode_resize(command, pick(EDGES[:11]), pick(EDGES[:11]))
        case Kind.START | Kind.START_WITH | Kind.START_WITH_STACK:
            more = {"memory_limit": pick([0, 0, 1 << 40]), "terminal": (pick([0, 24, 24]), 80)}
            launch = Launch(
                ["word"] * pick([1, 2, 50]),
                {f"V{n}": "x" for n in range(pick([0, 1, 20]))},
                pick(PATHS),
                pick(USERS),
                data,
                keep_stdin=coin(),
                max_output=pick(EDGES[:8]),
                lossless=coin(),
                backstop=pick([0, 1e-9, 1e8]),
                stack_limit=pick(EDGES[1:]) if kind is Kind.START_WITH_STACK else 0,
                **(more if kind is not Kind.START else {}),
            )
            body = wire.encode_start(command, launch, then_wait=coin())
        case Kind.READ:
            body = wire.encode_read(command, offset(), offset())
        case Kind.STDIN:
            body = wire.encode_stdin(command, pick([wire.APPEND, offset()]), data, last=coin() and coin())
        case Kind.SIGNAL:
            body = wire.encode_signal(command, rng.randrange(65))
        case Kind.FILE_WRITE:
            mode = pick([None, 0o644])
            body = wire.encode_file_write(
                handle, pick(PATHS), pick(USERS), mode, data, first=True, last=coin()
            )
        case Kind.FILE_OPEN:
            body = wire.encode_file_open(handle, pick(PATHS))
        case Kind.FILE_READ:
            body = wire.encode_file_read(handle, offset())
        case Kind.CONNECT:
            body = wire.encode_serial(handle) + wire.encode_port(pick(EDGES[:11]))
        case Kind.TOOL:
            body = wire.encode_serial(handle) + wire.encode_arguments(["word"] * pick([0, 2, 1024]))
        case Kind.SEND | Kind.RECEIVE:
            body = wire.encode_file_read(handle, offset()) + data
        case Kind.FILE_CLOSE | Kind.CLOSE:
            body = wire.encode_serial(handle)
        case Kind.QUIESCE if rng.random() < 0.8:
            kind, body = Kind.PING, b""
        case _:
            body = wire.encode_command_id(command)
    return kind, body


def mutate(rng, data):
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        at = rng.randint(0, min(len(data), rng.choice([48, 400])))
        match rng.randrange(6):
            case 0:
                del data[at:]
            case 1:
                data[at : at + 1] = rng.randbytes(1)
            case 2:
                size = rng.choice([4, 8])
                data[at : at + size] = struct.pack("<Q", rng.choice(EDGES))[:size]
            case 3:
                data[at:at] = b"A" * rng.choice([1, 64, 256, 4096])
            case 4:
                del data[at : at + rng.randint(1, 8)]
            case 5:
                data[at:] = data[at:].replace(b"\0", b"/", rng.choice([1, 999]))
    return bytes(data)


def records(rng):
    serial = 0

    def request():
        nonlocal serial
        serial += 1
        kind, body = valid_request(rng, serial)
        if rng.random() < 0.02:
            kind = rng.choice([*range(32), 2**31])
        body = mutate(rng, body) if rng.random() < 0.4 else body
        return wire.frame(kind, serial if rng.random() < 0.95 else rng.randrange(serial), body)

    for _ in range(RECORDS):
        if rng.random() < 0.97:
            yield request()
            continue
        # A new link, because a mutated serial would make all later requests repeats.
        frames = [wire.frame(Kind.HELLO, 0, wire.encode_hello(serial)), *(request() for _ in range(5))]
        yield wire.frame(STREAM, 0, b"".join(mutate(rng, f) if rng.random() < 0.2 else f for f in frames))
        yield wire.frame(STREAM, 0, wire.frame(Kind.HELLO, 0, wire.encode_hello(0)))


@pytest.fixture(scope="module")
def confined_harness():
    """It sees the host's libraries read-only, writes only to memory of its own, and has no capability."""
    subprocess.run(["make", "--silent", "-C", ROOT / "guest", "../build/agent-fuzz"], check=True)
    return [
        *("bwrap", "--unshare-all", "--unshare-user", "--uid", "0", "--gid", "0", "--cap-drop", "ALL"),
        *("--die-with-parent", "--new-session", "--clearenv", "--dev", "/dev", "--chdir", "/"),
        *("--proc", "/proc", "--remount-ro", "/proc", "--dir", "/confined", "--dir", "/etc"),
        *(word for name in ("/usr/lib", "/lib", "/lib64") for word in ("--ro-bind", name, name)),
        *(
            "--ro-bind",
            ROOT / "build/agent-fuzz",
            "/harness",
            "--ro-bind",
            ROOT / "build/agent-fuzz",
            "/tmp/big",
        ),
        *("--symlink", "loop", "/tmp/loop", "--symlink", "d/" * 2000, "/tmp/dangling"),
        "/harness",
    ]


@pytest.mark.parametrize("seed", range(max(round(SCALE), 1)))
def test_no_request_upsets_the_agent(confined_harness, seed):
    corpus = b"".join(records(random.Random(seed)))
    done = subprocess.run(confined_harness, input=corpus, capture_output=True, timeout=120)
    assert (done.returncode, done.stderr.decode(errors="replace")) == (0, "")

    replies = [reply for _, reply in wire.ReplyDecoder().feed(done.stdout)]
    assert len(replies) > RECORDS / 2
    # The requests got deep enough to meet every refusal, and to fill whole pieces.
    assert {reply.reason for reply in replies if isinstance(reply, wire.Refusal)} >= set(Reason) - {
        Reason.BAD_CWD
    }
    assert any(isinstance(reply, bytes) and len(reply) >= wire.PIECE for reply in replies)
