"""Runs in the test host: listeners that stand for the outside. DNS is logged and answered."""

import socket
import sys
import threading


def greet(port):
    with socket.create_server(("", port)) as listener:
        while True:
            connection, _ = listener.accept()
            threading.Thread(target=echo, args=(connection,)).start()


def echo(connection):
    while data := connection.recv(100):
        connection.sendall(data)


def resolve(address):
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as server:
        server.bind((address, 53))
        print("ready", flush=True)
        while True:
            query, sender = server.recvfrom(512)
            print(query, flush=True)
            # One A record, 203.0.113.2, whatever was asked.
            record = bytes.fromhex("c00c 0001 0001 00000000 0004 cb007102")
            server.sendto(query[:2] + bytes.fromhex("8180 0001 0001 0000 0000") + query[12:] + record, sender)


if __name__ == "__main__":
    for port in (8001, 8002):
        threading.Thread(target=greet, args=(port,)).start()
    resolve(sys.argv[1])
