"""The addresses and interfaces on which the machines of a job reach each other."""

import fcntl
import ipaddress
import os
import socket
import struct
from contextlib import suppress

from rankwise.launch.attached.launched import LaunchedProcess

_GET_INTERFACE_ADDRESS = 0x8915  # Linux's SIOCGIFADDR
_REQUEST = struct.Struct("16s4x4s16x")
_GLOO_INTERFACE = "GLOO_SOCKET_IFNAME"
_SILENT_SECONDS = 60


def address_of_rank_0(process: LaunchedProcess) -> str:
    return (
        "127.0.0.1"
        if process.one_machine or process.master[0] == "localhost"
        else process.master[0]
    )


def listen(process: LaunchedProcess) -> socket.socket:
    """On rank 0, a free port, open to no more of the network than the job needs."""
    address, backlog = address_of_rank_0(process), process.size + 16
    # A name may stand for loopback here and for a real address elsewhere, and an address may be
    # a router's. Either way, only listening on every interface is sure to work.
    with suppress(ValueError, OSError):
        family = socket.AF_INET6 if ipaddress.ip_address(address).version == 6 else socket.AF_INET
        return socket.create_server((address, 0), family=family, backlog=backlog)
    both = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both else socket.AF_INET
    return socket.create_server(("", 0), family=family, backlog=backlog, dualstack_ipv6=both)


def tune(connection: socket.socket, peer_always_reads: bool) -> None:
    """Send at once, and notice a machine that has vanished without closing its end."""
    connection.settimeout(None)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    values = {"TCP_NODELAY": 1, "TCP_KEEPCNT": 5}
    values |= dict.fromkeys(("TCP_KEEPIDLE", "TCP_KEEPINTVL"), _SILENT_SECONDS // 6)
    if peer_always_reads:  # this limit also ends a connection whose peer merely stops reading
        values["TCP_USER_TIMEOUT"] = _SILENT_SECONDS * 1000
    for name, value in values.items():
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


def outward_address(connection: socket.socket) -> str:
    """This end's address; empty if it is loopback, which tells another machine nothing."""
    address: str = connection.getsockname()[0].removeprefix("::ffff:")
    return "" if ipaddress.ip_address(address).is_loopback else address


def gloo_environment(outward: str) -> dict[str, str]:
    """Gloo offers its peers what the machine's name resolves to, which is often loopback.

    Then, unless the user has chosen, it gets the interface that reaches the rest of the job.
    """
    if _GLOO_INTERFACE in os.environ or (outward and _name_is_reachable()):
        return {}
    interface = _interface_of(outward or "127.0.0.1")
    return {_GLOO_INTERFACE: interface} if interface else {}


def _name_is_reachable() -> bool:
    try:
        first = socket.getaddrinfo(socket.gethostname(), None)[0][4][0]
    except OSError:
        return False
    return not ipaddress.ip_address(first).is_loopback


def _interface_of(address: str) -> str:
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            with suppress(OSError):  # it has no IPv4 address
                request = _REQUEST.pack(name.encode(), b"")
                answer = _REQUEST.unpack(fcntl.ioctl(probe, _GET_INTERFACE_ADDRESS, request))
                if socket.inet_ntoa(answer[1]) == address:
                    return name
    return ""
