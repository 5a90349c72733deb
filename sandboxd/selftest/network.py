"""A policy opens what it names and nothing else. The listeners are the check's own, on this host."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager
from ipaddress import IPv4Address

from sandboxd.host import netlink
from sandboxd.host.tap import LINK_MAC, inside
from sandboxd.selftest.trial import Failed, Skipped, Trial, expect, network_namespace, says

# Kept for documentation, so no real host has them, and yet they are public to a policy.
_HOST_END = IPv4Address("198.51.100.252")
_FAR_END = _HOST_END + 1
_LINK = "selftest0"
_KNOCK = """
import socket, sys
for port in sys.argv[2:]:
    with socket.socket() as knock:
        knock.settimeout(10)
        print("closed" if knock.connect_ex((sys.argv[1], int(port))) else "open")
"""


def policy(trial: Trial) -> str:
    if not trial.config.network.enabled:
        raise Skipped("network.enabled is false")
    with _two_listeners() as ports, trial.create() as box:

        def knock() -> list[str]:
            return says(box, ["python3", "-IS", "-c", _KNOCK, str(_FAR_END), *map(str, ports)]).split()

        box.set_network([f"{_FAR_END}:{ports[0]}"])
        allowed, other = knock()
        expect(allowed == "open", "an allowed port is out of reach; Docker or firewalld may drop the packets")
        expect(other == "closed", "a port that the policy does not name is open")
        box.set_network("none")
        expect("open" not in knock(), 'a port is still open under "none"')
    return 'the allowed port was open and another closed; "none" closed both'


@contextmanager
def _two_listeners() -> Iterator[list[int]]:
    """Beyond a link, since the host's own addresses are closed under every policy."""
    with network_namespace() as namespace:
        try:
            with namespace.open("rb") as target:
                netlink.add_veth(_LINK, LINK_MAC, _LINK, target.fileno())
            _bring_up(_HOST_END)
            with inside(namespace):
                _bring_up(_FAR_END)
                first, second = (socket.create_server((str(_FAR_END), 0)) for _ in range(2))
        except OSError as error:
            raise Failed(f"cannot make the link {_LINK}: {error}") from None
        with first, second:
            yield [first.getsockname()[1], second.getsockname()[1]]


def _bring_up(address: IPv4Address) -> None:
    netlink.set_address(_LINK, address, 31)
    netlink.bring_up(_LINK)
