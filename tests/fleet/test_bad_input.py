import socket
from contextlib import ExitStack

import pytest

from tests.soak.test_api_fuzz import test_no_request_ends_in_a_500 as fuzz
from tests.support.fleet import Fleet
from tests.support.local import ADMIN_TOKEN

pytestmark = pytest.mark.long


def test_no_request_to_a_fleet_ends_in_a_500(local_daemon, tmp_path, monkeypatch):
    def start(drop_in):
        # So small that nearly every sandbox and template is the other node's.
        fleet = stack.enter_context(Fleet(local_daemon, (1, 20), drop_in.replace("density = 4", "")))
        return fleet.start().nodes[0]

    with ExitStack() as stack:
        fuzz(start, tmp_path, monkeypatch)


def test_odd_bytes_get_the_same_answer_through_another_node(local_daemon):
    def status(node, request):
        with socket.create_connection(node.address) as connection:
            connection.sendall(request)
            return int(connection.recv(12).split()[1])

    with Fleet(local_daemon, (2, 2)) as fleet, fleet.start().nodes[1].client(local=True) as client:
        path = f"/v1/sandboxes/{client.create('python').id}".encode()
        for method, target, rest in (
            (b"GET", b"/files?path=%ff%00", b"\r\n"),
            (b"GET", b"/files?path=\xff\xfe", b"\r\n"),
            (b"GET", b"/commands/%2e%2e%2f%2e%2e", b"\r\n"),
            (b"GET", b"/commands/..", b"\r\n"),
            (b"GET", b"", b"X-Odd: \xff\xfe\r\nCookie: =;;=\r\n\r\n"),
            (b"GET", b"", b"Content-Length: 2\r\n\r\n{}"),
            (b"POST", b"/renew", b"Content-Length: 0\r\n\r\n"),
            (b"POST", b"/renew", b"Content-Encoding: gzip\r\nContent-Length: 2\r\n\r\n{}"),
            (b"POST", b"/renew", b"Transfer-Encoding: chunked\r\n\r\n2\r\n{}\r\n0\r\n\r\n"),
            (b"POST", b"/checkpoints", b'Transfer-Encoding: chunked\r\n\r\nc\r\n{"name":"a"}\r\n0\r\n\r\n'),
        ):
            head = b"%b %b%b HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer %b\r\n"
            request = head % (method, path, target, ADMIN_TOKEN.encode()) + rest
            assert status(fleet.nodes[0], request) == status(fleet.nodes[1], request) < 500, request
