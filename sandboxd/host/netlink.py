"""The few netlink requests that wire a slot. Each blocks, and acts in its thread's network namespace.

They are packed by hand, since pyroute2 spent over 20 ms of the daemon's CPU on each sandbox with network.
The names and numbers are those of the kernel's headers.
"""

import os
import socket
import struct
from ipaddress import IPv4Address

_HEADER = struct.Struct("=IHHII")
_IFINFOMSG = struct.Struct("=4xiII")
_NLM_F_REQUEST, _NLM_F_ACK, _NLM_F_REPLACE, _NLM_F_EXCL, _NLM_F_CREATE = 0x1, 0x4, 0x100, 0x200, 0x400
_RTM_NEWLINK, _RTM_DELLINK, _RTM_SETLINK, _RTM_NEWADDR, _RTM_NEWROUTE = 16, 17, 19, 20, 24
_IFLA_ADDRESS, _IFLA_IFNAME, _IFLA_LINKINFO, _IFLA_NET_NS_FD = 1, 3, 18, 28
_IFLA_INFO_KIND, _IFLA_INFO_DATA, _VETH_INFO_PEER = 1, 2, 1
_IFF_UP, _IFA_LOCAL, _RTA_GATEWAY = 1, 2, 5
_RT_TABLE_MAIN, _RTPROT_STATIC, _RTN_UNICAST = 254, 4, 1
_NETLINK_NETFILTER, _NFNL_SUBSYS_NFTABLES, _NFNL_MSG_BATCH_BEGIN, _NFNL_MSG_BATCH_END = 12, 10, 16, 17
_IPCTNL_MSG_CT_DELETE, _NFT_MSG_DELTABLE = 0x102, 0xA02
_ALL_FAMILIES = bytes(4)


def has_link(name: str) -> bool:
    try:
        return bool(socket.if_nametoindex(name))
    except OSError:
        return False


def add_veth(name: str, mac: str, peer: str, peer_namespace: int) -> None:
    """`peer_namespace` is a descriptor."""
    far_end = _link(peer) + _attribute(_IFLA_NET_NS_FD, struct.pack("=I", peer_namespace))
    kind = _attribute(_IFLA_INFO_KIND, b"veth")
    details = _attribute(_IFLA_INFO_DATA, _attribute(_VETH_INFO_PEER, far_end))
    body = _link(name) + _mac(mac) + _attribute(_IFLA_LINKINFO, kind + details)
    _ask(socket.NETLINK_ROUTE, _message(_RTM_NEWLINK, body, _NLM_F_CREATE | _NLM_F_EXCL))


def delete_link(name: str) -> None:
    _ask(socket.NETLINK_ROUTE, _message(_RTM_DELLINK, _link(name)))


def bring_up(name: str, mac: str | None = None) -> None:
    _ask(socket.NETLINK_ROUTE, _message(_RTM_SETLINK, _link(name, _IFF_UP) + (_mac(mac) if mac else b"")))


def set_address(name: str, address: IPv4Address, prefix: int) -> None:
    body = struct.pack("=BB2xI", socket.AF_INET, prefix, socket.if_nametoindex(name))
    body += _attribute(_IFA_LOCAL, address.packed)
    _ask(socket.NETLINK_ROUTE, _message(_RTM_NEWADDR, body, _NLM_F_CREATE | _NLM_F_REPLACE))


def set_default_route(gateway: IPv4Address) -> None:
    body = struct.pack("=B3xBBxB4x", socket.AF_INET, _RT_TABLE_MAIN, _RTPROT_STATIC, _RTN_UNICAST)
    body += _attribute(_RTA_GATEWAY, gateway.packed)
    _ask(socket.NETLINK_ROUTE, _message(_RTM_NEWROUTE, body, _NLM_F_CREATE | _NLM_F_REPLACE))


def flush_connections() -> None:
    _ask(_NETLINK_NETFILTER, _message(_IPCTNL_MSG_CT_DELETE, _ALL_FAMILIES))


def flush_rules() -> None:
    """As `nft flush ruleset`."""
    subsystem = struct.pack("!2xH", _NFNL_SUBSYS_NFTABLES)
    begin, end = (
        _HEADER.pack(_HEADER.size + len(subsystem), kind, _NLM_F_REQUEST, 0, 0) + subsystem
        for kind in (_NFNL_MSG_BATCH_BEGIN, _NFNL_MSG_BATCH_END)
    )
    _ask(_NETLINK_NETFILTER, begin + _message(_NFT_MSG_DELTABLE, _ALL_FAMILIES) + end)


def _link(name: str, flags: int = 0) -> bytes:
    return _IFINFOMSG.pack(0, flags, flags) + _attribute(_IFLA_IFNAME, name.encode() + b"\0")


def _mac(mac: str) -> bytes:
    return _attribute(_IFLA_ADDRESS, bytes.fromhex(mac.replace(":", "")))


def _attribute(kind: int, value: bytes) -> bytes:
    return struct.pack("=HH", 4 + len(value), kind) + value + bytes(-len(value) % 4)


def _message(kind: int, body: bytes, flags: int = 0) -> bytes:
    return _HEADER.pack(_HEADER.size + len(body), kind, _NLM_F_REQUEST | _NLM_F_ACK | flags, 0, 0) + body


def _ask(protocol: int, request: bytes) -> None:
    """The one answer is an acknowledgement, which holds minus the error."""
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, protocol) as kernel:
        kernel.send(request)
        (error,) = struct.unpack_from("=i", kernel.recv(4096), _HEADER.size)
    if error:
        raise OSError(-error, os.strerror(-error))
