"""When to try a registry or its mirrors again, and what to say on giving up."""

import asyncio
import random

from sandboxd.errors import HostOverloaded, TemplateError
from sandboxd.model.units import format_duration
from sandboxd.templates.sources.failures import Failure
from sandboxd.templates.sources.locations import Location

_PAUSES = (0.2, 1.0)
# A longer Retry-After is left to the caller, whose create has a time-out of its own.
_LONGEST_PAUSE = 30.0


class Attempts:
    """Tries each location in turn, and after a pause those again whose failure may pass."""

    def __init__(self, what: str, places: list[Location], verb: str = "pull") -> None:
        self._what, self._places = f"{verb} {what}", places
        self._failures: dict[Location, Failure] = {}
        self._left = list(places)
        self._pauses = iter(_PAUSES)

    @property
    def location(self) -> Location:
        return self._left[0]

    def made_progress(self) -> None:
        self._pauses = iter(_PAUSES)

    async def failed(self, failure: Failure) -> None:
        """Returns when it is time for the next try. Raises if there is none."""
        self._failures[self._left.pop(0)] = failure
        if self._left:
            return None
        last = self._failures[self._places[-1]]
        causes = (f" (the mirror {it.registry}: {self._failures[it].cause})" for it in self._places[:-1])
        message = f"cannot {self._what}: {last.cause}{''.join(causes)}"
        self._left = [place for place in self._places if self._failures[place].passing]
        if not self._left:
            raise TemplateError(message, last.fix) from None
        asked = max(self._failures[place].retry_after for place in self._left)
        if (pause := next(self._pauses, None)) is not None and asked <= _LONGEST_PAUSE:
            return await asyncio.sleep(max(asked, pause * random.uniform(0.75, 1.25)))
        if not last.passing:  # the registry's own word counts, whatever ails a mirror
            raise TemplateError(message, last.fix) from None
        fix = f"try again in {format_duration(asked)}" if asked > 0 else "check the registry, and try again"
        raise HostOverloaded(message, fix) from None
