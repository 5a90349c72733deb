"""Virtual time for the running event loop: whenever nothing is ready, the clock jumps to the next timer."""

import asyncio
import time
from collections import defaultdict
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

# Each turn of the loop takes this long, so that no two events have the same time.
_TURN = 1e-6
# The engine always has a timer, so a test that waits for ever would only run the clock on.
_HANG = 4 * 3600.0


class Clock:
    def __init__(self, select):
        self.now = time.monotonic()
        self._select = select
        self._give_up_at = self.now + _HANG
        self._turns = 0
        self._due = defaultdict(list)

    def stall(self, seconds):
        """Time passes while the event loop does nothing."""
        self.now += seconds

    def after_turns(self, turns, callback):
        """Call back after that many turns of the event loop. Every await lasts one turn or more."""
        self._due[self._turns + 1 + turns].append(callback)

    async def turns(self, count):
        """Unlike `sleep(0)` in a loop, this lets the clock jump meanwhile."""
        passed = asyncio.Event()
        self.after_turns(count, passed.set)
        await passed.wait()

    def select(self, timeout):
        self._turns += 1
        self.now += _TURN
        if due := self._due.pop(self._turns, ()):
            for callback in due:
                callback()
        if (events := self._select(0)) or due:
            return events
        self.now += _HANG if timeout is None else timeout
        if self.now > self._give_up_at:
            self._give_up_at = self.now + _HANG
            raise AssertionError("hours of virtual time have passed: something waits for ever")
        return events


@contextmanager
def virtual_time():
    """Real threads and processes get no time in here, so work for a thread is done at once."""
    loop = asyncio.get_running_loop()
    clock = Clock(loop._selector.select)
    epoch = time.time() - clock.now

    def run_at_once(executor, work, *arguments):
        future = loop.create_future()
        try:
            settle, outcome = future.set_result, work(*arguments)
        except Exception as error:
            settle, outcome = future.set_exception, error
        loop.call_soon(lambda: future.done() or settle(outcome))
        return future

    with ExitStack() as stack:
        for owner, name, stand_in in (
            (time, "monotonic", lambda: clock.now),
            (time, "monotonic_ns", lambda: int(clock.now * 1e9)),
            (time, "time", lambda: epoch + clock.now),
            (loop._selector, "select", clock.select),
            (loop, "run_in_executor", run_at_once),
        ):
            stack.enter_context(patch.object(owner, name, stand_in))
        yield clock
