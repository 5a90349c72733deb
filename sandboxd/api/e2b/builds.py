"""What is known of the builds that came through this front. The catalog does the building."""

import time
from collections import OrderedDict
from dataclasses import dataclass, field
from typing import Annotated, TypeVar

import msgspec

from sandboxd.api.e2b.calls import timestamp
from sandboxd.model.text import Name
from sandboxd.service import Templates

V = TypeVar("V")

_REMEMBERED = 4096
_Amount = Annotated[int, msgspec.Meta(ge=0, le=1 << 23)]
_LOG_LINES = 1000


class Recent(OrderedDict[str, V]):
    def __setitem__(self, key: str, value: V) -> None:
        super().__setitem__(key, value)
        self.move_to_end(key)
        if len(self) > _REMEMBERED:
            del self[next(iter(self))]


class NewBuild(msgspec.Struct, rename="camel"):
    name: Name = ""
    alias: Name = ""
    tags: Annotated[list[Name], msgspec.Meta(max_length=1024)] = []
    cpu_count: _Amount = 0
    memory_mb: _Amount = msgspec.field(default=0, name="memoryMB")
    min_free_disk_mb: _Amount = 0


@dataclass
class Build:
    status: str = "building"
    error: str | None = None
    log: list[dict[str, str]] = field(default_factory=list)

    async def follow(self, templates: Templates, name: str) -> None:
        def note(line: str) -> None:
            if len(self.log) < _LOG_LINES and (not self.log or self.log[-1]["message"] != line):
                self.log.append({"timestamp": timestamp(time.time()), "level": "info", "message": line})

        self.error = await templates.follow_build(name, note)
        self.status = "error" if self.error else "ready"


class Builds:
    def __init__(self) -> None:
        #: Both by build id.
        self.ordered: Recent[NewBuild] = Recent()
        self.started: Recent[Build] = Recent()
        #: An upload's URL holds a ticket, good once, for a hash of files. Its archive has a digest.
        self.tickets: Recent[str] = Recent()
        self.uploads: Recent[str] = Recent()
