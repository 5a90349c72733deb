"""The points at which a test can delay, hold or fail the host.

In the backend: `slot`, `build`, `launch` (before the spawn), `load` (after it), `insert` (of layers), `dial`,
`prepare_capture`, `capture`, `thaw`, `balloon` and `clean`.
In the holder: `spawn`, and `exit` (from a kill to the process's end).
In a guest, before the agent acts on a request: `agent.PREPARE`, `agent.START` and so on, by `wire.Kind`.
There, a ConnectionError drops the connection, and any other error kills the VMM.
"""

import asyncio
import inspect
import math
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass

from sandboxd.errors import HostError


@dataclass
class _Rule:
    name: str
    action: object
    skip: int
    times: float


class Hold:
    """`await hold.reached()` gives the id of the first sandbox that stands at the step."""

    def __init__(self):
        self.sandboxes = []
        self._reached, self._released = asyncio.Event(), asyncio.Event()

    async def reached(self):
        await self._reached.wait()
        return self.sandboxes[0]

    def release(self):
        self._released.set()

    async def __call__(self, sandbox_id):
        self.sandboxes.append(sandbox_id)
        self._reached.set()
        await self._released.wait()


class Steps:
    """A rule lets `skip` visits of its step pass, and then applies to the next `times`."""

    def __init__(self):
        self.visits = Counter()
        self._rules = []

    def on(self, name, action, *, times=1, skip=0):
        """`action` gets the sandbox's id, and may be a coroutine function."""
        self._rules.append(_Rule(name, action, skip, times))

    def delay(self, name, seconds, *, times=math.inf, skip=0):
        self.on(name, lambda _: asyncio.sleep(seconds), times=times, skip=skip)

    def fail(self, name, error=None, *, times=1, skip=0):
        def fail(_):
            raise error or HostError(f"the step {name} was made to fail")

        self.on(name, fail, times=times, skip=skip)

    def hold(self, name, *, times=math.inf, skip=0):
        self.on(name, hold := Hold(), times=times, skip=skip)
        return hold

    def clear(self):
        for rule in self._rules:
            if isinstance(rule.action, Hold):
                rule.action.release()
        self._rules = []

    @contextmanager
    def suspended(self):
        rules, self._rules = self._rules, []
        try:
            yield
        finally:
            self._rules = rules

    async def at(self, name, sandbox_id=""):
        self.visits[name] += 1
        for rule in [rule for rule in self._rules if rule.name == name]:
            rule.skip -= 1
            if rule.skip < 0 and rule.times > 0:
                rule.times -= 1
                if inspect.isawaitable(waiting := rule.action(sandbox_id)):
                    await waiting
