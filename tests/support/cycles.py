"""The soak's mix of cycles and faults. A cycle is one sandbox's life, and checks the value of each result."""

import asyncio
import hashlib
import random
import time
from collections import Counter
from contextlib import suppress

from sandboxd import AsyncClient, HostOverloaded, SandboxLost
from tests.support.faulty_proxy import Fault, FaultyProxy

#: Of 100,000 cycles. The rest are one-shot runs and rollouts, two to one.
SHARES = {
    "files": 1000,
    "background": 1000,
    "fork": 300,
    "pause": 300,
    "cut reply": 1000,
    "stalled reply": 500,
    "reply that never ends": 200,
    "stalled daemon": 200,
    "large stdin": 500,
    "cancellation": 1000,
}
FAULTS = list(SHARES)[4:]
_NEED_SNAPSHOTS = ("fork", "pause")
_SLOWEST = "reply that never ends"
_ERRORS_TO_GIVE_UP = 20
_PROGRESS_EVERY = 15
_LONG_STALL_EVERY = 40
# No lease runs out in a soak, so one that a caller has lost is still there at the end.
_TTL = 7200


def deal(cycles, seed, *, snapshots, patient):
    """Every kind comes up, however few the cycles. Only a `patient` run waits out a reply that never ends."""
    unwanted = (*(() if snapshots else _NEED_SNAPSHOTS), *(() if patient else (_SLOWEST,)))
    least, dice = min(8, max(1, cycles // 30)), random.Random(seed)
    kinds = [
        kind
        for kind, share in SHARES.items()
        for _ in range(max(least, cycles * share // 100_000))
        if kind not in unwanted
    ]
    kinds += [("rollout", "one shot", "one shot")[number % 3] for number in range(cycles - len(kinds))]
    # The slowest kind is kept from the end, where every other caller would wait for it.
    return sorted(kinds, key=lambda kind: dice.random() * (0.85 if kind == _SLOWEST else 1))


def expect(result, stdout, exit_code=0):
    seen = (
        result.exit_code,
        result.stdout,
        result.stderr,
        result.timed_out,
        result.crashed,
        result.truncated,
    )
    assert seen == (exit_code, stdout, b"", False, False, False), f"expected {stdout[:200]}, got {result}"[
        :900
    ]


class Soak:
    """An `emulated` host is slow, and may lose a guest. That cycle is counted in `reruns`, and run again."""

    def __init__(self, daemon, callers, *, snapshots, emulated):
        self.cycles, self.faults, self.reruns, self.errors = Counter(), Counter(), [], []
        self._daemon, self._callers, self._snapshots, self._emulated = daemon, callers, snapshots, emulated
        self._pid = daemon.pids()[0]
        self._ids = set()
        self._stalling = asyncio.Lock()
        self._usual_seconds, self._began = 0.1, time.monotonic()

    def __str__(self):
        faults = ", ".join(f"{kind} {self.faults[kind]}" for kind in FAULTS)
        return (
            f"{time.monotonic() - self._began:.0f} s: {self.cycles.total()} cycles; {faults};"
            f" {len(self.reruns)} reruns; {len(self.errors)} errors"
        )

    async def run(self, kinds, seed):
        pending = enumerate(kinds)

        async def call():
            async with FaultyProxy(self._daemon.url).listening() as proxy, self._client(proxy.url) as proxied:
                await proxied.status()  # a client that has never connected does not resend
                for number, kind in pending:
                    await self._try(kind, Cycle(self, client, proxy, proxied, f"{seed}-{number}"))
                    if len(self.errors) >= _ERRORS_TO_GIVE_UP:
                        return

        async def report():
            while True:
                await asyncio.sleep(_PROGRESS_EVERY)
                print(self, flush=True)

        reporting = asyncio.create_task(report())
        try:
            async with self._client(self._daemon.url) as client:
                await asyncio.gather(*(call() for _ in range(self._callers)))
        finally:
            reporting.cancel()

    def _client(self, url):
        return AsyncClient(url, self._daemon.token, retry_for=180)

    async def _try(self, kind, cycle):
        began = time.monotonic()
        try:
            async with asyncio.timeout(900 if self._emulated else 240):  # beyond that, it hangs
                try:
                    await getattr(cycle, kind.replace(" ", "_"))()
                except SandboxLost as error:
                    if not self._emulated:
                        raise
                    self.reruns.append(error)
                    await cycle.rollout()
        except Exception as error:
            self.errors.append(f"cycle {cycle.name} ({kind}): {error!r}")
            print(self.errors[-1], flush=True)
        self.cycles[kind] += 1
        if kind == "rollout":
            self._usual_seconds += (time.monotonic() - began - self._usual_seconds) / 20


class Cycle:
    def __init__(self, soak, client, proxy, proxied, name):
        self.name = name
        self._soak, self._client, self._proxy, self._proxied = soak, client, proxy, proxied
        self._dice = random.Random(name)

    def _word(self):
        return f"{self._dice.getrandbits(64):x}"

    def _create(self):
        return self._client.create("python", ttl=_TTL)

    async def _turn(self, box, log=None):
        """Fails on a used sandbox, another's output, and a command that ran twice or not at all."""
        if log is None:
            assert box.id not in self._soak._ids, f"{box.id} was handed out twice"
            self._soak._ids.add(box.id)
        word, code = self._word(), self._dice.randrange(100)
        log = (log or b"") + f"{word}\n".encode()
        expect(await box.exec(f"echo {word} >>log; cat log; exit {code}", timeout=60), log, code)
        return log

    async def one_shot(self):
        word, code = self._word(), self._dice.randrange(100)
        expect(await self._client.run(f"echo {word}; exit {code}", timeout=60), f"{word}\n".encode(), code)

    async def rollout(self):
        async with self._create() as box:
            log = await self._turn(box)
            if self._dice.random() < 0.1:
                await self._turn(box, log)

    async def files(self):
        data = self._dice.randbytes(self._dice.choice([1, 1000, 300_000]))
        async with self._create() as box:
            await box.write("data", data)
            assert await box.read("data") == data, "a file was read back changed"

    async def background(self):
        word = self._word()
        async with self._create() as box:
            job = await box.start(f"echo {word} >>log; sleep 0.05; cat log")
            expect(await job.wait(), f"{word}\n".encode())

    async def fork(self):
        async with self._create() as box:
            log = await self._turn(box)
            async with box.fork(2) as children:
                for copy in (box, *children):
                    await self._turn(copy, log)

    async def pause(self):
        async with self._create() as box:
            log = await self._turn(box)
            await box.pause()
            await box.resume()
            await self._turn(box, log)

    def _stdin(self):
        data = self._dice.randbytes(self._dice.randrange(129 << 10, 2 << 20))
        return data, f"{hashlib.sha256(data).hexdigest()}  -\n".encode()

    async def large_stdin(self):
        data, digest = self._stdin()
        command, output = self._dice.choice([("sha256sum", digest), ("cat", data)])
        expect(await self._client.run(command, stdin=data, timeout=60), output)
        self._soak.faults["large stdin"] += 1

    async def _spoiling(self, kind, seconds, targets=None):
        """A cycle in which the reply to one kind of request is spoiled."""
        targets = targets or [
            (self.one_shot, b"/v1/run"),
            *((self.rollout, request) for request in (b"/v1/sandboxes ", b"/exec", b"DELETE")),
            *((self.files, request) for request in (b"PUT", b"GET /v1")),
            *((self.background, request) for request in (b"/commands ", b"/commands/")),
            *(
                [(self.fork, b"/fork"), (self.pause, b"/pause"), (self.pause, b"/resume")]
                * self._soak._snapshots
            ),
        ]
        work, request = self._dice.choice(targets)
        self._client, self._proxy.fault = (
            self._proxied,
            (fault := Fault(request, 2 * self._dice.random(), seconds)),
        )
        await work()
        assert fault.struck, f"no request had {request}"
        self._soak.faults[kind] += 1

    async def cut_reply(self):
        await self._spoiling("cut reply", None)

    async def stalled_reply(self):
        await self._spoiling("stalled reply", 4 * self._dice.random() ** 3)

    async def reply_that_never_ends(self):
        """Of the calls that the client expects to be answered at once."""
        await self._spoiling(
            "reply that never ends", 1e6, [(self.files, b"GET /v1"), (self.rollout, b"DELETE")]
        )

    async def stalled_daemon(self):
        """While stdin is on its way. Now and then the stall outlasts the command's time-out."""
        soak, (data, digest) = self._soak, self._stdin()
        async with soak._stalling, self._create() as box:
            long = soak.faults["stalled daemon"] % _LONG_STALL_EVERY == 1
            seconds = 3 if long else 0.1 * self._dice.random()
            timeout = 2 if long and not soak._emulated else 60
            script = f"kill -STOP {soak._pid}; sleep {seconds:.3f}; kill -CONT {soak._pid}"
            command = asyncio.create_task(box.exec("sleep 0.1; sha256sum", stdin=data, timeout=timeout))
            await asyncio.sleep(0.1 * self._dice.random())
            await asyncio.to_thread(soak._daemon.run, script)
            soak.faults["stalled daemon"] += 1
            try:
                expect(await command, digest)
            except HostOverloaded as error:
                soak.reruns.append(error)
                expect(await box.exec("sha256sum", stdin=data, timeout=60), digest)

    async def cancellation(self):
        """At any point of a cycle, or of a command whose sandbox then has to go on working."""
        if self._dice.random() < 0.25:
            async with self._create() as box:
                log = await self._turn(box)
                await self._cancel(box.exec("sleep 1000; echo late >>log"))
                await self._turn(box, log)
        else:
            works = [self.one_shot, self.rollout, self.files, *[self.fork] * self._soak._snapshots]
            await self._cancel(self._dice.choice(works)())

    async def _cancel(self, work):
        task = asyncio.ensure_future(work)
        await asyncio.wait([task], timeout=self._soak._usual_seconds * self._dice.random() ** 2)
        task.cancel()
        await asyncio.wait([task])
        self._soak.faults["cancellation"] += task.cancelled()
        with suppress(asyncio.CancelledError):
            task.result()
