"""What a sandbox uses, by its own word. Nothing is measured until someone asks, so idle guests sleep."""

import asyncio
import struct
import time
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import closing, suppress

from sandboxd.errors import FileError
from sandboxd.model.sandbox import SandboxInfo, Usage
from sandboxd.streams import Stream

_READING = struct.Struct("<5Q")
_SAMPLES_KEPT = 720
_LEAST_INTERVAL = 1.0
# The first sample has no earlier one from which to take the CPU's rate.
_FIRST_INTERVAL = 0.25


class UsageLog:
    def __init__(self, info: SandboxInfo, start_tool: Callable[[list[str]], Awaitable[Stream]]) -> None:
        self._info, self._start_tool = info, start_tool
        self._samples: deque[Usage] = deque(maxlen=_SAMPLES_KEPT)
        #: When the sandbox had used how many nanoseconds of CPU.
        self._last: tuple[float, int] | None = None
        self._turn = asyncio.Lock()

    async def sample(self) -> list[Usage]:
        async with self._turn:
            if self._last is None:
                cpu_ns = (await self._read())[0]
                self._last = time.monotonic(), cpu_ns
                await asyncio.sleep(_FIRST_INTERVAL)
            then, earlier_ns = self._last
            if not self._samples or time.monotonic() - then >= _LEAST_INTERVAL:
                at = time.time()
                cpu_ns, memory, cache, disk, disk_size = await self._read()
                self._last = now, _ = time.monotonic(), cpu_ns
                cpus = min(max((cpu_ns - earlier_ns) / 1e9 / (now - then), 0), self._info.vcpus)
                self._samples.append(Usage(at, cpus, min(memory, self._info.memory), cache, disk, disk_size))
            return list(self._samples)

    async def _read(self) -> tuple[int, ...]:
        stream = await self._start_tool(["--usage", str(self._info.memory)])
        with closing(stream), suppress(OSError, struct.error):
            return _READING.unpack(await stream.read())
        raise FileError("cannot measure the sandbox: the agent's tool was killed")
