"""A fleet's hosts, and the headers that route a request among them. In these names, "node" is a host."""

from typing import Literal

from msgspec import Struct

from sandboxd.model.diagnosis import Diagnosis
from sandboxd.model.status import Status

#: A request with this header is served where it arrives. The value is a host's tag, or ANY_NODE.
NODE_HEADER = "Sandboxd-Node"
ANY_NODE = "local"
#: This header says that a create's idempotency key is new, so that no other host need be asked.
FIRST_TRY_HEADER = "Sandboxd-First-Try"
#: Seconds that a caller of /run_code had waited before its request reached this host.
WAITED_HEADER = "Sandboxd-Waited"
#: The status for a request that was meant for another host.
MISDIRECTED = 421


class Member(Struct, kw_only=True):
    """A host, as the daemon that was asked sees it. Its sandboxes' ids begin with `id_prefix`.

    Calls wait for a host that is `down`, and fail for one that is `lost`. An `unknown` member is an address
    that has never answered as a host of its own. `problem` says what went wrong last.
    """

    name: str | None
    url: str | None
    id_prefix: str | None = None
    state: Literal["up", "down", "lost", "unknown"]
    problem: str | None = None
    status: Status | None = None


class FleetStatus(Struct, kw_only=True):
    #: The host that answered.
    node: str
    members: list[Member]


class NodeDiagnosis(Struct, kw_only=True):
    """`problem` says why there is no diagnosis."""

    node: str
    diagnosis: Diagnosis | None = None
    problem: str | None = None


class FleetDiagnosis(Struct):
    nodes: list[NodeDiagnosis]
