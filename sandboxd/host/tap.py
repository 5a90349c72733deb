"""A slot's tap, made inside its own network namespace."""

import ctypes
import fcntl
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sandboxd.errors import HostError

# The tap's name and address are the same in every namespace, since a clone inherits both from its snapshot.
TAP_NAME = "tap0"
TAP_MAC = "06:00:00:00:00:01"
UPLINK = "uplink"
#: Of a link's end on the host. udev would replace a random one, maybe after the other end has learnt it.
LINK_MAC = "06:00:00:00:00:03"

_CLONE_NEWNET = 0x40000000
_TUNSETIFF, _TUNSETPERSIST, _TUNSETOWNER = 0x400454CA, 0x400454CB, 0x400454CC
_TAP_FLAGS = 0x0002 | 0x1000 | 0x4000  # IFF_TAP | IFF_NO_PI | IFF_VNET_HDR, as Firecracker opens it
_libc = ctypes.CDLL(None, use_errno=True)


def make_tap(namespace: Path, owner: int) -> bool:
    """Give the namespace a tap that only `owner` may open. Blocks, so call it on a worker thread.

    The tap has no address and the namespace no other link, so a guest's packets end there.
    Returns whether the slot's last sandbox had network, and so has left firewall rules.
    """
    # pyroute2 is the daemon's slowest import, and a restart that finds its slots made does not need it.
    from pyroute2 import Conntrack, IPRoute, NetlinkError

    try:
        with inside(namespace), IPRoute() as route:
            if not route.link_lookup(ifname=TAP_NAME):
                no_ipv6 = Path("/proc/sys/net/ipv6/conf/default/disable_ipv6")
                if no_ipv6.exists():  # else the tap would get a link-local address and answer on it
                    no_ipv6.write_text("1")
                _create_tap(owner)
            if connected := bool(route.link_lookup(ifname=UPLINK)):
                route.link("del", ifname=UPLINK)
                route.link("del", ifname=TAP_NAME)
                with Conntrack() as connections:
                    connections.flush()
                _create_tap(owner)
            route.link("set", ifname=TAP_NAME, address=TAP_MAC, state="up")
    except (OSError, NetlinkError) as error:
        raise HostError(f"cannot make a tap: {error}", "run as root, with the tun module loaded") from None
    return connected


def _create_tap(owner: int) -> None:
    # Netlink cannot create a tap, and pyroute2's way around that forks the whole daemon.
    with open("/dev/net/tun", "r+b", buffering=0) as tun:
        fcntl.ioctl(tun, _TUNSETIFF, struct.pack("16sH22x", TAP_NAME.encode(), _TAP_FLAGS))
        fcntl.ioctl(tun, _TUNSETOWNER, owner)
        fcntl.ioctl(tun, _TUNSETPERSIST, 1)


@contextmanager
def inside(namespace: Path) -> Iterator[None]:
    with open("/proc/thread-self/ns/net", "rb") as home, namespace.open("rb") as target:
        _setns(target.fileno())
        try:
            yield
        finally:
            _setns(home.fileno())


def _setns(descriptor: int) -> None:
    if _libc.setns(descriptor, _CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
