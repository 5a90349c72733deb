"""Bubblewrap daemons on loopback addresses, and a balancer that stands where a Service would."""

import asyncio
import io
import itertools
import json
import socket
import subprocess
import tarfile
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

from sandboxd import Client
from sandboxd.model.ids import node_tag, tag_of
from tests.support.local import ADMIN_TOKEN, LocalDaemon, free_port
from tests.support.waiting import wait_for


class Node(LocalDaemon):
    def __init__(self, name, host, port, drop_in, images, scheme="http"):
        super().__init__(f'api.listen = "{host}:{port}"\nfleet.node = "{name}"\n{drop_in}')
        self.name, self.address, self.tcp_url = name, (host, port), f"{scheme}://{host}:{port}"
        self.store.mkdir()
        subprocess.run(["cp", "-al", images, self.store], check=True)  # spares it a build

    def owns(self, sandbox_id):
        return tag_of(sandbox_id) == node_tag(self.name)

    def over_tcp(self, token=ADMIN_TOKEN, **options):
        return Client(self.tcp_url, token, **options)

    def sees(self):
        with self.client() as client:
            return {it.name: it.state for it in client.fleet_status().members if it.name}


class Fleet(ExitStack):
    """`built` is a daemon whose python image the nodes copy. They are not running until `start`."""

    def __init__(self, built, densities, drop_in=""):
        super().__init__()
        port = free_port()
        hosts = [f"127.0.0.{2 + index}" for index in range(len(densities))]
        common = f"fleet.peers = {json.dumps([f'http://{host}:{port}' for host in hosts])}\n{drop_in}"
        self.nodes = [
            Node(f"node-{index}", host, port, f"density = {density}\n{common}", built.store / "images")
            for index, (host, density) in enumerate(zip(hosts, densities, strict=True))
        ]
        for node in self.nodes:
            self.push(node.__exit__)

    def start(self, *nodes):
        with ThreadPoolExecutor() as threads:
            list(threads.map(Node.start, nodes or self.nodes))
        self.settle()
        return self

    def settle(self):
        """Wait until each running node would place a create on each other."""
        running = [node for node in self.nodes if node.process and node.process.poll() is None]
        for node, other in itertools.permutations(running, 2):
            wait_for(lambda: node.sees().get(other.name) == "up", "the peers")  # noqa: B023
        for node in running:
            with node.client() as client:
                wait_for(lambda: len(reached(client, 6 * len(running))) == len(running), "every node's room")

    def owner(self, sandbox_id):
        (node,) = [node for node in self.nodes if node.owns(sandbox_id)]
        return node


def reached(client, most):
    """The tags of the nodes that admit creates that are held together."""
    boxes = []
    try:
        density = sum(it.status.density for it in client.fleet_status().members if it.status)
        wanted = sum(it.state == "up" for it in client.fleet_status().members)
        while len(boxes) < min(most, density) and len({tag_of(box.id) for box in boxes}) < wanted:
            boxes.append(client.create("python"))
        return {tag_of(box.id) for box in boxes}
    finally:
        for box in boxes:
            box.destroy()


def tiny_root(text):
    """An archive of root files with only /word, which builds at once."""
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w") as archive:
        entry = tarfile.TarInfo("word")
        entry.size = len(text)
        archive.addfile(entry, io.BytesIO(text))
    return [data.getvalue()]


class Balancer:
    """Passes each connection to the next of the `ready` nodes that accepts it, and knows nothing of HTTP."""

    def __init__(self, nodes):
        self.ready = list(nodes)
        self._opening = Counter()
        self._turn = itertools.count()
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        self._stop = threading.Event()
        self._thread = threading.Thread(target=lambda: asyncio.run(self._serve()))

    def withdraw(self, node):
        """Before it is stopped. Its open connections stay."""
        self.ready.remove(node)
        wait_for(lambda: not self._opening[node], "the connections that are being opened")

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._stop.set()
        self._thread.join()

    async def _serve(self):
        server = await asyncio.start_server(self._join, sock=self._listener, backlog=1024)
        await asyncio.to_thread(self._stop.wait)
        server.close()

    async def _join(self, reader, writer):
        nodes, first = list(self.ready), next(self._turn)
        with suppress(asyncio.CancelledError):
            for index in range(len(nodes)):
                with suppress(OSError):
                    theirs = await self._open(nodes[(first + index) % len(nodes)])
                    await asyncio.gather(_pump(reader, theirs[1]), _pump(theirs[0], writer))
                    break
        writer.close()

    async def _open(self, node):
        self._opening[node] += 1
        try:
            return await asyncio.open_connection(*node.address)
        finally:
            self._opening[node] -= 1


async def _pump(reader, writer):
    with suppress(OSError):
        while data := await reader.read(1 << 16):
            writer.write(data)
            await writer.drain()
    writer.close()
