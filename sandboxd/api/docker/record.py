"""All that is kept of a container for the next daemon, apart from its log, and how ids name their host."""

import hashlib
import re
import secrets
from typing import Literal

from msgspec import Struct

from sandboxd.api.docker.options import Config, HostConfig
from sandboxd.model.ids import tag_of
from sandboxd.model.sandbox import CONTAINER_LABEL

VERSION = 1
#: The labels of a container's sandbox, by which a fleet finds it.
NAME_LABEL, MARK = CONTAINER_LABEL, {"made-by": "docker"}
_NO_TAG = "0" * 8


class Port(Struct, frozen=True):
    """A published port. Before the container starts, a `host_port` of 0 is any that is free."""

    port: int
    host_ip: str
    host_port: int


class Record(Struct, kw_only=True):
    """Times are Unix times. `config` is merged with the image's."""

    version: int
    sandbox_id: str
    name: str
    image_id: str
    config: Config
    host_config: HostConfig
    ports: list[Port]
    #: To be made before the first start.
    folders: list[str]
    created: float
    expires: float
    status: Literal["created", "running", "paused", "exited"] = "created"
    #: How often it has been started.
    runs: int = 0
    started: float | None = None
    finished: float | None = None
    exit_code: int = 0
    oom_killed: bool = False
    error: str = ""
    #: `ports`, as they are bound while it runs.
    bound: list[Port] = []


def container_id(sandbox_id: str) -> str:
    """It begins as the sandbox's id ends, so the short form finds the sandbox in `sandboxctl ls`."""
    return _id_in(sandbox_id, hashlib.sha1(sandbox_id.encode(), usedforsecurity=False).hexdigest())


def new_exec_id(sandbox_id: str) -> str:
    return _id_in(sandbox_id, secrets.token_hex(20))


def _id_in(sandbox_id: str, middle: str) -> str:
    return sandbox_id[-16:] + middle + (tag_of(sandbox_id) or _NO_TAG)


def sandbox_id_in(long_id: str) -> str | None:
    """From the whole id of a container or an exec."""
    if not re.fullmatch("[0-9a-f]{64}", long_id):
        return None
    tag = long_id[-8:]
    return f"sb-{long_id[:16]}" if tag == _NO_TAG else f"sb-{tag}-{long_id[:16]}"
