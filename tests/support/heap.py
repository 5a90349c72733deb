"""A process in a sandbox that holds a heap, and a copy of that heap out here to check every byte against."""

import copy
import random
import zlib

from sandboxd.model.units import MIB

_SERVER = """
import os, random, socket, sys, zlib
heap = bytearray(random.Random(int(sys.argv[1])).randbytes(1 << 20)) * int(sys.argv[2])
for page in range(0, len(heap), 4096):
    heap[page:page + 4] = page.to_bytes(4)
listener = socket.create_server(("127.0.0.1", 7))
if os.fork():
    os._exit(0)
os.setsid()
os.closerange(0, 3)
while True:
    with listener.accept()[0] as caller:
        at, size, word = caller.makefile().readline().split()
        at, size = int(at), int(size)
        for page in range(at, at + size - 16, 4096) if word != "-" else ():
            heap[page:page + 16] = word.encode()
        caller.sendall(b"%d" % zlib.crc32(memoryview(heap)[at:at + size]))
"""


class Heap:
    def __init__(self, box, mib, seed):
        self.box, self._random = box, random.Random(seed)
        self._bytes = bytearray(random.Random(seed).randbytes(MIB)) * mib
        for page in range(0, len(self._bytes), 4096):
            self._bytes[page : page + 4] = page.to_bytes(4)
        result = box.exec(["python3", "-c", _SERVER, str(seed), str(mib)])
        assert result.ok, result

    def in_fork(self, child):
        heap = copy.copy(self)
        heap.box, heap._bytes, heap._random = child, self._bytes.copy(), random.Random(self._random.random())
        return heap

    def check(self, size=None, change=False, **options):
        """Compares `size` bytes from anywhere, or all. `change` first writes to each of their pages."""
        size = size or len(self._bytes)
        at = self._random.randint(0, len(self._bytes) - size)
        word = self._random.randbytes(8).hex() if change else "-"
        for page in range(at, at + size - 16, 4096) if change else ():
            self._bytes[page : page + 16] = word.encode()
        ask = f"exec 3<>/dev/tcp/127.0.0.1/7; echo {at} {size} {word} >&3; read -r sum <&3; echo $sum"
        result = self.box.exec(["bash", "-c", ask], **options)
        assert result.stdout == b"%d\n" % zlib.crc32(self._bytes[at : at + size]), result
        return result
