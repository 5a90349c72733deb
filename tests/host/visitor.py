"""Runs in a guest. Each line is `CONNECTION SCHEME DIALLED NAME`, and gets the page or the kind of error.

A connection that is named again is used again.
"""

import socket
import ssl
import sys

context, connections = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), {}
context.check_hostname, context.verify_mode = False, ssl.CERT_NONE


def visit(label, scheme, dialled, name):
    if label == "-" or label not in connections:
        link = socket.create_connection((dialled, {"http": 80, "https": 443}[scheme]), timeout=60)
        connections[label] = context.wrap_socket(link, server_hostname=name) if scheme == "https" else link
    connections[label].sendall(f"GET / HTTP/1.1\r\nHost: {name}\r\n\r\n".encode())
    return connections[label].recv(999).decode().partition("\r\n\r\n")[2].strip() or "closed"


for line in sys.stdin:
    try:
        answer = visit(*line.split())
    except socket.gaierror:
        answer = "unknown"
    except TimeoutError:
        answer = "silent"
    except OSError:
        answer = "closed"
    sys.stdout.write(f"{answer}\n")
    sys.stdout.flush()
