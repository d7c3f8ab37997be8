"""Finds which process is at the other end of a loopback connection, through Linux's /proc."""

import os
import socket
import sys
from contextlib import suppress
from pathlib import Path

# The kernel's list can skip a line while other sockets come and go.
ATTEMPTS = 3


def find_peer_socket(accepted: socket.socket) -> str | None:
    """Return the socket that made this IPv4 connection, named as in `list_sockets`."""
    ends = accepted.getpeername(), accepted.getsockname()
    # Java, for one, reaches an IPv4 address from an IPv6 socket.
    for table, prefix in (("tcp", b""), ("tcp6", bytes(10) + b"\xff\xff")) * ATTEMPTS:
        wanted = " ".join(f"{_to_hex(prefix + socket.inet_aton(host))}:{port:04X}" for host, port in ends)
        with suppress(OSError), Path("/proc/net", table).open() as lines:
            for line in lines:
                if f" {wanted} " in line:
                    return f"socket:[{line.split()[9]}]"
    return None


def _to_hex(address: bytes) -> str:
    words = (address[at : at + 4] for at in range(0, len(address), 4))
    return "".join(f"{int.from_bytes(word, sys.byteorder):08X}" for word in words)


def list_sockets(pid: int, *, with_descendants: bool = False) -> set[str]:
    """Return what a process has open. One that hides that, as a setuid program does, has nothing."""
    found = set()
    for one in list_family(pid) if with_descendants else [pid]:
        with suppress(OSError):
            for link in Path(f"/proc/{one}/fd").iterdir():
                with suppress(OSError):
                    found.add(os.readlink(link))  # noqa: PTH115 (it is no path)
    return found


def list_family(pid: int) -> list[int]:
    children: dict[int, list[int]] = {}
    for name in filter(str.isdigit, os.listdir("/proc")):  # noqa: PTH208
        with suppress(OSError, IndexError):
            parent = int(Path(f"/proc/{name}/stat").read_bytes().rpartition(b")")[2].split()[1])
            children.setdefault(parent, []).append(int(name))
    family = [pid]
    for member in family:
        family += children.pop(member, [])
    return family
