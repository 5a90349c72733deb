"""Large output on its way to slow readers."""

import http.client
import json
import random
import socket
from base64 import b64decode

import psutil
import pytest

MIB = 1 << 20


@pytest.fixture
def daemon(start_daemon):
    return start_daemon('limits.output_memory = "16MiB"')


def ask(daemon, box, command):
    connection = http.client.HTTPConnection("localhost")
    connection.sock = socket.socket(socket.AF_UNIX)
    connection.sock.settimeout(60)
    connection.sock.connect(daemon.url.removeprefix("unix://"))
    connection.request("POST", f"/v1/sandboxes/{box.id}/exec", json.dumps({"command": command}))
    return connection


def test_slow_readers_get_their_output_whole_in_any_order_and_hold_little(daemon):
    data = random.Random(1).randbytes(4 * MIB - 1)
    with daemon.client() as client, client.create("python") as box:
        box.write("data", data)
        for size in (1, 70_000, 131_072, 131_073, 400_001):
            result = box.exec(f"head -c {size} data; tail -c {size + 1} data >&2")
            assert (result.stdout, result.stderr, result.truncated) == (data[:size], data[-size - 1 :], False)
        process = psutil.Process(daemon.process.pid)
        before = process.memory_info().rss
        connections = [ask(daemon, box, "cat data; cat data >&2") for _ in range(10)]
        for connection in connections:
            connection.sock.recv(1, socket.MSG_PEEK)
        assert process.memory_info().rss - before < 32 * MIB, "of 80 MiB of output"
        assert box.exec(["cat", "data"]).stdout == data, "others are served meanwhile"
        for connection in reversed(connections):
            reply = json.load(connection.getresponse())
            connection.close()
            assert b64decode(reply["stdout"]) == b64decode(reply["stderr"]) == data


def test_a_reply_whose_sandbox_ends_is_cut_and_not_closed_in_order(daemon):
    with daemon.client() as client:
        box = client.create("python")
        connection = ask(daemon, box, "head -c 4000000 /dev/zero; head -c 4000000 /dev/zero >&2")
        reply = connection.getresponse()
        box.destroy()
        with pytest.raises((http.client.IncompleteRead, ConnectionError)):
            reply.read()
        connection.close()
