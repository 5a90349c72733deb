"""A fleet's nodes, and the headers that steer a request among them."""

from typing import Literal

from msgspec import Struct

from sandboxd.model.diagnosis import Diagnosis
from sandboxd.model.status import Status

#: With it a request is served where it arrives, and never passed on. It holds a node's tag, or ANY_NODE.
NODE_HEADER = "Sandboxd-Node"
ANY_NODE = "local"
#: Promises that a create's idempotency key is new, so that no node need be asked for it.
FIRST_TRY_HEADER = "Sandboxd-First-Try"


class Member(Struct, kw_only=True):
    """A node, as the daemon that was asked sees it. Its sandboxes' ids begin with `id_prefix`.

    Calls wait for one that is `down`, and fail for one that is `lost`. An `unknown` one is an address that
    has never answered as a node of its own. `problem` says what went wrong last.
    """

    name: str | None
    url: str | None
    id_prefix: str | None = None
    state: Literal["up", "down", "lost", "unknown"]
    problem: str | None = None
    status: Status | None = None


class FleetStatus(Struct, kw_only=True):
    #: The node that answered.
    node: str
    members: list[Member]


class NodeDiagnosis(Struct, kw_only=True):
    """`problem` says why there is no diagnosis."""

    node: str
    diagnosis: Diagnosis | None = None
    problem: str | None = None


class FleetDiagnosis(Struct):
    nodes: list[NodeDiagnosis]
