"""Moving a library's UDP sockets from every interface to loopback, on Linux.

Cyclone DDS binds its receiving sockets to 0.0.0.0 whichever interface is configured, and has no
setting for that. Each is therefore replaced, under the same descriptor, by one bound to 127.0.0.1.
"""

import ctypes
import os
import platform
import re
import select
import socket
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

LOOPBACK_ADDRESS = "127.0.0.1"
WILDCARD_ADDRESS = "0.0.0.0"
EPOLL_CTL_ADD = 1
# `struct epoll_event` holds the event mask and the user's data. It is packed on x86-64 only.
EPOLL_EVENT = struct.Struct("=IQ" if platform.machine() == "x86_64" else "@IQ")
EPOLL_ENTRY_PATTERN = re.compile(r"tfd: +(\d+) events: +(\w+) data: +(\w+)")  # see proc(5)
BUFFER_SIZE_OPTIONS = (socket.SO_RCVBUF, socket.SO_SNDBUF)


def can_rebind_sockets() -> bool:
    """Return whether `rebind_new_sockets` works on this operating system."""
    return hasattr(select, "epoll")


@contextmanager
def rebind_new_sockets(ports: range) -> Iterator[None]:
    """After the block, rebind to loopback each wildcard UDP socket that it opened on `ports`.

    The sockets' owner must wait for them in `epoll_wait`, and not in a blocking read.
    """
    initial_sockets = _list_wildcard_sockets()
    yield
    for descriptor, port in _list_wildcard_sockets() - initial_sockets:
        if port in ports:
            _rebind_socket(descriptor, port)


def join_loopback_group(group_address: str) -> socket.socket:
    """Return an unbound socket that is a member of a multicast group on the loopback interface.

    While it is open, datagrams from 127.0.0.1 to the group reach this machine's listeners, even
    those that joined on another interface (see `IP_MULTICAST_ALL` in ip(7)).
    """
    member = socket.socket(type=socket.SOCK_DGRAM)
    request = socket.inet_aton(group_address) + socket.inet_aton(LOOPBACK_ADDRESS)
    member.setsockopt(socket.IPPROTO_IP, socket.IP_ADD_MEMBERSHIP, request)
    return member


def _list_wildcard_sockets() -> set[tuple[int, int]]:
    """Return the descriptor and the port of each UDP socket that is bound to every interface."""
    return {
        (connection.fd, connection.laddr.port)
        for connection in psutil.Process().net_connections("udp4")
        if connection.laddr and connection.laddr.ip == WILDCARD_ADDRESS
    }


def _rebind_socket(descriptor: int, port: int) -> None:
    registrations = list(_iter_epoll_registrations(descriptor))
    with (
        socket.socket(fileno=os.dup(descriptor)) as original,
        socket.socket(type=socket.SOCK_DGRAM) as replacement,
    ):
        os.set_blocking(replacement.fileno(), os.get_blocking(descriptor))
        for option in BUFFER_SIZE_OPTIONS:  # the kernel reports twice the size that was set
            size = original.getsockopt(socket.SOL_SOCKET, option) // 2
            replacement.setsockopt(socket.SOL_SOCKET, option, size)
        # Both sockets share the port for a moment, so that no other process can take it.
        original.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        replacement.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        replacement.bind((LOOPBACK_ADDRESS, port))
        replacement.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 0)
        os.dup2(replacement.fileno(), descriptor, inheritable=False)
    # Closing a socket removes it from epoll. `select.epoll` cannot restore the user's data.
    libc = ctypes.CDLL(None, use_errno=True)
    for epoll_descriptor, event in registrations:
        if libc.epoll_ctl(epoll_descriptor, EPOLL_CTL_ADD, descriptor, event) != 0:
            raise OSError(ctypes.get_errno(), f"cannot bind UDP port {port} to loopback")


def _iter_epoll_registrations(descriptor: int) -> Iterator[tuple[int, bytes]]:
    """Yield each epoll instance that watches `descriptor`, and its `struct epoll_event`."""
    for path in Path("/proc/self/fdinfo").iterdir():
        with suppress(FileNotFoundError):  # the descriptor has been closed since the listing
            for watched, event_mask, user_data in EPOLL_ENTRY_PATTERN.findall(path.read_text()):
                if int(watched) == descriptor:
                    yield int(path.name), EPOLL_EVENT.pack(int(event_mask, 16), int(user_data, 16))
