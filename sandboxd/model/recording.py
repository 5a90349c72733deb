"""Episodes: what was done in one sandbox, in a form that can be done again."""

from typing import Annotated

from msgspec import Meta, Struct

from sandboxd.model.command import CommandLine
from sandboxd.model.sandbox import Labels, Seconds
from sandboxd.model.text import Argument, VariableName

EPISODE_VERSION = 1


class Turn(Struct, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """Wait `think` seconds, write the files, and run the command.

    `expect_exit` None accepts any end. A `background` command is started and not waited for.
    """

    command: CommandLine
    think: Annotated[float, Meta(ge=0, le=86400)] = 0.0
    files: dict[Argument, str] = {}
    files_base64: dict[Argument, bytes] = {}
    modes: dict[Argument, Annotated[int, Meta(ge=0, le=0o7777)]] = {}
    stdin: str = ""
    stdin_base64: bytes = b""
    env: dict[VariableName, Argument] = {}
    cwd: Argument | None = None
    user: Argument | None = None
    timeout: Seconds | None = None
    background: bool = False
    expect_exit: int | None = 0
    expect_stdout: str | None = None


class Episode(Struct, kw_only=True, forbid_unknown_fields=True):
    version: int = EPISODE_VERSION
    id: str = ""
    template: str | None = None
    turns: Annotated[list[Turn], Meta(min_length=1)]


class RecordRequest(Struct, kw_only=True, forbid_unknown_fields=True):
    """Record the sandboxes that are created with all of `labels`, for `ttl` seconds. Send it again to go on.

    `received` is the number of episodes that the caller has so far. The daemon then forgets those.
    """

    labels: Annotated[Labels, Meta(min_length=1)]
    received: Annotated[int, Meta(ge=0)] = 0
    ttl: Annotated[float, Meta(gt=0, le=3600)] = 30.0


class Recorded(Struct, kw_only=True):
    """The episodes after those received. `unfinished` ones are still leased; `too_large` were left out."""

    episodes: list[Episode]
    unfinished: int
    too_large: int
