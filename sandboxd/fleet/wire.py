"""What daemons say to each other. The version is in the path, and fields may be added."""

from typing import Annotated

from msgspec import Meta, Raw, Struct

from sandboxd.engine.admission.ledger import Left
from sandboxd.model.command import ExecResult, RunRequest
from sandboxd.model.sandbox import CreateRequest, SandboxInfo
from sandboxd.model.status import ErrorBody

PATH = "/v1/peer"


class Stock(Struct, kw_only=True):
    """What a host has for one template. placement.Candidate explains the fields."""

    room: int
    ceiling: int
    warm: int = 0
    holds: bool = False
    unfit: bool = False


class Space(Struct, kw_only=True):
    """From which the room for a sandbox of any size follows: now, and on the empty host."""

    free: Left
    empty: Left


class Report(Struct, kw_only=True):
    name: str
    #: New with each start of the daemon.
    instance: str
    #: Whether it takes new work.
    accepting: bool
    capacity: Annotated[int, Meta(ge=1)]
    queued: int
    templates: dict[str, Stock]
    #: For any other template, by a guess at its size. `space` tells better.
    other: Stock
    #: Equal on hosts that know the same recipes.
    recipes: str
    #: The number of its last change to them.
    changes: int
    #: The keys of the /run_code programs whose callers will come back.
    parked: frozenset[str] = frozenset()
    #: The templates that it was told to build, until their callers have had time to hear the outcome.
    building: frozenset[str] = frozenset()
    #: The builds that run or wait there.
    builds: int = 0
    #: The first release gives none.
    space: Space | None = None
    #: Whether it reads an uploaded image that is a manifest and blobs, rather than one archive.
    reads_manifests: bool = False
    #: The sandboxes there whose ids name another host, as an imported one's does.
    adopted: frozenset[str] = frozenset()


class Offer(Struct, kw_only=True):
    """A create. One that may `wait` stands in line, and if `movable` is handed back for room elsewhere."""

    request: CreateRequest
    count: Annotated[int, Meta(ge=1)]
    wait: bool
    movable: bool = False
    #: For one that is not `movable` at once: the seconds in line after which it is.
    movable_after: float | None = None
    waited: float = 0.0
    #: Run this in the sandbox, and destroy it.
    run: RunRequest | None = None


class Answer(Struct, kw_only=True):
    """Without `sandboxes` the offer was declined, perhaps for the host `instead`."""

    sandboxes: list[SandboxInfo] = []
    instead: str | None = None
    #: One of them, for an offer with `run`.
    result: ExecResult | None = None
    failure: ErrorBody | None = None
    stock: Stock
    queued: int
    space: Space | None = None


class Inquiry(Struct, kw_only=True):
    template: str
    #: Sizes by name.
    layers: dict[str, Annotated[int, Meta(ge=0, le=1 << 62)]] = {}


class Stored(Struct, kw_only=True):
    """What a host's store has of a template. `share` is of the bytes of the layers that were asked about."""

    built: bool
    share: float


class Holdings(Struct, kw_only=True):
    key: bool
    checkpoint: bool


class Mark(Struct, frozen=True, order=True, array_like=True):
    """A version of a recipe. The greatest wins, and a pin alone does not make a recipe newer."""

    #: In nanoseconds.
    at: int
    #: Of the recipe without its pin, and empty for a removal.
    hash: str
    pin: str = ""


class Change(Struct):
    name: str
    mark: Mark
    #: As JSON, so that a host can pass on a recipe that only later versions understand.
    recipe: Raw


class Changes(Struct):
    changes: list[Change]
    #: Whose numbering this is.
    instance: str
    #: The number of the last change in this page.
    upto: int
    more: bool
