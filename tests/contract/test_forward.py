import random
import socket

from tests.support.waiting import wait_for

ECHO = """
import socket
with socket.create_server(("127.0.0.1", 8000)) as listener:
    print("ready", flush=True)
    while True:
        with listener.accept()[0] as connection:
            connection.sendall(connection.makefile("rb").read()[::-1])
"""


def exchange(tunnel, data):
    with socket.create_connection((tunnel.host, tunnel.port)) as connection:
        connection.sendall(data)
        connection.shutdown(socket.SHUT_WR)
        return connection.makefile("rb").read()


def test_a_guest_port_is_reached_with_no_network(box):
    next(box.start(["python3", "-S", "-c", ECHO]).output())
    with box.forward(8000) as tunnel:
        for data in (b"abc", random.Random(3).randbytes(600_000)):
            assert exchange(tunnel, data) == data[::-1]
    with box.forward(8001) as tunnel:
        assert exchange(tunnel, b"") == b""
        assert "Connection refused" in wait_for(lambda: tunnel.error)
