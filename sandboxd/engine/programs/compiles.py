"""What is known of each source's compile step, so that its cases need it once."""

import asyncio
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from weakref import WeakValueDictionary

from sandboxd.engine.programs.changes import Changes
from sandboxd.model.command import ExecResult
from sandboxd.model.units import KIB
from sandboxd.trace.stopwatch import Stopwatch

_ENTRY_SIZE = 4 * KIB
# A shell gives 128 + N for a child that signal N has ended.
_SIGNALLED = 128


@dataclass(eq=False)
class Compile:
    """One case at a time holds `lock` and tries, until it is `settled`.

    Then `result` is a failure, or a success with its `changes`. Without one, each case compiles for itself.
    """

    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    #: What the holder of `lock` spends its time on, for the cases behind it.
    stopwatch: Stopwatch = field(default_factory=lambda: Stopwatch("backlog"))
    settled: bool = False
    result: ExecResult | None = None
    changes: Changes | None = None

    def forget(self) -> None:
        self.result = self.changes = None


class Compiles:
    def __init__(self, limit: Callable[[], int]) -> None:
        self._limit = limit
        #: Those that are kept, and those that cases under way refer to.
        self._known: WeakValueDictionary[Hashable, Compile] = WeakValueDictionary()
        #: With their sizes, the least recently used first.
        self._kept: OrderedDict[Compile, int] = OrderedDict()
        self._size = 0

    def of(self, key: Hashable) -> Compile:
        entry = self._known.setdefault(key, Compile())
        if entry in self._kept:
            self._kept.move_to_end(entry)
        return entry

    def settle(self, entry: Compile, result: ExecResult, changes: Changes | None) -> None:
        entry.settled = True
        if result.timed_out:  # it holds for the cases that have waited for it, and a later one tries again
            entry.result = result
            return
        # The host may have had a part in these.
        if result.oom_killed or result.crashed or result.exit_code > _SIGNALLED:
            return
        size = _ENTRY_SIZE
        if changes or not result.ok:
            entry.result, entry.changes = result, changes
            size += len(result.stdout) + len(result.stderr)
            size += len(changes.archive) + sum(map(len, changes.removed)) if changes else 0
        self._kept[entry] = size
        self._size += size
        while self._size > self._limit():
            oldest, size = self._kept.popitem(last=False)
            self._size -= size
            oldest.forget()
