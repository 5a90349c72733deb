"""Runs in the test host: listeners that stand for the outside. What they are asked is logged."""

import http.server
import socket
import ssl
import sys
import threading

ADDRESSES = {b"private": "10.99.0.2", b"the-host": "203.0.113.1", b"other-address": "203.0.113.3"}


def greet(port):
    with socket.create_server(("", port)) as listener:
        while True:
            connection, _ = listener.accept()
            threading.Thread(target=echo, args=(connection,)).start()


def echo(connection):
    while data := connection.recv(100):
        connection.sendall(data)


class Site(http.server.BaseHTTPRequestHandler):
    """Serves any name, with that name."""

    protocol_version = "HTTP/1.1"

    def do_GET(self):
        body = self.headers["Host"].encode()
        print("served", body, flush=True)
        self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body))


def serve(port):
    server = http.server.ThreadingHTTPServer(("", port), Site)
    if port == 443:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain("/run/world.pem")
        server.socket = context.wrap_socket(server.socket, server_side=True, do_handshake_on_connect=False)
    threading.Thread(target=server.serve_forever).start()


def resolve(address):
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as server:
        server.bind((address, 53))
        print("ready", flush=True)
        while True:
            query, sender = server.recvfrom(512)
            print(query, flush=True)
            # One A record, by the name's first label, whatever type was asked for.
            found = ADDRESSES.get(query[13 : 13 + query[12]], "203.0.113.2") if query[12:] else "0.0.0.0"
            record = bytes.fromhex("c00c 0001 0001 00000000 0004") + socket.inet_aton(found)
            server.sendto(query[:2] + bytes.fromhex("8180 0001 0001 0000 0000") + query[12:] + record, sender)


if __name__ == "__main__":
    for port in (8001, 8002):
        threading.Thread(target=greet, args=(port,)).start()
    for port in (80, 443):
        serve(port)
    resolve(sys.argv[1])
