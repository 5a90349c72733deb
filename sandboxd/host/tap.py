"""A slot's tap, made inside its own network namespace."""

import ctypes
import fcntl
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sandboxd.errors import HostError
from sandboxd.host import netlink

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


def make_tap(namespace: Path, owner: int) -> None:
    """Give the namespace a tap that only `owner` may open. Blocks, so call it on a worker thread.

    The tap has no address and the namespace no other link, so a guest's packets end there.
    What the network of the slot's last sandbox has left goes: its link, its rules and its connections.
    """
    try:
        with inside(namespace):
            if not netlink.has_link(TAP_NAME):
                no_ipv6 = Path("/proc/sys/net/ipv6/conf/default/disable_ipv6")
                if no_ipv6.exists():  # else the tap would get a link-local address and answer on it
                    no_ipv6.write_text("1")
                _create_tap(owner)
            if netlink.has_link(UPLINK):
                netlink.delete_link(UPLINK)
                netlink.delete_link(TAP_NAME)
                netlink.flush_connections()
                netlink.flush_rules()
                _create_tap(owner)
            netlink.bring_up(TAP_NAME, TAP_MAC)
    except OSError as error:
        raise HostError(f"cannot make a tap: {error}", "run as root, with the tun module loaded") from None


def _create_tap(owner: int) -> None:
    # Netlink cannot create a tap.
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
